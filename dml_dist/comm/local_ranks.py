"""A gloo group of processes on this machine, which meet through a file and so need no fixed port."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist


@contextmanager
def local_group(file: Path, rank: int, size: int) -> Iterator[None]:
    dist.init_process_group("gloo", init_method=file.as_uri(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
