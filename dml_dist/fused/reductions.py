"""What is made of an anchor's cells: one number, from their logits."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from ..base.autograd import Number, detached
from .masked_scores import MASKED, Cells, above
from .relations import Side

# Exponentials are taken in base 2. On a CPU, exp is forty times as slow as exp2 where it underflows, which
# it does in every masked cell.
LOG2_E = math.log2(math.e)

Same = TypeVar("Same", bound="Reduction")


class TileResult(NamedTuple):
    """A reduction over the cells of one tile."""

    total: Tensor | None  # (anchors,): the sum of the cells' terms
    slopes: Tensor | None  # (anchors, references): the derivative of `total` in each logit
    peak: Tensor | None = None  # (anchors,): if given, `total` and `slopes` are in units of 2**peak
    counts: Tensor | None = None


@dataclass
class Reduction:
    """A sum of one term for each cell on `side`, which is a function of its logit, gain * score + offset.

    A new reduction of this kind defines `of`, and then works on every backend.
    """

    side: Side
    gain: Number = 1.0  # a number, or a 0-dim tensor
    offset: Number = 0.0  # the same, or one for each anchor

    def of(self, logits: Tensor) -> Tensor:
        """The definition: (anchors, references) -> (anchors,). A cell that does not count is about MASKED."""
        raise NotImplementedError

    def with_counts(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """`of`, and what else a loss needs: whole numbers (anchors, ...) that add up over the references."""
        return self.of(logits), None

    def of_tile(self, cells: Cells) -> TileResult:
        """`of` and its derivative, for the walk.

        Written out, it saves passes. It also needs no autograd, which in an activation checkpoint would rerun
        the whole step.
        """
        logits = cells.logits(self.gain, self.offset)
        with torch.enable_grad():
            total, counts = self.with_counts(logits.requires_grad_())
            (slopes,) = torch.autograd.grad(total.sum(), logits)
        return TileResult(total.detach(), slopes, counts=counts)

    def summand(self, part: Tensor, peak: Tensor) -> Tensor:
        """What the value over a part of the cells adds to a total. `peak` is the largest such value."""
        return part

    def from_total(self, total: Tensor, peak: Tensor) -> Tensor:
        """The value over all the cells."""
        return total

    def share(self, part: Tensor, whole: Tensor) -> Number:
        """The derivative of the value over all the cells in that over a part."""
        return 1.0

    def for_anchors(self: Same, anchors: slice) -> Same:
        """This reduction, for a tile that has only those anchors."""
        if isinstance(self.offset, Tensor) and self.offset.ndim:
            return replace(self, offset=self.offset[anchors])
        return self

    def times(self: Same, gain: Number) -> Same:
        """This reduction of the scores times `gain`."""
        return replace(self, gain=self.gain * gain)

    def detach(self: Same) -> Same:
        if not isinstance(self.gain, Tensor) and not isinstance(self.offset, Tensor):
            return self
        return replace(self, gain=detached(self.gain), offset=detached(self.offset))


@dataclass
class Sum(Reduction):
    """The sum of the logits."""

    def of(self, logits: Tensor) -> Tensor:
        return (logits * above(logits, MASKED / 2)).sum(1)

    def of_tile(self, cells: Cells) -> TileResult:
        logits = cells.logits(self.gain, self.offset)
        slopes = above(logits, MASKED / 2)
        return TileResult(logits.mul_(slopes).sum(1), slopes)


@dataclass
class Hinge(Reduction):
    """The sum of the logits that are above zero. It counts them too."""

    def of(self, logits: Tensor) -> Tensor:
        return logits.relu().sum(1)

    def with_counts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self.of(logits), above(logits, 0).sum(1)

    def of_tile(self, cells: Cells) -> TileResult:
        terms = cells.logits(self.gain, self.offset).relu_()
        total = terms.sum(1)
        slopes = terms.sign_()
        return TileResult(total, slopes, counts=slopes.sum(1))


@dataclass
class Softplus(Reduction):
    """The sum of log(1 + exp(logit)), with each term bent smoothly towards `cap`."""

    cap: float = math.inf

    def of(self, logits: Tensor) -> Tensor:
        return capped_softplus(logits, self.cap).sum(1)

    def of_tile(self, cells: Cells) -> TileResult:
        logits = cells.logits(self.gain, self.offset)
        total = self.of(logits)
        if self.cap == math.inf:
            return TileResult(total, logits.sigmoid_())
        return TileResult(total, logits.sigmoid() - logits.sub_(self.cap).sigmoid_())


@dataclass
class LogSumExp(Reduction):
    """The log of the sum of exp(logit). Over no cells it is about MASKED."""

    def of(self, logits: Tensor) -> Tensor:
        return logsumexp(logits)

    def of_tile(self, cells: Cells) -> TileResult:
        return _powers_of_two(cells.logits(self.gain * LOG2_E, self.offset * LOG2_E))

    def summand(self, part: Tensor, peak: Tensor) -> Tensor:
        return (part - peak).exp()

    def from_total(self, total: Tensor, peak: Tensor) -> Tensor:
        return total.log() + peak

    def share(self, part: Tensor, whole: Tensor) -> Tensor:
        return (part - whole).exp()


@dataclass
class SelfWeighted(LogSumExp):
    """The log-sum-exp of logit * weight, where weight = relu(logit / |gain| + gap) carries no gradient."""

    gap: float = 0.0

    def of(self, logits: Tensor) -> Tensor:
        return logsumexp(logits * self._weights(logits.detach()))

    def of_tile(self, cells: Cells) -> TileResult:
        logits = cells.logits(self.gain * LOG2_E, self.offset * LOG2_E)
        weights = self._weights(logits, LOG2_E)
        result = _powers_of_two(logits.mul_(weights))
        assert result.slopes is not None
        return result._replace(slopes=result.slopes.mul_(weights))

    def _weights(self, logits: Tensor, unit: float = 1) -> Tensor:
        weights = torch.rsub(logits, self.gap, alpha=-1 / (unit * abs(float(detached(self.gain)))))
        # A masked cell gets weight 1, since a weight of 0 would unmask it.
        is_masked = torch.lt(logits, MASKED / 2, out=torch.empty_like(logits))
        return weights.clamp_(min=is_masked)


@dataclass
class Largest(Reduction):
    """The largest logit, without a gradient. Over no cells it is about MASKED."""

    def of(self, logits: Tensor) -> Tensor:
        return logits.detach().amax(1)

    def of_tile(self, cells: Cells) -> TileResult:
        return TileResult(None, None, peak=self.of(cells.logits(self.gain, self.offset)))

    def from_total(self, total: Tensor, peak: Tensor) -> Tensor:
        return peak


def softplus(values: Tensor) -> Tensor:
    """log(1 + exp), without the step of 2e-9 that torch's softplus has at 20 by default."""
    return functional.softplus(values, threshold=40)


def capped_softplus(values: Tensor, cap: float) -> Tensor:
    """softplus, bent smoothly towards `cap`. For a large cap it is -log(exp(-softplus) + exp(-cap))."""
    if cap == math.inf:
        return softplus(values)
    values = values.clamp(max=cap + 40)  # or the difference would lose the cap in its rounding
    return softplus(values) - softplus(values - cap)


def logsumexp(logits: Tensor) -> Tensor:
    """`logits.logsumexp(1)`, through exp2."""
    peak = logits.detach().amax(1)
    return (logits - peak.unsqueeze(1)).mul_(LOG2_E).exp2_().sum(1).log().add_(peak)


def _powers_of_two(exponents: Tensor) -> TileResult:
    peak = exponents.amax(1)
    powers = exponents.sub_(peak.unsqueeze(1)).exp2_()
    return TileResult(powers.sum(1), powers, peak)
