"""What a fused loss is written in: reductions over each anchor's positives and negatives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number
from ..base.partial_loss import Tally
from ..base.slices import part_of
from .cross_rank import Peers, merge_across, needs_slope
from .masked_scores import Cells
from .reductions import Reduction
from .relations import SameLabel
from .score import Score
from .score_matrix import Backend, Band, Grid, Layout, Reduced


class SubLoss(NamedTuple):
    """For each anchor: the sum of its terms, their number, and the number of them above zero."""

    total: Tensor
    size: Tensor | int = 1
    nonzero: Tensor | None = None


class Outcome(NamedTuple):
    """A fused loss before its reducer, and each anchor's number of pairs that took part."""

    sub_losses: dict[str, SubLoss]
    positives: Tensor
    negatives: Tensor


@dataclass
class Direction:
    """The anchors that are the rows of the score matrix, or those that are its columns."""

    anchors: slice
    peers: Peers | None  # the ranks that have these same anchors

    def total(self, values: Tensor) -> Tensor:
        """This rank's part of the sum of one value for each anchor."""
        total = part_of(values, self.anchors).sum()
        return total if self.peers is None else total / self.peers.size

    def count(self, counts: Tensor | int) -> Number:
        """The same for whole numbers, which the first rank counts. An integer stands for every anchor's."""
        if self.peers is not None and self.peers.rank > 0:
            return 0
        if isinstance(counts, int):
            return counts * (self.anchors.stop - self.anchors.start)
        return part_of(counts, self.anchors).sum(dtype=torch.int64)


@dataclass
class Pairs:
    """Every anchor with every reference. With `peers`, each rank has a part of the last direction's pairs."""

    grid: Grid
    make_backend: Callable[[Grid], Backend]
    peers: Peers | None = None
    band: Band | None = None
    given: Backend | None = None  # the backend, if it has its scores already
    gain: Number | None = None  # what `times` has left for the reductions to apply
    largest_scores: Tensor | None = None  # see `closest`

    @cached_property
    def backend(self) -> Backend:
        return self.given or self.make_backend(self.grid)

    @property
    def score(self) -> Score:
        return self.grid.score

    @property
    def directions(self) -> list[Direction]:
        rows = slice(0, self.grid.shape[0])
        if self.grid.layout is Layout.BOTH:
            return [Direction(rows, None), Direction(slice(rows.stop, self.grid.size), self.peers)]
        return [Direction(rows, self.peers)]

    def reduce(self, *reductions: Reduction) -> list[Reduced]:
        """One result for each reduction, from one pass. Collectives: with `peers`, a merge."""
        if self.gain is not None:
            reductions = tuple(reduction.times(self.gain) for reduction in reductions)
        if self.peers is None:
            return self.backend.reduce(reductions, self.band, with_slope=False)
        results = self.backend.reduce(reductions, self.band, with_slope=any(map(needs_slope, reductions)))
        return merge_across(self.peers, reductions, results, self.directions[-1].anchors)

    def positives(self) -> Cells:
        """Each anchor's positives side by side, if `backend.has_whole_rows`."""
        return self.backend.positives(self.band)

    def mean(self, terms: Tensor) -> Tally:
        """This rank's part of the mean of one term for each anchor."""
        tally = Tally()
        for direction in self.directions:
            tally.add(Tally({"loss": direction.total(terms)}, {"loss": direction.count(1)}))
        return tally

    def times(self, gain: Number) -> "Pairs":
        """The same pairs, with every score multiplied by `gain`, such as one over a temperature.

        Call it once, after any `within`, whose limits are for the plain scores.
        """
        if self.given is not None or self.score.euclidean:
            return replace(self, gain=gain)
        # Inside the matrix product, a learned gain costs no pass over the cells.
        return replace(self, grid=replace(self.grid, gain=gain))

    def under(self, score: Score) -> "Pairs":
        """The same pairs with another score."""
        if score == self.score:
            return self
        return Pairs(replace(self.grid, score=score), self.make_backend, self.peers)

    def within(self, band: Band) -> "Pairs":
        """Only the pairs that `band` lets through."""
        return replace(self, band=band, given=self.backend)

    def closest(self) -> Number | None:
        """Each anchor's largest score with any reference, even one of no pair, where that is known."""
        if self.largest_scores is not None:
            return self.largest_scores
        relation = self.grid.relation
        if not isinstance(relation, SameLabel) or relation.own is None:
            return None
        if self.score.euclidean or self.score.normalized:  # it is the score with its own copy
            return float(self.score.is_cosine)
        return self.grid.anchors.detach().square().sum(1)
