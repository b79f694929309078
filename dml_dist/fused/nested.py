"""One walk for several leading widths of the same rows, which share their partial products."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .grid import Grid
from .reductions import Partial
from .relations import Relation, Split
from .score import Score
from .walk import Sweep, Walk


class NestedWalk(Walk):
    """For reductions over negatives. Each anchor of the plain `grid` becomes one for each of the `widths`,
    which ascend, under `score`. Tiles are not kept: a width's projection needs its scores again.
    """

    has_directions = False

    def __init__(self, widths: Sequence[int], score: Score, grid: Grid, relation: Relation, _: bool) -> None:
        super().__init__(grid, relation)
        self.segments = [slice(start, stop) for start, stop in zip([0, *widths], widths, strict=False)]
        grids = [
            replace(grid, anchors=grid.anchors[:, :n], refs=grid.refs[:, :n], score=score, divides_rows=False)
            for n in widths
        ]
        self.layers = [Walk(each, self.relation) for each in grids]

    def members(self, side: Any) -> int:
        return 0

    def forward(self, sweeps: Sequence[Sweep]) -> list[Partial]:
        (sweep,), found = sweeps, [dict[int, Partial]() for _ in self.layers]
        for place in self.grid.tiles:
            for number, split in enumerate(self._splits(*place)):
                for partial, slopes in self.layers[number].reduced(
                    self._of_layer(sweep, number), place, split
                ):
                    self.add(sweep, found[number], slopes.anchors, partial)
        parts: Any = [layer.joined(sweep, each) for layer, each in zip(self.layers, found, strict=True)]
        sums = {name: torch.stack([part.sums[name] for part in parts], 1).flatten() for name in parts[0].sums}
        sweep.peak = torch.stack([part.peak for part in parts], 1).flatten()
        return [Partial(sums, sweep.peak)]

    def backward(self, sweeps: Sequence[tuple[Sweep, Tensor]], wanted: Sequence[bool]) -> list[Any]:
        """These are finished already, since each width has its own norm."""
        ((sweep, factors),), grid, count = sweeps, self.grid, len(self.layers)
        sides = grid.anchors.to(grid.dtype), grid.refs.to(grid.dtype)
        gradients = [torch.zeros_like(rows) for rows in sides]
        inward = [rows.new_zeros(count, len(rows), 1) for rows in sides]
        for rows, columns in grid.tiles:
            weights = []
            for number, split in enumerate(self._splits(rows, columns)):
                layer = self.layers[number]
                each: Any = layer.weights(
                    [(self._of_layer(sweep, number), factors[number::count])], (rows, columns), split
                )
                anchors, refs = layer.grid.left.part(rows), layer.grid.right(columns)
                if layer.grid.score.normalized:
                    moments = split.scores.mul_(each)
                    inward[0][number, rows] += moments.sum(1, keepdim=True) / anchors.norms.square()
                    inward[1][number, columns] += moments.sum(0)[:, None] / refs.norms.square()
                weights.append(layer.grid.weighed(each, anchors.after, refs.after)[0])
            total = None
            for segment, each in zip(reversed(self.segments), reversed(weights), strict=True):
                total = each if total is None else total.add_(each)
                gradients[0][rows, segment].addmm_(total, sides[1][columns, segment])
                if wanted[1]:
                    gradients[1][columns, segment].addmm_(total.T, sides[0][rows, segment])
        for gradient, given, along in zip(gradients, sides, inward, strict=True):
            for segment, each in zip(self.segments, along.flip(0).cumsum(0).flip(0), strict=True):
                gradient[:, segment].addcmul_(given[:, segment], each, value=-1)
        if grid.refs is grid.anchors:
            return [gradients[0].add_(gradients[1]), None]
        return [gradients[0], gradients[1] if wanted[1] else None]

    def _splits(self, rows: slice, columns: slice) -> Iterator[Split]:
        anchors, refs, products = self.grid.left.part(rows).rows, self.grid.right(columns).rows, None
        for layer, segment in zip(self.layers, self.segments, strict=True):
            left, right = anchors[:, segment], refs[:, segment].T
            products = left @ right if products is None else products.addmm_(left, right)
            own, others = layer.grid.left.part(rows).after, layer.grid.right(columns).after
            scores = (
                products.clone() if own is None else (products * own.reciprocal()).mul_(others.T.reciprocal())
            )
            yield self.relation.split(layer.grid, rows, columns, scores)

    def _of_layer(self, sweep: Sweep, number: int) -> Sweep:
        own, band = slice(number, None, len(self.layers)), sweep.band
        if band is not None and band.negatives_up_to is not None:
            band = replace(band, judge=self.layers[number], negatives_up_to=band.negatives_up_to[own])
        return replace(sweep, band=band, peak=None if sweep.peak is None else sweep.peak[own])
