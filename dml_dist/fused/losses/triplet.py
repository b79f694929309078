"""All triplets without listing them.

A triplet is violated when its negative is closer than its positive less the margin. With an anchor's
positives sorted, one binary search tells how many of them a negative violates, and a histogram of the
answers tells how many negatives violate each positive. The loss is linear in closeness, with those counts
as weights.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...eager import needs_grad, with_gradients
from ..grid import NOTHING, Grid
from ..pairs import Number, Outcome, Pairs, Terms


def triplet_margin(pairs: Pairs, margin: Number) -> Outcome:
    grid = pairs.grid
    gradients = [torch.zeros_like(rows) if needs_grad(rows) else None for rows in (grid.anchors, grid.refs)]
    total = grid.anchors.new_zeros((), dtype=torch.float64)  # the two sides' sums nearly cancel
    counts = torch.zeros(2, dtype=torch.int64, device=total.device)
    with torch.no_grad():
        for rows, first, end in _anchor_blocks(grid):
            _add_block(grid, rows, first, end, margin, total, counts, gradients)
    triplets, violated = counts
    linear = with_gradients(total.to(grid.anchors.dtype), [grid.anchors, grid.refs], gradients)
    return Outcome({"loss": Terms(linear + margin * violated.to(linear.dtype), triplets, violated)})


def _anchor_blocks(grid: Grid) -> Iterator[tuple[slice, int, int]]:
    """As many anchors at a time as leave room for all their positives at once."""
    assert grid.classes is not None
    first, end = torch.stack([grid.classes.first, grid.classes.end]).tolist()
    start, room = 0, 2 * grid.blocks.rows * grid.blocks.columns
    while start < len(first):
        size = min(grid.blocks.rows, len(first) - start)
        while size > 1 and size * (end[start + size - 1] - first[start]) > room:
            size //= 2
        if end[start + size - 1] > first[start]:
            yield slice(start, start + size), first[start], end[start + size - 1]
        start += size


def _add_block(
    grid: Grid,
    rows: slice,
    first: int,
    end: int,
    margin: Number,
    total: Tensor,
    counts: Tensor,
    gradients: list[Tensor | None],
) -> None:
    closeness = grid.anchors.new_empty(rows.stop - rows.start, end - first)
    for tile, part in zip(
        grid.positive_tiles(rows, first, end), closeness.split(grid.blocks.columns, dim=1), strict=True
    ):
        torch.neg(tile.masked(tile.closeness.neg_()), out=part)  # dropped cells sort last
    positives = (closeness < -NOTHING).sum(1)
    farthest_first, places = closeness.topk(int(positives.max()), dim=1, largest=False)
    limits = farthest_first - margin

    histogram = positives.new_zeros(len(limits), limits.shape[1] + 1)
    for tile in grid.negative_tiles([rows]):
        violated = torch.searchsorted(limits, tile.masked(tile.closeness.clone()))
        histogram.scatter_add_(1, violated, violated.new_ones(()).expand_as(violated))
        counts[0] += (positives * tile.members()).sum()
        weights = violated.to(closeness.dtype)
        total += torch.linalg.vecdot(weights, tile.closeness).sum(dtype=total.dtype)
        grid.push(tile, weights, *gradients)

    violators = histogram.sum(1, keepdim=True) - histogram.cumsum(1)[:, :-1]
    counts[1] += violators.sum()
    total -= (violators * farthest_first.to(total.dtype)).sum()
    if any(gradient is not None for gradient in gradients):
        weights = torch.zeros_like(closeness).scatter_(1, places, -violators.to(closeness.dtype))
        for tile, part in zip(
            grid.positive_tiles(rows, first, end), weights.split(grid.blocks.columns, dim=1), strict=True
        ):
            grid.push(tile, part, *gradients)
