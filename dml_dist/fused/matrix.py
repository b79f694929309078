"""Plain distances or similarities, for a loss that is given index tuples. They have second derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..base.autograd import without_autocast
from .grid import Grid, folded
from .score import DUPLICATE_ULPS, Places, Score

CELLS_PER_LOOKUP = 128  # a matrix product gives about so many cells in the time that two rows are fetched


def matrix(score: Score, anchors: Tensor, refs: Tensor) -> Tensor:
    """All the cells. Rows that are compared with themselves take two matrix products instead of three."""
    return _Cells.apply(score, (), anchors, None if refs is anchors else refs)[0]


def cells_at(score: Score, anchors: Tensor, refs: Tensor, *lists: Places) -> Sequence[Tensor]:
    """A vector for each list. Memory follows their length, since the matrix is made only for long ones."""
    if sum(rows.shape[0] for rows, _ in lists) * CELLS_PER_LOOKUP >= anchors.shape[0] * refs.shape[0]:
        places = [torch.add(columns, rows, alpha=refs.shape[0]) for rows, columns in lists]
        return _Cells.apply(score, places, anchors, None if refs is anchors else refs)
    sides, indices = _compared(score, anchors, refs), map(torch.cat, zip(*lists, strict=True))
    left, right = (side.index_select(0, index) for side, index in zip(sides, indices, strict=True))
    if score.power is None:
        cells = torch.linalg.vecdot(left, right)
    else:
        cells = torch.linalg.vector_norm(left - right, dim=1)
        if score.normalized:  # as in the matrix, rows that differ only in length are at distance 0
            cells = cells.hardshrink(DUPLICATE_ULPS * torch.finfo(cells.dtype).eps)
        cells = cells if score.power == 1 else cells.square()
    return cells.split([rows.shape[0] for rows, _ in lists])


def _compared(score: Score, anchors: Tensor, refs: Tensor) -> tuple[Tensor, Tensor]:
    if not score.normalized:
        return anchors, refs
    unit = normalize(anchors)
    return unit, unit if refs is anchors else normalize(refs)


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
        ctx.grid, ctx.lists = grid, len(places)
        ctx.save_for_backward(anchors, refs, *places, *(found if score.power == 1 else ()))
        return found

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        grid, (anchors, refs, *saved), wanted = ctx.grid, ctx.saved_tensors, ctx.needs_input_grad[2:]
        places, distances = saved[: ctx.lists], saved[ctx.lists :]
        with without_autocast(grid.device):
            if torch.is_grad_enabled():
                return None, None, *_with_graph(ctx, anchors, refs, places, upstreams)
            if distances:  # the gradient is zero at distance 0, as in cdist, and an overflow must still show
                inverses = (each.reciprocal().nan_to_num_(0, 0, 0) for each in distances)
                upstreams = tuple(map(Tensor.mul_, inverses, upstreams))
            weights = anchors.new_zeros(grid.shape) if places else upstreams[0]
            for flat, upstream in zip(places, upstreams, strict=False):
                weights.view(-1).scatter_add_(0, flat, upstream)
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


def _with_graph(ctx: Any, anchors: Tensor, refs: Any, places: Any, upstreams: Sequence[Tensor]) -> list[Any]:
    """For create_graph=True, autograd differentiates the same cells again."""
    score, wanted = ctx.grid.score, ctx.needs_input_grad[2:]
    # Views, since one of the two may have been computed from the other.
    given: Any = [rows if rows is None else rows.view_as(rows) for rows in (anchors, refs)]
    left, right = _compared(score, given[0], given[0] if refs is None else given[1])
    if score.power is None:
        cells = left @ right.T
    else:  # the mask stops the NaN that cdist's second derivative has at distance 0
        cells = torch.cdist(left, right)
        cells = cells.masked_fill(cells == 0, 0) ** score.power
    inputs = [rows for rows, needed in zip(given, wanted, strict=True) if needed]
    found = iter(torch.autograd.grad(_picked(cells, places), inputs, upstreams, create_graph=True))
    return [next(found) if needed else None for needed in wanted]
