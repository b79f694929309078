"""Short training jobs on scikit-learn's digits. Run one with `torchrun --nproc-per-node 2 -m <its name>`."""
