"""What a backend is given, and what it has to return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..base.autograd import Number
from .masked_scores import MaskedScores
from .reductions import Reduction
from .relations import PairType, Relation
from .score import Score


class References(Protocol):
    """Rows that are fetched by a slice or an index: a tensor, or a queue as it would be after a write."""

    @property
    def dtype(self) -> torch.dtype: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | Tensor, /) -> Tensor: ...


class Layout(Enum):
    """Which rows and columns of the score matrix are anchors."""

    ROWS = auto()
    BOTH = auto()  # the columns too, which are numbered after the rows and are at least as many
    SYMMETRIC = auto()  # the rows, which are the columns too, so that one triangle holds all the scores


@dataclass
class ScoreMatrix:
    """An anchors x references matrix of scores that has not been computed."""

    anchors: Tensor  # in the dtype of the scores
    references: References  # in any dtype. Those that need no gradient may change before backward
    score: Score
    relation: Relation
    layout: Layout = Layout.ROWS
    matmul_dtype: torch.dtype | None = None  # the dtype that a GPU may multiply in, if it is a narrower one
    scale: Number = 1  # multiplies every score. Only for dot products

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.anchors.shape[0], len(self.references)

    @property
    def size(self) -> int:
        """The number of anchors, counting the columns if they are anchors too."""
        rows, columns = self.shape
        return rows + columns if self.layout is Layout.BOTH else rows


class ReductionResult(NamedTuple):
    """A reduction's result. Each field has one entry for each anchor."""

    value: Tensor
    num_pairs: Tensor  # the number of cells that counted. Like the next, whole numbers of any dtype
    counts: Tensor | None = None  # the reduction's own
    grad_bias: Tensor | None = None  # the derivative of `value` in the offset, if `reduce` was asked for it


class Backend:
    """A way to compute reductions. All backends give the same results, up to rounding."""

    has_whole_rows: bool  # whether `positives` can be called

    def reduce(
        self, reductions: Sequence[Reduction], score_filter: "ScoreFilter | None", with_grad_bias: bool
    ) -> list[ReductionResult]:
        """Differentiable in the rows, the gains and the offsets."""
        raise NotImplementedError

    def positives(self, score_filter: "ScoreFilter | None") -> MaskedScores:
        """Differentiable cells in which each anchor's row holds all its positives."""
        raise NotImplementedError

    def hardest(self, pair_type: PairType) -> Tensor:
        """Each row's farthest positive or closest negative: the first of equals, or -1 if it has none."""
        raise NotImplementedError

    def scores(self, rows: slice, columns: slice) -> Tensor:
        """A block of the score matrix, without a gradient."""
        raise NotImplementedError


@dataclass
class ScoreFilter:
    """Leaves out the cells whose score is not within their anchor's limits. This carries no gradient."""

    positives_below: Tensor | None = None
    negatives_above: Tensor | None = None
    negatives_up_to: Tensor | None = None
    scored_by: Backend | None = (
        None  # has the scores that the limits are for, if a miner has a Score of its own
    )

    def limits(self, pair_type: PairType) -> list[tuple[Callable[..., Tensor], Tensor]]:
        """That side's limits, each after the comparison that puts a score outside it."""
        if pair_type is PairType.POSITIVES:
            tests = [(torch.ge, self.positives_below)]
        else:
            tests = [(torch.le, self.negatives_above), (torch.gt, self.negatives_up_to)]
        return [(is_outside, limits) for is_outside, limits in tests if limits is not None]

    def apply(self, pair_type: PairType, cells: MaskedScores, judged: Tensor, anchors: slice) -> MaskedScores:
        """`cells` without those whose score in `judged` is outside the limits of `anchors`."""
        for is_outside, limits in self.limits(pair_type):
            outside = is_outside(judged, limits[anchors, None], out=torch.empty_like(judged))
            cells = cells.without(outside)
        return cells
