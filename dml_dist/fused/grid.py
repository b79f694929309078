"""The anchors x references matrix of scores: its tiles, and the gradient of the rows behind them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number
from ..base.cuts import run_of
from ..base.reading import Reading
from .score import SMALLEST_NORM, Places, Score, close_cells, exact_distances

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
    """Rows as they are multiplied. Each has a divisor, its norm times a temperature, which is applied to the
    row beforehand or, so that a half-precision row is not rounded again, to its products afterwards.
    """

    rows: Tensor
    given: Tensor
    norms: Any = None  # this and the rest: (n, 1) or None
    before: Any = None
    after: Any = None
    squares: Any = None  # of the lengths, once divided

    def part(self, span: slice) -> "Operand":
        if span.stop - span.start == self.rows.shape[0]:
            return self
        return Operand(self.rows[span], self.given[span], *(None if f is None else f[span] for f in self[2:]))

    def divided(self, rows: Any = slice(None)) -> Tensor:
        return self.rows[rows] if self.after is None else self.rows[rows] / self.after[rows]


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
    divides_rows: bool = True  # whether it may do so before a product
    reading: Reading | None = None  # to go along with its own first read

    def __post_init__(self) -> None:
        self.shape, self.device = (self.anchors.shape[0], len(self.refs)), self.anchors.device
        self._scratch: dict[str, Tensor] = {}
        self._right: tuple[slice, Operand] | None = None
        # The rows of both sides are then one operand, and each side takes the root of the temperature.
        self._is_square = self.refs is self.anchors and (
            self.temperature is None or self.layout is Layout.SYMMETRIC
        )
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

    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """Memory that the next tile overwrites, where a CPU would fetch new pages for each."""
        if len(self.tiles) <= 1 or not self.anchors.is_cpu:
            return None
        if name not in self._scratch or self._scratch[name].numel() < math.prod(shape):
            self._scratch[name] = torch.empty(math.prod(shape), dtype=dtype, device=self.device)
        return self._scratch[name][: math.prod(shape)].view(shape)

    def mirror(self, rows: slice, columns: slice) -> slice | None:
        """The anchors that a tile's columns are, if it feeds their reductions."""
        if self.layout is Layout.BOTH:
            return slice(self.shape[0] + columns.start, self.shape[0] + columns.stop)
        return columns if self.layout is Layout.SYMMETRIC and rows != columns else None

    @cached_property
    def left(self) -> Operand:
        few = self.anchors.numel() <= 8 * self.sizes.cells
        divisor: Any = self.temperature
        divisor = divisor**0.5 if self._is_square and divisor is not None else divisor
        return self.measured(self.anchors.to(self.multiplied), divisor, early=few and self._is_early(1))

    def right(self, columns: slice) -> Operand:
        """A block of references. Only the last one is remembered, so a queue is never copied."""
        if self._is_square:
            return self.left.part(columns)
        if self._right is None or self._right[0] != columns:
            self._right = columns, self.fetch(columns)
        return self._right[1]

    def fetch(self, references: slice | Tensor) -> Operand:
        whole = (
            isinstance(self.refs, Tensor) and isinstance(references, slice) and self.width >= self.shape[1]
        )
        rows = (self.refs if whole else self.refs[references]).to(self.multiplied)
        early = self._is_early(0) and self.score.normalized and not self.score.unit_refs
        reuses = early and isinstance(references, slice) and rows.is_contiguous()
        out = self.scratch("references", rows.shape, rows.dtype) if reuses else None
        return self.measured(rows, unit=self.score.unit_refs, early=early, out=out)

    def measured(
        self, rows: Tensor, temperature: Any = None, unit: bool = False, early: bool = False, out: Any = None
    ) -> Operand:
        norms: Any = None
        divisors: Any = None
        if (self.score.normalized and not unit) or self.score.euclidean:
            norms = lengths = _lengths(rows, self.dtype)
            if self.score.normalized:
                # In float16, the weights of a zero row would swamp all the others of its tile.
                swamps = self.operands == torch.float16
                norms = divisors = (
                    torch.where(norms > 0, norms, 1) if swamps else norms.clamp(min=SMALLEST_NORM)
                )
        if temperature is not None:
            divisors = (
                rows.new_ones(len(rows), 1, dtype=self.dtype) if divisors is None else divisors
            ) * temperature
        divided = torch.div(rows, divisors, out=out) if early and divisors is not None else None
        squares = None
        if self.score.euclidean:
            squares = (lengths if divisors is None else lengths / divisors).square()
        if divided is not None:
            return Operand(divided, rows, norms, divisors, None, squares)
        return Operand(rows, rows, norms, None, divisors, squares)

    def _is_early(self, other: int) -> bool:
        """Whether dividing a side's rows is less work than dividing their products with the `other`."""
        if not self.divides_rows or self.multiplied != self.dtype:
            return False
        if self.refs is self.anchors:  # both sides' gradients are added up, and so must be divided alike
            return self._is_square and self.shape[0] >= self.anchors.shape[1]
        return self.shape[other] >= 2 * self.anchors.shape[1]

    def scores(self, rows: slice, columns: slice, passing: bool = False) -> tuple[Tensor, Places]:
        """With the cells that may be at distance 0. If they are `passing`, the next tile overwrites them."""
        refs, anchors = self.right(columns), self.left.part(rows)  # a GPU gets the longer work first
        shape = rows.stop - rows.start, columns.stop - columns.start
        out = self.scratch("scores", shape, self.dtype) if passing else None
        if not self.score.euclidean:
            return _divided(self._product(anchors.rows, refs.rows.T, out), anchors.after, refs.after), ()
        if anchors.after is None and refs.after is None:
            squared = torch.add(anchors.squares, refs.squares.T, out=out)
            squared.addmm_(anchors.rows, refs.rows.T, alpha=-2)
        else:
            squared = _divided(torch.mm(anchors.rows, refs.rows.T, out=out), anchors.after, refs.after)
            torch.sub(refs.squares.T, squared, alpha=2, out=squared).add_(anchors.squares)
        self.add_to_own(squared, rows, columns, FAR)
        close = close_cells(squared, anchors.squares, self.reading)
        is_root = self.score.power == 1
        scores = squared.sqrt_() if is_root else squared  # first, so that a GPU has work during the mending
        if close:
            exact = exact_distances(close, anchors.divided, refs.divided)
            scores.index_put_(close, exact if is_root else exact.square_())
        return scores, close

    def add_to_own(self, cells: Tensor, rows: slice, columns: slice, value: float) -> None:
        if isinstance(self.own, int):
            cells.diagonal(self.own + rows.start - columns.start).add_(value)
        elif self.own is not None:
            wanted = self.own[rows, None] - columns.start
            places = wanted.clamp(0, cells.shape[1] - 1)
            cells.scatter_add_(1, places, (places == wanted).to(cells.dtype).mul_(value))

    def pull(self, weights: Tensor, own: Operand, others: Operand, into: Tensor | None = None) -> Tensor:
        """The gradient of `own`'s rows, before `finish`, from `weighed` weights. It is added to `into`."""
        factor = self.score.product_factor
        if into is not None and weights.dtype == self.dtype:
            gradient = into.addmm_(weights, others.rows, alpha=factor)
        elif factor != 1:  # a distance, which is never multiplied in half precision
            gradient = torch.addmm(own.rows, weights, others.rows, beta=0, alpha=factor)
        else:
            gradient = self._product(weights, others.rows)
            gradient = gradient if into is None else into.add_(gradient)
        if self.score.euclidean and not self.score.normalized:  # normalising projects this part away
            gradient.addcmul_(own.rows, weights.sum(1, keepdim=True), value=-factor)
        return gradient

    def weighed(self, weights: Tensor, row_divisors: Any, column_divisors: Any) -> tuple[Tensor, Any]:
        """Weights on the products of the operands, ready to be multiplied; and their unit, if it is not 1."""
        if self.multiplied == torch.bfloat16 and column_divisors is not None:
            rounded = torch.empty_like(weights, dtype=self.multiplied)
            return torch.div(_divided(weights, row_divisors, None), column_divisors.T, out=rounded), None
        _divided(weights, row_divisors, column_divisors)
        if self.multiplied != torch.float16:
            return weights.to(self.multiplied), None
        unit = torch.linalg.vector_norm(weights, torch.inf).clamp_(min=1e-30)  # or small ones flush to zero
        return weights.div_(unit).half(), unit

    def finish(self, gradient: Tensor, rows: Operand, out: Tensor, wants_moment: bool = False) -> Any:
        """From what `pull` has found to the gradient of the rows as given. Returns sum(gradient * rows)."""
        moment = None
        for span in spans(gradient.shape[0], max(1, self.sizes.cells // gradient.shape[1])):
            block = rows.part(span)
            part, result = (gradient, out) if block is rows else (gradient[span], out[span])
            part = part if block.before is None else part.div_(block.before)
            if self.score.normalized or wants_moment:
                along = (part * block.given).sum(1, keepdim=True)
                if wants_moment:
                    moment = along.sum() if moment is None else moment + along.sum()
            if self.score.normalized:  # which takes out the part along each row
                torch.addcmul(
                    part, block.given, along.div_(block.norms).div_(block.norms), value=-1, out=result
                )
            elif out is not gradient:
                result.copy_(part)
        return moment

    def _product(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        if left.dtype == self.dtype:
            return torch.mm(left, right, out=out)
        return torch.mm(left, right, out_dtype=self.dtype)


def _lengths(rows: Tensor, dtype: torch.dtype) -> Tensor:
    if rows.is_cpu and rows.stride(-1) != 1:  # as in class weights, where a CPU's norm is many times slower
        return rows.to(dtype).square().sum(-1, keepdim=True).sqrt_()
    return torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=dtype)


def _divided(cells: Tensor, row_divisors: Any, column_divisors: Any) -> Tensor:
    for divisors in (row_divisors, None if column_divisors is None else column_divisors.T):
        if divisors is not None:  # a CPU multiplies faster, but a GPU would launch one more kernel
            cells = (
                cells.mul_(divisors.reciprocal())
                if cells.is_cpu and cells.numel() > 2**15
                else cells.div_(divisors)
            )
    return cells


def folded(weights: Tensor) -> Tensor:
    """Those of a square tile plus its mirror image's, so that one product serves both sides."""
    if weights.is_cpu:  # which transposes faster in a copy of its own
        return weights.T.clone(memory_format=torch.contiguous_format).add_(weights)
    return weights + weights.T


def spans(length: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, length)) for first in range(0, length, step)]


def column(values: Tensor, span: slice) -> Tensor:
    return run_of(values, span).unsqueeze(1)
