"""Adding up a few numbers over the ranks, without reading any from a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .communicator import Channel
from .handshake import agree


def described(numbers: Sequence[Any]) -> list[float]:
    """For a header: the numbers that the host knows, with 0 for the others; then the places of those."""
    away = [place for place, number in enumerate(numbers) if isinstance(number, Tensor) and not number.is_cpu]
    known = (0 if place in away else number for place, number in enumerate(numbers))
    return [*(number.item() if isinstance(number, Tensor) else number for number in known), *away]


def add_up(channel: Channel, numbers: Sequence[Any], by_rank: Sequence[Sequence[float]]) -> list[Any]:
    """From every rank's `described` numbers. Collectives: one all-reduce, if any is on a device."""
    totals: list[Any] = [sum(row[place] for row in by_rank) for place in range(len(numbers))]
    away = sorted({int(place) for row in by_rank for place in row[len(numbers) :]})
    if away:
        zero = torch.zeros((), dtype=torch.float64, device=channel.device)
        own = set(by_rank[channel.rank][len(numbers) :])
        sent = torch.stack([*(numbers[place].detach() if place in own else zero for place in away), zero])
        for place, of_devices in zip(away, channel.all_reduce(sent).unbind(), strict=False):
            totals[place] = of_devices + totals[place] if totals[place] else of_devices
    return totals


def stacked(channel: Channel, stage: str, tensor: Tensor) -> Tensor:
    """(...) -> (W, ...), from inside the agreement of `stage`, whose failures it hears too.

    Collectives: one header and one gather.
    """
    agree(channel, stage)
    return channel.all_gather(tensor.flatten()).view(channel.size, *tensor.shape)


def largest(channel: Channel, stage: str, tensor: Tensor) -> Tensor:
    """Entry by entry, from where `stacked` may be called. Collectives: one header and one all-reduce."""
    agree(channel, stage)
    return channel.all_reduce(tensor, ReduceOp.MAX)


def total(channel: Channel, stage: str, tensor: Tensor) -> Tensor:
    """As `largest`, but the sum."""
    agree(channel, stage)
    return channel.all_reduce(tensor)
