"""Plain distances or similarities, for a loss that is given index tuples. They have second derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..base.autograd import without_autocast
from .grid import Grid, folded
from .score import DUPLICATE_ULPS, Places, Score

# In the time for one cell of the matrix: fetching a cell's two rows, and the matrix's further kernels.
CELLS_PER_LOOKUP, CELLS_TO_START = 160, 2**15


def matrix(score: Score, anchors: Tensor, refs: Tensor) -> Tensor:
    """All the cells. Rows that are compared with themselves take two matrix products instead of three."""
    return _Cells.apply(score, (), anchors, None if refs is anchors else refs)[0]


def cells_at(score: Score, anchors: Tensor, refs: Tensor, *lists: Places) -> Sequence[Tensor]:
    """A vector for each list. Memory follows their length, since the matrix is made only for long ones."""
    lengths, others = [rows.shape[0] for rows, _ in lists], None if refs is anchors else refs
    if sum(lengths) * CELLS_PER_LOOKUP >= anchors.shape[0] * refs.shape[0] + CELLS_TO_START:
        return _Cells.apply(score, [flat(cells, refs) for cells in lists], anchors, others)
    joined = tuple(map(torch.cat, zip(*lists, strict=True)))
    return _Lookups.apply(score, joined, anchors, others).split_with_sizes(lengths)


def flat(cells: Places, refs: Tensor) -> Tensor:
    return torch.add(cells[1], cells[0], alpha=refs.shape[0])


def _over(distances: Tensor, upstream: Tensor) -> Tensor:
    """The gradient is zero at distance 0, as in cdist, but an overflow upstream must still show."""
    return distances.reciprocal().nan_to_num_(0, 0, 0).mul_(upstream)


def _picked(cells: Tensor, places: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(cells.view(-1).index_select(0, each) for each in places) or (cells,)


class _Cells(torch.autograd.Function):
    """The matrix, or its cells at each of some flat `places`. Without `refs`, they are the anchors."""

    @staticmethod
    def forward(ctx: Any, score: Score, places: Any, anchors: Tensor, refs: Tensor | None) -> Any:
        own = 0 if refs is None and score.euclidean else None
        grid = Grid(anchors, anchors if refs is None else refs, score, anchors.dtype, anchors.dtype, own=own)
        cells, _ = grid.scores(slice(0, grid.shape[0]), slice(0, grid.shape[1]))
        found = _picked(cells if own is None else cells.fill_diagonal_(0), places)
        ctx.score, ctx.grid, ctx.lists = score, grid, len(places)
        ctx.save_for_backward(anchors, refs, *places, *(found if score.power == 1 else ()))
        return found

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        grid, (anchors, refs, *saved), wanted = ctx.grid, ctx.saved_tensors, ctx.needs_input_grad[2:]
        places, distances = saved[: ctx.lists], saved[ctx.lists :]
        with without_autocast(grid.device):
            if torch.is_grad_enabled():
                return None, None, *_with_graph(ctx, anchors, refs, places, upstreams)
            upstreams = tuple(map(_over, distances, upstreams)) if distances else upstreams
            weights = anchors.new_zeros(grid.shape) if places else upstreams[0]
            for each, upstream in zip(places, upstreams, strict=False):
                weights.view(-1).scatter_add_(0, each, upstream)
            if refs is None:
                weights = folded(weights)
            elif not saved:
                weights = weights.clone()  # it is still autograd's

            left, right = grid.left, grid.right(slice(0, grid.shape[1]))
            weights, _ = grid.weighed(weights, left.after, right.after)
            gradients = [
                grid.pull(weights, left, right) if wanted[0] else None,
                grid.pull(weights.T, right, left) if wanted[1] else None,
            ]
            for gradient, rows in zip(gradients, (left, right), strict=True):
                if gradient is not None:
                    grid.finish(gradient, rows, gradient)
        return None, None, *gradients


class _Lookups(torch.autograd.Function):
    """Some cells, each from its two rows."""

    @staticmethod
    def forward(ctx: Any, score: Score, cells: Places, anchors: Tensor, refs: Tensor | None) -> Tensor:
        given = [anchors] if refs is None else [anchors, refs]
        ctx.score, ctx.grid = (
            score,
            Grid(anchors, given[-1], Score(score.normalized), anchors.dtype, anchors.dtype),
        )
        ctx.sides = [ctx.grid.measured(rows, early=True) for rows in given]
        left, right = (
            ctx.sides[0].rows.index_select(0, cells[0]),
            ctx.sides[-1].rows.index_select(0, cells[1]),
        )
        if score.power is None:
            ctx.save_for_backward(anchors, refs, *cells, right, left)
            return torch.linalg.vecdot(left, right)
        distances = torch.linalg.vector_norm(left.sub_(right), dim=1)
        if score.normalized:  # as in the matrix, rows that differ only in length are at distance 0
            distances = distances.hardshrink(DUPLICATE_ULPS * torch.finfo(distances.dtype).eps)
        ctx.save_for_backward(anchors, refs, *cells, left, distances)
        return distances if score.power == 1 else distances.square()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        anchors, refs, rows, columns, *saved = ctx.saved_tensors
        with without_autocast(anchors.device):
            if torch.is_grad_enabled():
                places = [flat((rows, columns), anchors if refs is None else refs)]
                return None, None, *_with_graph(ctx, anchors, refs, places, [upstream])
            if ctx.score.power is None:
                to_rows, to_columns = (other * upstream[:, None] for other in saved)
            else:
                differences, distances = saved
                slopes = _over(distances, upstream) if ctx.score.power == 1 else 2 * upstream
                to_rows = to_columns = differences * slopes[:, None]
            gradients = [side.rows.new_zeros(side.rows.shape) for side in ctx.sides]
            gradients[0].index_add_(0, rows, to_rows)
            gradients[-1].index_add_(0, columns, to_columns, alpha=ctx.score.sign)
            for gradient, side in zip(gradients, ctx.sides, strict=True):
                ctx.grid.finish(gradient, side, gradient)
        return None, None, gradients[0], None if refs is None else gradients[1]


def _with_graph(ctx: Any, anchors: Tensor, refs: Any, places: Any, upstreams: Sequence[Tensor]) -> list[Any]:
    """For create_graph=True, autograd differentiates the same cells again."""
    score, wanted = ctx.score, ctx.needs_input_grad[2:]
    # Views, since one of the two may have been computed from the other.
    given: Any = [rows if rows is None else rows.view_as(rows) for rows in (anchors, refs)]
    sides = [normalize(rows) if score.normalized else rows for rows in given if rows is not None]
    left, right = sides[0], sides[-1]
    if score.power is None:
        cells = left @ right.T
    else:  # the mask stops the NaN that cdist's second derivative has at distance 0
        cells = torch.cdist(left, right)
        cells = cells.masked_fill(cells == 0, 0) ** score.power
    inputs = [rows for rows, needed in zip(given, wanted, strict=True) if needed]
    found = iter(torch.autograd.grad(_picked(cells, places), inputs, upstreams, create_graph=True))
    return [next(found) if needed else None for needed in wanted]
