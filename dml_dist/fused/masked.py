"""Reductions over given pairs, each counted once. Unlike a walk's, they have second derivatives."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.autograd import Number
from .pairs import Reduced
from .reductions import LOG2_E, LogSumExp, Reduction, SelfWeighted, Sum
from .relations import MASKED, Side
from .score import Score


@dataclass
class MaskedPairs:
    """Stands in for `Pairs`, for SupCon, MultiSimilarity and Circle."""

    cells: Tensor
    score: Score
    dropped: dict[Side, Tensor]  # 1 where a cell is not on that side
    temperature: Number = 1

    def over(self, temperature: Number) -> "MaskedPairs":
        self.temperature = temperature
        return self

    def reduce(self, *reductions: Reduction) -> list[Reduced]:
        return [Reduced(self._value(one), partial(self._members, one.side), {}) for one in reductions]

    def closest(self) -> Tensor:
        return self.cells.amin(1).neg_() if self.score.euclidean else self.cells.amax(1)

    def _members(self, side: Side) -> Tensor:
        return self.cells.shape[1] - self.dropped[side].sum(1)

    def _value(self, reduction: Reduction) -> Tensor:
        gain: Any = reduction.gain * self.score.sign / self.temperature
        dropped = self.dropped[reduction.side]
        if isinstance(reduction, Sum):
            return (self.cells * (1 - dropped)).sum(1) * gain
        assert isinstance(reduction, LogSumExp)
        if isinstance(reduction, SelfWeighted):
            logits = (self.cells * gain).add_(reduction.offset)
            weights = (logits.detach() / abs(gain)).add_(reduction.gap).relu_()
            powers = logits * weights.mul_(LOG2_E)
        else:
            powers = self.cells * (gain * LOG2_E)
        peak = powers.add_(dropped, alpha=MASKED).detach().amax(1, keepdim=True)
        return torch.add(powers.sub_(peak).exp2_().sum(1).log(), peak[:, 0], alpha=1 / LOG2_E)
