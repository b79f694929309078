"""A loss over a subset of the anchors, in a form that adds up over chunks and over ranks."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .autograd import Number

Scalars = dict[Any, Number]  # the keys are the loss's choice


@dataclass
class PartialLoss:
    """Scalars by key. A mean is kept as a sum and a count, which are divided once they are global."""

    sums: Scalars = field(default_factory=dict)
    counts: Scalars = field(default_factory=dict)  # these carry no gradient
    result: object = None  # a value that is final on this rank, and is not added up
    stats: dict[str, Number] = field(default_factory=dict)  # sums over the anchors, without a gradient

    def add(self, other: "PartialLoss") -> None:
        for totals, others in (
            (self.sums, other.sums),
            (self.counts, other.counts),
            (self.stats, other.stats),
        ):
            for name, number in others.items():
                totals[name] = totals[name] + number if name in totals else number


def at_least_one(count: Number) -> Number:
    """A divisor that makes the mean of no terms 0. A tensor stays on its device."""
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
