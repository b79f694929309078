"""From each rank's part of a loss to the global value, with this rank's part of the gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .comm.agreement import agreement
from .comm.channel import Channel

Numbers = Sequence[Tensor | float]


def nan_unless_finite(tensors: Sequence[Tensor]) -> Tensor:
    """A scalar that is 0 or NaN, found without waiting for the device."""
    first, *others = ((tensor.detach() * 0).sum() for tensor in tensors)
    return sum((other.to(first.dtype) for other in others), first)


def sum_over_ranks(
    channel: Channel | None, probe: Tensor, compute: Callable[[], Numbers]
) -> list[float] | None:
    """The sums of the numbers that `compute` returns, or None if any rank's `probe` is NaN.

    If `compute` raises on some ranks, all ranks raise. Collectives: one header; none without a `channel`.
    """

    def numbers() -> list[float]:
        try:
            return _read([probe, *compute()])
        except Exception:
            if probe.isnan():  # miners and losses may trip over NaN; the step is lost either way
                return [math.nan]
            raise

    if channel is None:
        by_rank = [numbers()]
    else:
        with agreement(channel, "(adding up the ranks' terms)") as header:
            header.numbers = numbers()
        by_rank = header.by_rank
    if any(math.isnan(row[0]) for row in by_rank):
        return None
    return [sum(column) for column in zip(*by_rank, strict=True)][1:]


def _read(numbers: Numbers) -> list[float]:
    """With one device synchronisation for each dtype."""
    values: list[Any] = list(numbers)
    places: dict[torch.dtype, list[int]] = {}
    for place, number in enumerate(values):
        if isinstance(number, Tensor):
            places.setdefault(number.dtype, []).append(place)
    for group in places.values():
        for place, value in zip(
            group, torch.stack([values[p].detach() for p in group]).tolist(), strict=True
        ):
            values[place] = value
    return values


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, factors: Sequence[float], *inputs: Tensor) -> Tensor:
        ctx.factors = factors
        ctx.layouts = [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        scaled = {factor: upstream * factor for factor in set(ctx.factors)}
        gradients = (
            scaled[factor].to(device, dtype).expand(shape)
            for factor, (shape, dtype, device) in zip(ctx.factors, ctx.layouts, strict=True)
        )
        return None, None, *gradients


def global_value(value: float, like: Tensor, slopes: Sequence[tuple[Tensor, float]]) -> Tensor:
    """A scalar that holds `value`, and whose gradient is that of the sum of slope * tensor.sum().

    A slope of 0 ties a tensor in: DDP and our own backward then run on a rank that had no terms.
    """
    slopes = [(tensor, slope) for tensor, slope in slopes if tensor.requires_grad]
    return _Value.apply(like.new_full((), value), [slope for _, slope in slopes], *(t for t, _ in slopes))


def not_a_number(like: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """NaN, with NaN gradients for `tensors`, so that a GradScaler skips the step on every rank."""
    return global_value(math.nan, like, [(tensor, math.nan) for tensor in tensors])
