"""Triplet margin loss over all triplets, or those whose gap lies in a window, without listing them.

A triplet's gap is its positive's score minus its negative's. It is violated if the gap is below the margin.
With an anchor's positives sorted, binary searches find the range of them that each negative violates, and a
histogram of those ranges counts the negatives that violate each positive. The loss is linear in the scores,
with these counts as weights.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.autograd import Number, detach_number
from ..listed import ListedScores
from ..masks import PairType
from ..pairs import FusedTerms, Pairs, SubLoss
from ..reductions import Reduction, TileResult


class Window(NamedTuple):
    """The triplets with low < gap <= high."""

    low: float = -math.inf
    high: float = math.inf


ANY_GAP = Window()


def triplet_margin(pairs: Pairs, margin: Number, window: Window = ANY_GAP) -> FusedTerms:
    """The sum of relu(margin - gap) over each anchor's triplets."""
    positives = pairs.positives()
    # Negating twice sorts the masked entries last, where no negative violates them.
    ascending, order = positives.logits(-1.0).detach().neg().sort(1)
    violations = Violations(
        PairType.NEGATIVES, positives=ascending, margin=detach_number(margin), window=window
    )
    (negatives,) = pairs.reduce(violations)
    assert negatives.counts is not None
    violators, in_window = negatives.counts[:, :-1], negatives.counts[:, -1]

    weights = torch.empty_like(ascending).scatter_(1, order, violators.to(ascending.dtype))
    total = negatives.value + (weights * (margin - positives.scores)).sum(1)
    if window.high == math.inf:
        in_window = in_window + positives.num_pairs.long() * negatives.num_pairs.long()
    loss = SubLoss(total, in_window, nonzero=violators.sum(1))
    return FusedTerms({"loss": loss}, positives.num_pairs, negatives.num_pairs)


def listed_triplet_margin(listed: ListedScores, margin: Number) -> dict[str, Tensor]:
    """One term for each given triplet. Entry i of the positives and of the negatives belong to triplet i."""
    return {"loss": (listed.negatives - listed.positives).add_(margin).relu_()}


@dataclass
class Violations(Reduction):
    """The sum of the negatives' scores, each times the number of positives that it violates.

    `counts` is (anchors, positives + 1): the number of negatives that violate each positive, and in the last
    column #(gap <= window.high) - #(gap <= window.low), where an infinite bound counts as 0.
    """

    positives: Tensor = field(kw_only=True)  # (anchors, positives): their scores in ascending order
    margin: Number = field(kw_only=True)
    window: Window = field(kw_only=True)

    def of(self, logits: Tensor) -> Tensor:
        return self.with_counts(logits)[0]

    def with_counts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        grad_logits, counts = self._violated(logits.detach())
        return (logits * grad_logits).sum(1), counts

    def reduce_tile(self, logits: Tensor) -> TileResult:
        grad_logits, counts = self._violated(logits)
        return TileResult(logits.mul_(grad_logits).sum(1), grad_logits, counts=counts)

    def for_anchors(self, anchors: slice) -> "Violations":
        return replace(self, positives=self.positives[anchors])

    def _violated(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the number of positives that each negative violates, and `counts`."""
        scores = scores.contiguous()
        low, high = self.window
        # A negative violates the sorted positives from `starts` up to, but not including, `ends`.
        ends = torch.searchsorted(self.positives - self.margin, scores)
        starts = None
        in_window = ends.new_zeros(len(ends))
        if high < math.inf:
            up_to_high = torch.searchsorted(self.positives - high, scores, right=True)
            ends = torch.minimum(ends, up_to_high)
            in_window += up_to_high.sum(1)
        if low > -math.inf:
            starts = torch.searchsorted(self.positives - low, scores, right=True)
            in_window -= (starts if high == math.inf else torch.minimum(starts, up_to_high)).sum(1)
            starts.clamp_(max=ends)

        ones = ends.new_ones(()).expand_as(ends)
        histogram = ends.new_zeros(len(ends), self.positives.shape[1] + 1).scatter_add_(1, ends, ones)
        if starts is not None:
            histogram.scatter_add_(1, starts, -ones)
            ends -= starts
        running = histogram.cumsum(1)
        violators = running[:, -1:] - running[:, :-1]
        return ends.to(scores.dtype), torch.cat([violators, in_window[:, None]], 1)
