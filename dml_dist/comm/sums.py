"""Adding up a few numbers over the ranks, without reading any from a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .communicator import Communicator
from .handshake import require_same


def encode_for_header(numbers: Sequence[Any]) -> list[float]:
    """For a header: the numbers that the host knows, with 0 for the others; then the places of those."""
    away = [index for index, number in enumerate(numbers) if isinstance(number, Tensor) and not number.is_cpu]
    known = (0 if index in away else number for index, number in enumerate(numbers))
    return [*(number.item() if isinstance(number, Tensor) else number for number in known), *away]


def add_up(comm: Communicator, numbers: Sequence[Any], by_rank: Sequence[Sequence[float]]) -> list[Any]:
    """From every rank's `encode_for_header` numbers. Collectives: one all-reduce, if any is on a device."""
    totals: list[Any] = [sum(row[index] for row in by_rank) for index in range(len(numbers))]
    away = sorted({int(index) for row in by_rank for index in row[len(numbers) :]})
    if away:
        zero = torch.zeros((), dtype=torch.float64, device=comm.device)
        local = set(by_rank[comm.rank][len(numbers) :])
        sent = torch.stack([*(numbers[index].detach() if index in local else zero for index in away), zero])
        for index, of_devices in zip(away, comm.all_reduce(sent).unbind(), strict=False):
            totals[index] = of_devices + totals[index] if totals[index] else of_devices
    return totals


def gather_stacked(comm: Communicator, stage: str, tensor: Tensor) -> Tensor:
    """(...) -> (W, ...), from inside the agreement of `stage`, whose failures it hears too.

    Collectives: one header and one gather.
    """
    require_same(comm, stage)
    return comm.all_gather(tensor.flatten()).view(comm.size, *tensor.shape)


def all_reduce_max(comm: Communicator, stage: str, tensor: Tensor) -> Tensor:
    """Entry by entry, from where `gather_stacked` may be called.

    Collectives: one header and one all-reduce.
    """
    require_same(comm, stage)
    return comm.all_reduce(tensor, ReduceOp.MAX)


def all_reduce_sum(comm: Communicator, stage: str, tensor: Tensor) -> Tensor:
    """As `all_reduce_max`, but the sum."""
    require_same(comm, stage)
    return comm.all_reduce(tensor)
