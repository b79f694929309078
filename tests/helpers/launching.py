"""Running a program on two CPU ranks: under torchrun, or in processes that have their imports already."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests.helpers.cases import naming_cases
from tests.helpers.files import ROOT
from tests.helpers.ranks import DEADLINE, processes


def torchrun(*arguments, cwd=None):
    """What the command printed. The ranks meet on a free loopback port."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    run = subprocess.run(
        [*launcher, *arguments], capture_output=True, text=True, env=environment, cwd=cwd, timeout=DEADLINE
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-6000:]
    return run.stdout


def launch(program, *arguments, ranks=2):
    """What a module, a script or a function printed. With `ranks=None` it runs without a launcher."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            processes.Process(target=_main, args=(program, arguments, rank, ranks, store.port, folder))
            for rank in range(ranks or 1)
        ]
        try:
            for worker in workers:
                worker.start()
            while running := [worker.sentinel for worker in workers if worker.exitcode is None]:
                if any(worker.exitcode for worker in workers) or not wait(running, DEADLINE):
                    break
            codes = [worker.exitcode for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        output, errors = (Path(folder, name).read_text() for name in ("1", "2"))
    assert set(codes) == {0}, f"exit codes {codes}\n{output[-3000:]}{errors[-6000:]}"
    return output


def launch_with_folder(program, *arguments, ranks=2):
    """As `launch`, with a new folder that the ranks share as the last argument."""
    with tempfile.TemporaryDirectory() as folder:
        return launch(program, *arguments, folder, ranks=ranks)


def _main(program, arguments, rank, ranks, port, folder):
    for stream in (1, 2):
        os.dup2(os.open(Path(folder, str(stream)), os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    torch.set_num_threads(1)
    gc.freeze()  # the preloaded frameworks
    multiprocessing.set_start_method(None, force=True)  # as in a script, or each loader starts a fork server
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    if ranks:
        place = dict.fromkeys(("RANK", "LOCAL_RANK"), rank) | dict.fromkeys(
            ("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ranks
        )
        place |= {"GROUP_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        place |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": True}
        os.environ |= {name: str(value) for name, value in place.items()}
    if callable(program):
        with naming_cases():
            program(*arguments)
        return
    sys.argv = [program, *arguments]
    run = runpy.run_path if program.endswith(".py") else runpy.run_module
    # Kept to the end, as a script's globals are: freeing DDP's last reference to a group can deadlock.
    globals()["_kept"] = run(program, run_name="__main__")
