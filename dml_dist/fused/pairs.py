"""The interface in which fused losses are written: reductions over each anchor's positives and negatives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number
from ..base.chunked import PartialLoss
from ..base.tensors import narrow_rows
from ..comm.communicator import Communicator
from .cross_rank import merge_across, needs_grad_bias
from .masks import MaskedScores, SameLabel
from .reductions import Reduction
from .score import Score
from .score_matrix import Backend, Layout, ReductionResult, ScoreFilter, ScoreMatrix


class SubLoss(NamedTuple):
    """Per anchor: the sum of its loss terms, their number, and the number of those above zero."""

    total: Tensor
    size: Tensor | int = 1
    nonzero: Tensor | None = None


class FusedTerms(NamedTuple):
    """A fused loss before its reducer, and each anchor's numbers of positive and negative pairs."""

    sub_losses: dict[str, SubLoss]
    positives: Tensor
    negatives: Tensor


@dataclass
class Direction:
    """The anchors of one direction of a loss: the rows of the score matrix, or its columns."""

    anchors: slice
    cross_rank: Communicator | None  # set if other ranks have these same anchors, with other references

    def total(self, values: Tensor) -> Tensor:
        """This rank's share of the sum of `values`, which has one entry per anchor."""
        total = narrow_rows(values, self.anchors).sum()
        return total if self.cross_rank is None else total / self.cross_rank.size

    def count(self, counts: Tensor | int) -> Number:
        """Like `total`, for integers. Rank 0 counts shared anchors. An int is the count of every anchor."""
        if self.cross_rank is not None and self.cross_rank.rank > 0:
            return 0
        if isinstance(counts, int):
            return counts * (self.anchors.stop - self.anchors.start)
        return narrow_rows(counts, self.anchors).sum(dtype=torch.int64)


@dataclass
class Pairs:
    """All pairs of an anchor and a reference. `cross_rank` splits the last direction's references."""

    matrix: ScoreMatrix
    make_backend: Callable[[ScoreMatrix], Backend]
    cross_rank: Communicator | None = None
    score_filter: ScoreFilter | None = None
    given: Backend | None = None  # used instead of `make_backend` when the scores exist already
    scale: Number | None = None  # the factor from `times`, if it could not be folded into `matrix`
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
        """Computes all `reductions` in one pass. Collectives: with `cross_rank`, those of `merge_across`."""
        if self.scale is not None:
            reductions = tuple(reduction.times(self.scale) for reduction in reductions)
        if self.cross_rank is None:
            return self.backend.reduce(reductions, self.score_filter, with_grad_bias=False)
        with_grad_bias = any(map(needs_grad_bias, reductions))
        results = self.backend.reduce(reductions, self.score_filter, with_grad_bias)
        return merge_across(self.cross_rank, reductions, results, self.directions[-1].anchors)

    def positives(self) -> MaskedScores:
        """The scores of each anchor's positives, padded to one width. Needs `backend.has_whole_rows`."""
        return self.backend.positives(self.score_filter)

    def mean(self, terms: Tensor) -> PartialLoss:
        """This rank's share of the mean of `terms`, which has one entry per anchor."""
        partial_loss = PartialLoss()
        for direction in self.directions:
            partial_loss.add(PartialLoss({"loss": direction.total(terms)}, {"loss": direction.count(1)}))
        return partial_loss

    def times(self, scale: Number) -> "Pairs":
        """The same pairs, with every score multiplied by `scale`, such as 1 / temperature.

        Call it once, and after `within`, whose limits apply to unscaled scores.
        """
        if self.given is not None or self.score.euclidean:
            return replace(self, scale=scale)
        # Folded into the matmul, a learned scale costs no additional pass over the scores.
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
        """Each anchor's largest score with any reference, its own copy included. None if that is unknown."""
        if self.largest_scores is not None:
            return self.largest_scores
        relation = self.matrix.relation
        if not isinstance(relation, SameLabel) or relation.self_index is None:
            return None
        # The largest score is that with the anchor's own copy.
        if self.score.euclidean or self.score.normalized:
            return float(self.score.is_cosine)
        return self.matrix.anchors.detach().square().sum(1)
