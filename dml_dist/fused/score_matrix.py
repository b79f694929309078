"""The input and the output of a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number
from ..queues.storage import References
from .masks import MaskedScores, PairType, Relation
from .reductions import Reduction
from .score import Score


class Layout(Enum):
    """Which rows and columns of the score matrix are anchors."""

    ROWS = auto()
    BOTH = auto()  # rows and columns; the columns are numbered after the rows, and are at least as many
    SYMMETRIC = auto()  # the rows, which equal the columns, so that one triangle holds all scores


@dataclass
class ScoreMatrix:
    """The recipe for an (anchors, references) matrix of scores. Backends compute it."""

    anchors: Tensor  # in the dtype of the scores
    references: References  # in any dtype; if they need no gradient, they may change before backward
    score: Score
    relation: Relation
    layout: Layout = Layout.ROWS
    matmul_dtype: torch.dtype | None = None  # a narrower dtype in which a GPU may multiply, as under autocast
    scale: Number = 1  # multiplies every score. Only for dot products

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.anchors.shape[0], len(self.references)

    @property
    def size(self) -> int:
        """The number of anchors, counting the columns if they are anchors too."""
        rows, columns = self.shape
        return rows + columns if self.layout is Layout.BOTH else rows

    @property
    def references_are_anchors(self) -> bool:
        return self.references is self.anchors


class ReductionResult(NamedTuple):
    """A reduction's result. Each field has one entry for each anchor."""

    value: Tensor
    num_pairs: Tensor  # pairs that were not excluded; integer values in any dtype, like `counts`
    counts: Tensor | None = None  # see Reduction.with_counts
    grad_bias: Tensor | None = None  # d value / d bias, if `reduce` was asked for it


class Backend:
    """A way to compute reductions. All backends give the same results, up to rounding."""

    has_whole_rows: bool  # whether `positives` can be called

    def reduce(
        self, reductions: Sequence[Reduction], score_filter: "ScoreFilter | None", with_grad_bias: bool
    ) -> list[ReductionResult]:
        """One result per reduction, differentiable in the rows, the scales and the biases."""
        raise NotImplementedError

    def positives(self, score_filter: "ScoreFilter | None") -> MaskedScores:
        """Differentiable scores in which row i holds all the positives of anchor i."""
        raise NotImplementedError

    def hardest(self, pair_type: PairType) -> Tensor:
        """The column of each row's farthest positive or closest negative: the first of ties, or -1."""
        raise NotImplementedError

    def scores(self, rows: slice, columns: slice) -> Tensor:
        """A block of the score matrix, without a gradient."""
        raise NotImplementedError


@dataclass
class ScoreFilter:
    """Excludes the pairs whose score is outside their anchor's limits. The limits carry no gradient."""

    positives_below: Tensor | None = None
    negatives_above: Tensor | None = None
    negatives_up_to: Tensor | None = None
    scored_by: Backend | None = None  # computes the filtered scores, if the miner has another Score

    def limits(self, pair_type: PairType) -> list[tuple[Callable[..., Tensor], Tensor]]:
        """The limits for `pair_type`, each with the comparison that is true for a score outside it."""
        if pair_type is PairType.POSITIVES:
            tests = [(torch.ge, self.positives_below)]
        else:
            tests = [(torch.le, self.negatives_above), (torch.gt, self.negatives_up_to)]
        return [(is_outside, limits) for is_outside, limits in tests if limits is not None]

    def apply(
        self, pair_type: PairType, masked: MaskedScores, filter_scores: Tensor, anchors: slice
    ) -> MaskedScores:
        """Excludes from `masked` the pairs whose `filter_scores` are outside the limits of `anchors`."""
        for is_outside, limits in self.limits(pair_type):
            outside = is_outside(filter_scores, limits[anchors, None], out=torch.empty_like(filter_scores))
            masked = masked.without(outside)
        return masked
