"""Reductions: each turns the logits of an anchor's positives, or of its negatives, into one number."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from ..base.autograd import Number, detach_number
from .masks import MASKED, MaskedScores, PairType, greater_mask

# Exponentials are taken in base 2. On a CPU, exp is forty times as slow as exp2 where it underflows, which it
# does for every masked pair.
LOG2_E = math.log2(math.e)

Same = TypeVar("Same", bound="Reduction")


class TileResult(NamedTuple):
    """A reduction over the pairs of one tile."""

    total: Tensor | None  # (anchors,): the sum of the pairs' terms
    grad_logits: Tensor | None  # (anchors, references): the derivative of `total` in each logit
    running_max: Tensor | None = None  # (anchors,): the two above are divided by 2**running_max
    counts: Tensor | None = None


@dataclass
class Reduction:
    """A sum over the pairs of `pair_type`, of a function of each pair's logit, scale * score + bias.

    A new reduction only needs to define `of`, and then works on every backend.
    """

    pair_type: PairType
    scale: Number = 1.0  # a number, or a 0-dim tensor
    bias: Number = 0.0  # a number, a 0-dim tensor, or (anchors,)

    def of(self, logits: Tensor) -> Tensor:
        """The definition: (anchors, references) -> (anchors,). Excluded pairs have logits of about MASKED."""
        raise NotImplementedError

    def with_counts(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns `of`, and optional integer counts (anchors, ...) that add up over the references."""
        return self.of(logits), None

    def tile_logits(self, masked: MaskedScores, in_place: bool = False) -> Tensor:
        """The input of `reduce_tile`."""
        return masked.logits(self.scale, self.bias, in_place)

    def reduce_tile(self, logits: Tensor) -> TileResult:
        """`of` and its derivative, for the tiled backend. It may overwrite `logits`.

        Overriding it with the derivative's formula saves passes over the tile. It also avoids autograd, which
        inside an activation checkpoint would recompute the whole step.
        """
        with torch.enable_grad():
            total, counts = self.with_counts(logits.requires_grad_())
            (grad_logits,) = torch.autograd.grad(total.sum(), logits)
        return TileResult(total.detach(), grad_logits, counts=counts)

    def summand(self, part: Tensor, running_max: Tensor) -> Tensor:
        """Converts the value over a subset of the pairs into a term that adds up across subsets.

        `running_max` is the largest value of any subset.
        """
        return part

    def from_total(self, total: Tensor, running_max: Tensor) -> Tensor:
        """Converts the sum of the summands into the value over all pairs."""
        return total

    def share(self, part: Tensor, whole: Tensor) -> Number:
        """The derivative of the value over all pairs with respect to the value over a subset."""
        return 1.0

    def for_anchors(self: Same, anchors: slice) -> Same:
        """This reduction, restricted to a slice of the anchors."""
        if isinstance(self.bias, Tensor) and self.bias.ndim:
            return replace(self, bias=self.bias[anchors])
        return self

    def times(self: Same, scale: Number) -> Same:
        """This reduction, applied to the scores times `scale`."""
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

    def reduce_tile(self, logits: Tensor) -> TileResult:
        grad_logits = greater_mask(logits, MASKED / 2)
        return TileResult(logits.mul_(grad_logits).sum(1), grad_logits)


@dataclass
class Hinge(Reduction):
    """The sum of relu(logit). `counts` is the number of positive logits."""

    def of(self, logits: Tensor) -> Tensor:
        return logits.relu().sum(1)

    def with_counts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self.of(logits), greater_mask(logits, 0).sum(1)

    def reduce_tile(self, logits: Tensor) -> TileResult:
        terms = logits.relu_()
        total = terms.sum(1)
        grad_logits = terms.sign_()
        return TileResult(total, grad_logits, counts=grad_logits.sum(1))


@dataclass
class Softplus(Reduction):
    """The sum of log(1 + exp(logit)), with each term smoothly limited to `cap`."""

    cap: float = math.inf

    def of(self, logits: Tensor) -> Tensor:
        return capped_softplus(logits, self.cap).sum(1)

    def reduce_tile(self, logits: Tensor) -> TileResult:
        total = self.of(logits)
        if self.cap == math.inf:
            return TileResult(total, logits.sigmoid_())
        return TileResult(total, logits.sigmoid() - logits.sub_(self.cap).sigmoid_())


@dataclass
class LogSumExp(Reduction):
    """The log of the sum of exp(logit). It is about MASKED for an anchor without pairs."""

    def of(self, logits: Tensor) -> Tensor:
        return logsumexp(logits)

    def tile_logits(self, masked: MaskedScores, in_place: bool = False) -> Tensor:
        return masked.logits(self.scale * LOG2_E, self.bias * LOG2_E, in_place)

    def reduce_tile(self, logits: Tensor) -> TileResult:
        return _powers_of_two(logits)

    def summand(self, part: Tensor, running_max: Tensor) -> Tensor:
        return (part - running_max).exp()

    def from_total(self, total: Tensor, running_max: Tensor) -> Tensor:
        return total.log() + running_max

    def share(self, part: Tensor, whole: Tensor) -> Tensor:
        return (part - whole).exp()


@dataclass
class SelfWeighted(LogSumExp):
    """The log-sum-exp of logit * weight, where weight = relu(logit / |scale| + gap) is detached."""

    gap: float = 0.0

    def of(self, logits: Tensor) -> Tensor:
        return logsumexp(logits * self._weights(logits.detach()))

    def reduce_tile(self, logits: Tensor) -> TileResult:
        weights = self._weights(logits, LOG2_E)
        result = _powers_of_two(logits.mul_(weights))
        assert result.grad_logits is not None
        return result._replace(grad_logits=result.grad_logits.mul_(weights))

    def _weights(self, logits: Tensor, unit: float = 1) -> Tensor:
        weights = torch.rsub(logits, self.gap, alpha=-1 / (unit * abs(float(detach_number(self.scale)))))
        # A masked pair gets weight 1, since a weight of 0 would unmask it.
        is_masked = torch.lt(logits, MASKED / 2, out=torch.empty_like(logits))
        return weights.clamp_(min=is_masked)


@dataclass
class Largest(Reduction):
    """The largest logit, detached. It is about MASKED for an anchor without pairs."""

    def of(self, logits: Tensor) -> Tensor:
        return logits.detach().amax(1)

    def reduce_tile(self, logits: Tensor) -> TileResult:
        return TileResult(None, None, running_max=self.of(logits))

    def from_total(self, total: Tensor, running_max: Tensor) -> Tensor:
        return running_max


def softplus(values: Tensor) -> Tensor:
    """log(1 + exp), without the step of 2e-9 that torch's softplus has at 20 by default."""
    return functional.softplus(values, threshold=40)


def capped_softplus(values: Tensor, cap: float) -> Tensor:
    """softplus, smoothly limited to `cap`. For a large cap it is -log(exp(-softplus) + exp(-cap))."""
    if cap == math.inf:
        return softplus(values)
    values = values.clamp(max=cap + 40)  # without it, rounding would lose the cap in the difference
    return softplus(values) - softplus(values - cap)


def logsumexp(logits: Tensor) -> Tensor:
    """`logits.logsumexp(1)`, through exp2."""
    running_max = logits.detach().amax(1)
    return (logits - running_max.unsqueeze(1)).mul_(LOG2_E).exp2_().sum(1).log().add_(running_max)


def _powers_of_two(exponents: Tensor) -> TileResult:
    running_max = exponents.amax(1)
    powers = exponents.sub_(running_max.unsqueeze(1)).exp2_()
    return TileResult(powers.sum(1), powers, running_max)
