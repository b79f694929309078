"""The anchors x references matrix of scores: its tiles, and the gradient of the rows behind them."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number
from .score import SMALLEST_NORM, Score, cancellation_threshold, direct_squared_distances

HALVES = (torch.bfloat16, torch.float16)
FAR = 1e12  # the squared distance given to an anchor's own copy, which no loss reads


class Sizes(NamedTuple):
    """A tile has at most `rows` rows, `columns` columns and `cells` cells."""

    rows: int
    columns: int
    cells: int
    kept: int  # up to this many slopes are kept for backward instead of being computed again
    unlisted: int  # up to this many cells, a mask is cheaper than listing the positives


# On a CPU a tile stays in cache; on a GPU it outweighs its kernel launches.
CPU_SIZES = Sizes(rows=1024, columns=4096, cells=2**19, kept=2**25, unlisted=2**15)
GPU_SIZES = Sizes(rows=4096, columns=2**18, cells=2**24, kept=2**27, unlisted=2**24)


class Layout(Enum):
    """Whose reductions a tile feeds."""

    ROWS = auto()
    BOTH = auto()  # the references are anchors too, numbered after the others
    SYMMETRIC = auto()  # the references are the anchors, so a tile also stands for its mirror image


class Operand(NamedTuple):
    """Rows as they are multiplied. They are normalised after the product, so that none is rounded again."""

    rows: Tensor
    norms: Any  # (n, 1), or None where the score needs none
    factors: Any  # (n, 1): what the row's products are multiplied by, or None

    def part(self, span: slice) -> "Operand":
        if span.stop - span.start == len(self.rows):
            return self
        return Operand(self.rows[span], *(None if each is None else each[span] for each in self[1:]))

    def scaled(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.rows[rows] if self.factors is None else self.rows[rows] * self.factors[rows]

    def squares(self) -> Tensor:
        return (self.norms if self.factors is None else self.norms * self.factors).square()


@dataclass
class Grid:
    """Scores over `temperature`, which needs a dot product. The rows carry no graph, and keep their dtype."""

    anchors: Tensor
    refs: Any  # a tensor, or anything that gives one for a slice or an index
    score: Score
    dtype: torch.dtype  # of the scores
    operands: torch.dtype  # in which the rows can be held without rounding
    layout: Layout = Layout.ROWS
    own: Tensor | int | None = None  # each anchor's own copy among the references, or the first anchor's
    temperature: Number | None = None

    def __post_init__(self) -> None:
        self.shape, self.device = (len(self.anchors), len(self.refs)), self.anchors.device
        self.sizes = CPU_SIZES if self.anchors.is_cpu else GPU_SIZES
        # A distance's gradient cancels, so its weights must not be rounded to half precision.
        in_half = self.anchors.is_cuda and self.operands in HALVES and not self.score.euclidean
        self.multiplied = self.operands if in_half else self.dtype
        self.height = max(1, min(self.shape[0], self.sizes.rows))
        self.width = min(self.sizes.columns, max(1, self.sizes.cells // self.height))
        if self.layout is Layout.SYMMETRIC:
            self.height = self.width = min(self.sizes.rows, math.isqrt(self.sizes.cells))
        self.size = self.shape[0] + self.shape[1] * (self.layout is Layout.BOTH)  # all that are anchors
        self.row_spans = spans(self.shape[0], self.height)
        self.tiles = [
            (rows, columns)
            for columns in spans(self.shape[1], self.width)
            for rows in self.row_spans
            if self.layout is not Layout.SYMMETRIC or rows.start <= columns.start
        ]

    def mirror(self, rows: slice, columns: slice) -> slice | None:
        """The anchors that a tile's columns are, if it feeds their reductions."""
        if self.layout is Layout.BOTH:
            return slice(self.shape[0] + columns.start, self.shape[0] + columns.stop)
        return columns if self.layout is Layout.SYMMETRIC and rows != columns else None

    @cached_property
    def left(self) -> Operand:
        return self.measured(self.anchors.to(self.multiplied), self.temperature)

    @cached_property
    def _right(self) -> dict[int, Operand]:
        return {}

    def right(self, columns: slice) -> Operand:
        """A block of references. Only the last one is remembered, so a queue is never copied."""
        if self.refs is self.anchors and self.temperature is None:
            return self.left.part(columns)
        if columns.start not in self._right:
            self._right.clear()
            self._right[columns.start] = self.fetch(columns)
        return self._right[columns.start]

    def fetch(self, references: slice | Tensor) -> Operand:
        return self.measured(self.refs[references].to(self.multiplied), unit=self.score.unit_refs)

    def measured(self, rows: Tensor, temperature: Number | None = None, unit: bool = False) -> Operand:
        norms = divisors = None
        if (self.score.normalized and not unit) or self.score.euclidean:
            norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=self.dtype)
        if norms is not None and self.score.normalized:
            # In float16, the weights of a zero row would swamp all the others of its tile.
            swamps = self.operands == torch.float16
            divisors = torch.where(norms > 0, norms, 1) if swamps else norms.clamp(min=SMALLEST_NORM)
        if temperature is not None:
            divisors = rows.new_ones(len(rows), 1, dtype=self.dtype) if divisors is None else divisors
            return Operand(rows, divisors, (divisors * temperature).reciprocal_())
        if divisors is None:
            return Operand(rows, norms, None)
        return Operand(rows, norms if self.score.euclidean else divisors, divisors.reciprocal())

    def scores(self, rows: slice, columns: slice) -> Tensor:
        anchors, refs = self.left.part(rows), self.right(columns)
        scores = self._product(anchors.rows, refs.rows.T)
        if not self.score.euclidean:
            return _scaled(scores, anchors.factors, refs.factors)
        squares = anchors.squares()
        _scaled(scores, anchors.factors, refs.factors)
        torch.sub(refs.squares().T, scores, alpha=2, out=scores).add_(squares)
        self.add_to_own(scores, rows, columns, FAR)
        (close,) = torch.where(scores.amin(1) <= squares[:, 0] * cancellation_threshold(scores))
        if len(close):
            scores[close] = direct_squared_distances(anchors.scaled(close), refs.scaled())
        return scores.neg_() if self.score.power == 2 else scores.sqrt_().neg_()

    def add_to_own(self, cells: Tensor, rows: slice, columns: slice, value: float) -> None:
        if isinstance(self.own, int):
            cells.diagonal(self.own + rows.start - columns.start).add_(value)
        elif self.own is not None:
            wanted = self.own[rows, None] - columns.start
            places = wanted.clamp(0, cells.shape[1] - 1)
            cells.scatter_add_(1, places, (places == wanted).to(cells.dtype).mul_(value))

    def pull(self, weights: Tensor, own: Operand, others: Operand, into: Tensor | None = None) -> Tensor:
        """The gradient of `own`'s rows, before `projected`, from `weighed` weights. It is added to `into`."""
        factor = self.score.product_factor
        if into is not None and weights.dtype == self.dtype:
            gradient = into.addmm_(weights, others.rows, alpha=factor)
        else:
            gradient = self._product(weights, others.rows)
            gradient = gradient if factor == 1 else gradient.mul_(factor)
            gradient = gradient if into is None else into.add_(gradient)
        if self.score.euclidean and not self.score.normalized:  # normalising projects this part away
            gradient.addcmul_(own.rows, weights.sum(1, keepdim=True), value=-factor)
        return gradient

    def weighed(self, weights: Tensor, *factors: Any) -> tuple[Tensor, Tensor | None]:
        """Weights on the products of the rows as given, ready to be multiplied; and their unit, if not 1."""
        _scaled(weights, *factors)
        if self.multiplied != torch.float16:
            return weights.to(self.multiplied), None
        unit = torch.linalg.vector_norm(weights, torch.inf).clamp_(min=1e-30)  # or small ones flush to zero
        return weights.div_(unit).half(), unit

    def projected(self, gradient: Tensor, rows: Operand, wants_moment: bool = False) -> Tensor | None:
        """Take out, in place, the part along each row that is normalised. Returns sum(gradient * rows)."""
        if not self.score.normalized and not wants_moment:
            return None
        moment = None
        for span in spans(len(gradient), max(1, self.sizes.cells // gradient.shape[1])):
            part, block = gradient[span], rows.part(span)
            along = (part * block.rows).sum(1, keepdim=True)
            if wants_moment:
                moment = along.sum() if moment is None else moment + along.sum()
            if self.score.euclidean and self.score.normalized:
                part.addcmul_(block.rows, along.mul_(block.factors).mul_(block.factors), value=-1)
            elif self.score.normalized:
                part.addcmul_(block.rows, along.div_(block.norms).div_(block.norms), value=-1)
        return moment

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right if left.dtype == self.dtype else torch.mm(left, right, out_dtype=self.dtype)


def _scaled(cells: Tensor, row_factors: Any, column_factors: Any) -> Tensor:
    cells = cells if row_factors is None else cells.mul_(row_factors)
    return cells if column_factors is None else cells.mul_(column_factors.T)


def spans(length: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, length)) for first in range(0, length, step)]
