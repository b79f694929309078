"""What is made of an anchor's cells: one number, from their logits."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from ..base.autograd import Number, detach_number
from .masked_scores import MASKED, MaskedScores, greater_mask
from .relations import PairType

# Exponentials are taken in base 2. On a CPU, exp is forty times as slow as exp2 where it underflows, which
# it does in every masked cell.
LOG2_E = math.log2(math.e)

Same = TypeVar("Same", bound="Reduction")


class TileResult(NamedTuple):
    """A reduction over the cells of one tile."""

    total: Tensor | None  # (anchors,): the sum of the cells' terms
    grad_logits: Tensor | None  # (anchors, references): the derivative of `total` in each logit
    running_max: Tensor | None = (
        None  # (anchors,): if given, `total` and `grad_logits` are in units of 2**peak
    )
    counts: Tensor | None = None


@dataclass
class Reduction:
    """A sum over the pairs of `pair_type`, of a function of each one's logit: scale * score + bias.

    A new reduction of this kind defines `of`, and then works on every backend.
    """

    pair_type: PairType
    scale: Number = 1.0  # a number, or a 0-dim tensor
    bias: Number = 0.0  # the same, or one for each anchor

    def of(self, logits: Tensor) -> Tensor:
        """The definition: (anchors, references) -> (anchors,). A cell that does not count is about MASKED."""
        raise NotImplementedError

    def with_counts(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """`of`, and what else a loss needs: whole numbers (anchors, ...) that add up over the references."""
        return self.of(logits), None

    def reduce_tile(self, cells: MaskedScores) -> TileResult:
        """`of` and its derivative, for the walk.

        Written out, it saves passes. It also needs no autograd, which in an activation checkpoint would rerun
        the whole step.
        """
        logits = cells.logits(self.scale, self.bias)
        with torch.enable_grad():
            total, counts = self.with_counts(logits.requires_grad_())
            (grad_logits,) = torch.autograd.grad(total.sum(), logits)
        return TileResult(total.detach(), grad_logits, counts=counts)

    def summand(self, part: Tensor, running_max: Tensor) -> Tensor:
        """What the value over a part of the cells adds to a total.

        `running_max` is the largest such value.
        """
        return part

    def from_total(self, total: Tensor, running_max: Tensor) -> Tensor:
        """The value over all the cells."""
        return total

    def share(self, part: Tensor, whole: Tensor) -> Number:
        """The derivative of the value over all the cells in that over a part."""
        return 1.0

    def for_anchors(self: Same, anchors: slice) -> Same:
        """This reduction, for a tile that has only those anchors."""
        if isinstance(self.bias, Tensor) and self.bias.ndim:
            return replace(self, bias=self.bias[anchors])
        return self

    def times(self: Same, scale: Number) -> Same:
        """This reduction of the scores times `scale`."""
        return replace(self, scale=self.scale * scale)

    def detach(self: Same) -> Same:
        if not isinstance(self.scale, Tensor) and not isinstance(self.bias, Tensor):
            return self
        return replace(self, scale=detach_number(self.scale), bias=detach_number(self.bias))


@dataclass
class Sum(Reduction):
    """The sum of the logits."""

    def of(self, logits: Tensor) -> Tensor:
        return (logits * greater_mask(logits, MASKED / 2)).sum(1)

    def reduce_tile(self, cells: MaskedScores) -> TileResult:
        logits = cells.logits(self.scale, self.bias)
        grad_logits = greater_mask(logits, MASKED / 2)
        return TileResult(logits.mul_(grad_logits).sum(1), grad_logits)


@dataclass
class Hinge(Reduction):
    """The sum of the logits that are above zero. It counts them too."""

    def of(self, logits: Tensor) -> Tensor:
        return logits.relu().sum(1)

    def with_counts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self.of(logits), greater_mask(logits, 0).sum(1)

    def reduce_tile(self, cells: MaskedScores) -> TileResult:
        terms = cells.logits(self.scale, self.bias).relu_()
        total = terms.sum(1)
        grad_logits = terms.sign_()
        return TileResult(total, grad_logits, counts=grad_logits.sum(1))


@dataclass
class Softplus(Reduction):
    """The sum of log(1 + exp(logit)), with each term bent smoothly towards `cap`."""

    cap: float = math.inf

    def of(self, logits: Tensor) -> Tensor:
        return capped_softplus(logits, self.cap).sum(1)

    def reduce_tile(self, cells: MaskedScores) -> TileResult:
        logits = cells.logits(self.scale, self.bias)
        total = self.of(logits)
        if self.cap == math.inf:
            return TileResult(total, logits.sigmoid_())
        return TileResult(total, logits.sigmoid() - logits.sub_(self.cap).sigmoid_())


@dataclass
class LogSumExp(Reduction):
    """The log of the sum of exp(logit). Over no cells it is about MASKED."""

    def of(self, logits: Tensor) -> Tensor:
        return logsumexp(logits)

    def reduce_tile(self, cells: MaskedScores) -> TileResult:
        return _powers_of_two(cells.logits(self.scale * LOG2_E, self.bias * LOG2_E))

    def summand(self, part: Tensor, running_max: Tensor) -> Tensor:
        return (part - running_max).exp()

    def from_total(self, total: Tensor, running_max: Tensor) -> Tensor:
        return total.log() + running_max

    def share(self, part: Tensor, whole: Tensor) -> Tensor:
        return (part - whole).exp()


@dataclass
class SelfWeighted(LogSumExp):
    """The log-sum-exp of logit * weight, where weight = relu(logit / |gain| + gap) carries no gradient."""

    gap: float = 0.0

    def of(self, logits: Tensor) -> Tensor:
        return logsumexp(logits * self._weights(logits.detach()))

    def reduce_tile(self, cells: MaskedScores) -> TileResult:
        logits = cells.logits(self.scale * LOG2_E, self.bias * LOG2_E)
        weights = self._weights(logits, LOG2_E)
        result = _powers_of_two(logits.mul_(weights))
        assert result.grad_logits is not None
        return result._replace(grad_logits=result.grad_logits.mul_(weights))

    def _weights(self, logits: Tensor, unit: float = 1) -> Tensor:
        weights = torch.rsub(logits, self.gap, alpha=-1 / (unit * abs(float(detach_number(self.scale)))))
        # A masked cell gets weight 1, since a weight of 0 would unmask it.
        is_masked = torch.lt(logits, MASKED / 2, out=torch.empty_like(logits))
        return weights.clamp_(min=is_masked)


@dataclass
class Largest(Reduction):
    """The largest logit, without a gradient. Over no cells it is about MASKED."""

    def of(self, logits: Tensor) -> Tensor:
        return logits.detach().amax(1)

    def reduce_tile(self, cells: MaskedScores) -> TileResult:
        return TileResult(None, None, running_max=self.of(cells.logits(self.scale, self.bias)))

    def from_total(self, total: Tensor, running_max: Tensor) -> Tensor:
        return running_max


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
    running_max = logits.detach().amax(1)
    return (logits - running_max.unsqueeze(1)).mul_(LOG2_E).exp2_().sum(1).log().add_(running_max)


def _powers_of_two(exponents: Tensor) -> TileResult:
    running_max = exponents.amax(1)
    powers = exponents.sub_(running_max.unsqueeze(1)).exp2_()
    return TileResult(powers.sum(1), powers, running_max)
