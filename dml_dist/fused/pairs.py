"""What a fused loss is written in: reductions over each anchor's positives and negatives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number
from ..base.partial_loss import PartialLoss
from ..base.slices import narrow_rows
from .cross_rank import CrossRankOps, merge_across, needs_grad_bias
from .masked_scores import MaskedScores
from .reductions import Reduction
from .relations import SameLabel
from .score import Score
from .score_matrix import Backend, Layout, ReductionResult, ScoreFilter, ScoreMatrix


class SubLoss(NamedTuple):
    """For each anchor: the sum of its terms, their number, and the number of them above zero."""

    total: Tensor
    size: Tensor | int = 1
    nonzero: Tensor | None = None


class FusedTerms(NamedTuple):
    """A fused loss before its reducer, and each anchor's number of pairs that took part."""

    sub_losses: dict[str, SubLoss]
    positives: Tensor
    negatives: Tensor


@dataclass
class Direction:
    """The anchors that are the rows of the score matrix, or those that are its columns."""

    anchors: slice
    cross_rank: CrossRankOps | None  # the ranks that have these same anchors

    def total(self, values: Tensor) -> Tensor:
        """This rank's part of the sum of one value for each anchor."""
        total = narrow_rows(values, self.anchors).sum()
        return total if self.cross_rank is None else total / self.cross_rank.size

    def count(self, counts: Tensor | int) -> Number:
        """The same for whole numbers, which the first rank counts. An integer stands for every anchor's."""
        if self.cross_rank is not None and self.cross_rank.rank > 0:
            return 0
        if isinstance(counts, int):
            return counts * (self.anchors.stop - self.anchors.start)
        return narrow_rows(counts, self.anchors).sum(dtype=torch.int64)


@dataclass
class Pairs:
    """Every anchor with every reference.

    With `cross_rank`, each rank has a part of the last direction's pairs.
    """

    matrix: ScoreMatrix
    make_backend: Callable[[ScoreMatrix], Backend]
    cross_rank: CrossRankOps | None = None
    score_filter: ScoreFilter | None = None
    given: Backend | None = None  # the backend, if it has its scores already
    scale: Number | None = None  # what `times` has left for the reductions to apply
    largest_scores: Tensor | None = None  # see `closest`

    @cached_property
    def backend(self) -> Backend:
        return self.given or self.make_backend(self.matrix)

    @property
    def score(self) -> Score:
        return self.matrix.score

    @property
    def directions(self) -> list[Direction]:
        rows = slice(0, self.matrix.shape[0])
        if self.matrix.layout is Layout.BOTH:
            return [Direction(rows, None), Direction(slice(rows.stop, self.matrix.size), self.cross_rank)]
        return [Direction(rows, self.cross_rank)]

    def reduce(self, *reductions: Reduction) -> list[ReductionResult]:
        """One result for each reduction, from one pass. Collectives: with `cross_rank`, a merge."""
        if self.scale is not None:
            reductions = tuple(reduction.times(self.scale) for reduction in reductions)
        if self.cross_rank is None:
            return self.backend.reduce(reductions, self.score_filter, with_grad_bias=False)
        results = self.backend.reduce(
            reductions, self.score_filter, with_grad_bias=any(map(needs_grad_bias, reductions))
        )
        return merge_across(self.cross_rank, reductions, results, self.directions[-1].anchors)

    def positives(self) -> MaskedScores:
        """Each anchor's positives side by side, if `backend.has_whole_rows`."""
        return self.backend.positives(self.score_filter)

    def mean(self, terms: Tensor) -> PartialLoss:
        """This rank's part of the mean of one term for each anchor."""
        partial_loss = PartialLoss()
        for direction in self.directions:
            partial_loss.add(PartialLoss({"loss": direction.total(terms)}, {"loss": direction.count(1)}))
        return partial_loss

    def times(self, scale: Number) -> "Pairs":
        """The same pairs, with every score multiplied by `scale`, such as one over a temperature.

        Call it once, after any `within`, whose limits are for the plain scores.
        """
        if self.given is not None or self.score.euclidean:
            return replace(self, scale=scale)
        # Inside the matrix product, a learned gain costs no pass over the cells.
        return replace(self, matrix=replace(self.matrix, scale=scale))

    def under(self, score: Score) -> "Pairs":
        """The same pairs with another score."""
        if score == self.score:
            return self
        return Pairs(replace(self.matrix, score=score), self.make_backend, self.cross_rank)

    def within(self, score_filter: ScoreFilter) -> "Pairs":
        """Only the pairs that `score_filter` lets through."""
        return replace(self, score_filter=score_filter, given=self.backend)

    def closest(self) -> Number | None:
        """Each anchor's largest score with any reference, even one of no pair, where that is known."""
        if self.largest_scores is not None:
            return self.largest_scores
        relation = self.matrix.relation
        if not isinstance(relation, SameLabel) or relation.self_index is None:
            return None
        if self.score.euclidean or self.score.normalized:  # it is the score with its own copy
            return float(self.score.is_cosine)
        return self.matrix.anchors.detach().square().sum(1)
