import os

# Triton decides between its compiler and its interpreter when the kernels are first imported.
if not os.environ.get("DML_DIST_TEST_DEVICE", "").startswith("cuda"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
os.environ.setdefault("DS_ACCELERATOR", "cpu")  # DeepSpeed is tested on CPU ranks
# Each connection to a TCPStore asks the name server about the loopback address, and may wait 5 s for it.
os.environ.setdefault("RES_OPTIONS", "attempts:0")
