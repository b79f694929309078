"""Small reductions over the ranks, without a device sync."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .communicator import Communicator
from .handshake import require_same


def encode_for_header(numbers: Sequence[Any]) -> list[float]:
    """Returns the values with 0 for each GPU tensor, then those tensors' indices.

    This avoids a device sync.
    """
    on_device = [i for i, number in enumerate(numbers) if isinstance(number, Tensor) and not number.is_cpu]
    known = (0 if index in on_device else number for index, number in enumerate(numbers))
    return [*(number.item() if isinstance(number, Tensor) else number for number in known), *on_device]


def add_up(comm: Communicator, numbers: Sequence[Any], by_rank: Sequence[Sequence[float]]) -> list[Any]:
    """Sums `numbers` over the ranks, given every rank's `encode_for_header(numbers)`.

    Collectives: one all-reduce, if any rank has any of them on a GPU.
    """
    totals: list[Any] = [sum(row[index] for row in by_rank) for index in range(len(numbers))]
    on_device = sorted({int(index) for row in by_rank for index in row[len(numbers) :]})
    if on_device:
        zero = torch.zeros((), dtype=torch.float64, device=comm.device)
        local = set(by_rank[comm.rank][len(numbers) :])
        values = [numbers[index].detach() if index in local else zero for index in on_device]
        sent = torch.stack([*values, zero])
        for index, of_devices in zip(on_device, comm.all_reduce(sent).unbind(), strict=False):
            totals[index] = of_devices + totals[index] if totals[index] else of_devices
    return totals


def gather_stacked(comm: Communicator, stage: str, tensor: Tensor) -> Tensor:
    """(...) -> (ranks, ...). Call it inside `handshake(comm, stage)`; it raises if that has failed elsewhere.

    Collectives: one handshake and one gather.
    """
    require_same(comm, stage)
    return comm.all_gather(tensor.flatten()).view(comm.size, *tensor.shape)


def all_reduce_max(comm: Communicator, stage: str, tensor: Tensor) -> Tensor:
    """The elementwise maximum. Otherwise like `gather_stacked`, with an all-reduce."""
    require_same(comm, stage)
    return comm.all_reduce(tensor, ReduceOp.MAX)


def all_reduce_sum(comm: Communicator, stage: str, tensor: Tensor) -> Tensor:
    """The elementwise sum. Otherwise like `gather_stacked`, with an all-reduce."""
    require_same(comm, stage)
    return comm.all_reduce(tensor)
