"""Temporary gloo groups, on which `dml_dist.testing` runs a model alone and on all ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist


@contextmanager
def local_group(file: Path, rank: int, size: int) -> Iterator[None]:
    """Initialises the default group for the body, among `size` processes that share `file`."""
    dist.init_process_group("gloo", init_method=file.as_uri(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def default_group_of_size(size: int) -> Iterator[None]:
    """Splits the ranks into gloo groups of `size`, and makes this rank's the default group for the body.

    With a size of 1, any code that uses torch.distributed runs as it would in a single process.
    """
    group, _ = dist.new_subgroups(size, backend="gloo")
    world = dist.group.WORLD
    dist.group.WORLD = group
    try:
        yield
    finally:
        dist.group.WORLD = world
        dist.destroy_process_group(group)


def gather_objects(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def object_of_first_rank(value: Any) -> Any:
    values = [value]
    dist.broadcast_object_list(values, 0)
    return values[0]
