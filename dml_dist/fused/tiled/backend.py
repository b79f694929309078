"""The walk: reductions over one tile of the score matrix at a time, and their gradients. No autograd here."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.autograd import needs_grad
from ...base.slices import part_of
from ..dense import hardest_of
from ..masked_scores import MASKED, Cells
from ..operations import folded
from ..reductions import TileResult
from ..relations import Side
from ..score_matrix import Band, Grid, Layout
from .accumulator import Kept, Sweep, Upstream
from .positives import PositiveIndex, index_positives
from .products import Products, TileScores
from .tiles import Tile, Tiling, limits_of

FETCHED_TILES = 8  # the positives' rows that a single pass copies may take the room of so many tiles


class Gradients(NamedTuple):
    anchors: Tensor | None  # where the references are the anchors, this holds both
    references: Tensor | None = None
    gain: Tensor | None = None  # the grid's


class TileView(NamedTuple):
    """A tile's cells with its rows as the anchors, or, if `mirrored`, with its columns."""

    anchors: slice
    cells: Cells
    mirrored: bool

    def oriented(self, block: Tensor) -> Tensor:
        """From the tile's orientation to this one, or back."""
        return block.T if self.mirrored else block


class Walk:
    """Where the references need no gradient, forward also finds the anchors' gradient, in a single pass.

    Backward then reads no reference, so a queue is free to change. Otherwise backward walks again. With
    `whole_rows`, the positives are indexed however many they are, and backward always walks again.
    """

    def __init__(self, grid: Grid, whole_rows: bool = False) -> None:
        self.grid = grid
        self.tiling = Tiling(grid)
        self.products = Products(grid)
        self.is_square = grid.references is grid.anchors
        self.wants_gain = needs_grad(grid.gain)
        self.wants_anchors = needs_grad(grid.anchors) or self.wants_gain  # the gain's follows from theirs
        self.wants_references = needs_grad(grid.references)
        walks_again = self.wants_references or self.is_square or whole_rows
        self.is_single_pass = grid.layout is Layout.ROWS and not walks_again
        self.index = self._index(whole_rows)
        self._positive_scores: Tensor | None = None
        self._positive_rows: Tensor | None = None

    def forward(self, sweeps: Sequence[Sweep]) -> None:
        """Feed every tile to the sweeps, which share their band."""
        rows, columns = self.grid.shape
        slopes = rows * columns * len(sweeps) * (2 if self.grid.layout is Layout.BOTH else 1)
        has_backward_walk = (self.wants_anchors or self.wants_references) and not self.is_single_pass
        keeps = has_backward_walk and slopes <= limits_of(self.grid).kept
        for tile in self._tiles_with_positives_read():
            self._feed_tile(sweeps, tile, keeps)
        for sweep in sweeps:
            sweep.finish()

    def backward(self, upstream: Upstream) -> Gradients:
        found = self._along_directions(upstream) if self.is_single_pass else self.pull_tiles(upstream)
        if found.anchors is None:
            return found
        moments = [
            self.products.to_given_rows(part_of(found.anchors, rows), self.products.anchors.part(rows))
            for rows in self.tiling.row_spans
        ]
        return found._replace(gain=self.gain_gradient(moments))

    def gain_gradient(self, moments: list[Tensor]) -> Tensor | None:
        """From what `to_given_rows` returned for the anchors, where each pair of equal rows counts twice."""
        if not self.wants_gain:
            return None
        total = torch.cat(moments).sum()
        return total / 2 if self.is_square else total

    def pull_tiles(self, upstream: Upstream) -> Gradients:
        """Walk again. `to_given_rows` has been applied to the references' gradient, but not the anchors'."""
        grid, products = self.grid, self.products
        of_anchors = torch.zeros_like(grid.anchors) if self.wants_anchors else None
        of_references = of_anchors if self.is_square else None
        if self.wants_references and not self.is_square:
            of_references = torch.zeros_like(grid.references[:], dtype=products.dtype)
        of_positives = self._positive_weights(upstream)

        for columns, tiles in groupby(self.tiling.tiles, lambda tile: tile.columns):
            references = products.references(columns)
            of_block = None if of_references is None else part_of(of_references, columns)
            for tile in tiles:
                anchors = products.anchors.part(tile.rows)
                weights = self._tile_weights(tile, upstream, of_positives)
                if self.is_square and tile.rows == columns:  # one product serves both sides
                    weights = folded(weights)
                elif of_block is not None:
                    products.pull(of_block, weights.T, references, anchors)
                if of_anchors is not None:
                    products.pull(part_of(of_anchors, tile.rows), weights, anchors, references)
            if of_block is not None and not self.is_square:
                products.to_given_rows(of_block, references)
        return Gradients(of_anchors, None if self.is_square else of_references)

    def members(self, sweep: Sweep) -> Tensor:
        """For each anchor, the number of cells that counted in a finished sweep."""
        rows, columns = self.grid.shape
        left_out = sweep.sums.dropped
        if left_out is None and self.index is not None:
            left_out = self.index.matches
        elif left_out is None:
            left_out = self.grid.anchors.new_zeros(self.grid.size, dtype=torch.int64)
        members = columns - left_out
        if self.grid.layout is Layout.BOTH and rows != columns:
            members[rows:] += rows - columns
        return members

    def positive_scores(self) -> Tensor:
        """The index's narrow matrix. It is read during the first walk, or else in one of its own."""
        if self._positive_scores is None:
            for _ in self._tiles_with_positives_read():
                pass
        assert self._positive_scores is not None
        return self._positive_scores

    def keep_positive_rows(self) -> None:
        """Copy what a single pass needs for the gradient of `positive_scores`."""
        if self.is_single_pass and self.index is not None:
            self._positive_rows = self.products.fetch(self.index.slots).compared().to(self.products.dtype)

    def hardest(self, side: Side) -> Tensor:
        """Each row's hardest reference on `side`, or -1."""
        if side is Side.POSITIVES and self.index is not None:
            hardness, places = hardest_of(side, Cells(self.positive_scores(), self.index.dropped))
            return self.index.slots.gather(1, places[:, None])[:, 0].masked_fill_(hardness < MASKED / 2, -1)
        best = self.grid.anchors.new_full((self.grid.size,), MASKED / 2)
        found = torch.full_like(best, -1, dtype=torch.int64)
        for tile in self._tiles_with_positives_read():
            for view in self._views(side, None, tile, self.products.scores(tile.rows, tile.columns)):
                hardness, places = hardest_of(side, view.cells)
                references = places + (tile.rows.start if view.mirrored else tile.columns.start)
                found[view.anchors] = references.where(hardness > best[view.anchors], found[view.anchors])
                best[view.anchors].clamp_(min=hardness)
        return found

    def _index(self, whole_rows: bool) -> PositiveIndex | None:
        most_cells = limits_of(self.grid).cells
        if self.is_single_pass:
            most_cells = min(most_cells, FETCHED_TILES * most_cells // self.grid.anchors.shape[1])
        return index_positives(self.grid, self.tiling, None if whole_rows else most_cells)

    def _tiles_with_positives_read(self) -> Iterator[Tile]:
        """The first walk over the tiles also reads the indexed positives."""
        if self.index is None or self._positive_scores is not None:
            yield from self.tiling.tiles
            return
        positives = self.index.zeros()
        for tile in self.tiling.tiles:
            self.index.read(tile, self.products.scores(tile.rows, tile.columns).scores, positives)
            yield tile
        self._positive_scores = positives

    def _feed_tile(self, sweeps: Sequence[Sweep], tile: Tile, keeps: bool) -> None:
        scores = self.products.scores(tile.rows, tile.columns)
        sides = {sweep.reduction.side for sweep in sweeps}
        views = {side: self._views(side, sweeps[0].band, tile, scores) for side in sides}
        readers = [(sweep, view) for sweep in sweeps for view in views[sweep.reduction.side]]
        for sweep, view in readers[:-1]:
            self._feed(sweep, tile, scores, view, keeps)

        # The last reader works in place, since a second tile would push the first out of a CPU's cache.
        sweep, view = readers[-1]
        needs_scores_afterwards = self.grid.score.power == 1 or sweep.wants_moment
        if not needs_scores_afterwards:
            view.cells.is_last_use = True
            self.products.forget_scores()
        self._feed(sweep, tile, scores, view, keeps)

    def _views(self, side: Side, band: Band | None, tile: Tile, tile_scores: TileScores) -> list[TileView]:
        scores = tile_scores.scores
        if side is Side.NEGATIVES and self.index is not None and self.index.others_are_negatives:
            cells = Cells(scores, dropped_places=self.index.places_in(tile))
        else:
            cells = Cells(scores, self.grid.relation.dropped(side, tile.rows, tile.columns, scores))
        views = [TileView(tile.rows, cells, mirrored=False)]
        if tile.mirror is not None:
            views.append(TileView(tile.mirror, cells.transposed(), mirrored=True))
        if band is None:
            return views
        judged = scores if band.judge is None else band.judge.scores(tile.rows, tile.columns)
        return [
            view._replace(cells=band.narrowed(side, view.cells, view.oriented(judged), view.anchors))
            for view in views
        ]

    def _feed(self, sweep: Sweep, tile: Tile, scores: TileScores, view: TileView, keeps: bool) -> None:
        result = sweep.reduction.for_anchors(view.anchors).of_tile(view.cells)
        factor = sweep.add(view.anchors, view.cells, result)
        if result.slopes is None:
            return
        if keeps:
            sweep.kept[tile.number, view.anchors.start] = self._weights_of(result, scores, view)
        elif self.is_single_pass and self.wants_anchors:
            anchors = self.products.anchors.part(tile.rows)
            weights = self._weights_of(result, scores, view).weights
            direction = torch.zeros_like(anchors.rows, dtype=self.products.dtype)
            self.products.pull(direction, weights, anchors, self.products.references(tile.columns))
            sweep.add_direction(tile.rows, direction, factor)

    def _weights_of(self, result: TileResult, scores: TileScores, view: TileView) -> Kept:
        assert result.slopes is not None
        return Kept(self.products.pair_weights(view.oriented(result.slopes), scores), result.peak)

    def _tile_weights(self, tile: Tile, upstream: Upstream, of_positives: Tensor | None) -> Tensor:
        """Each pair's weight in the gradient of the loss, over all the sweeps and the indexed positives."""
        total = None
        for sweep, factors in upstream.factors.items():
            for weights, column in self._weights_and_factors(tile, sweep, factors):
                total = weights.mul_(column) if total is None else total.addcmul_(weights, column)
        if total is None:
            total = self.grid.anchors.new_zeros(tile.shape)
        if self.index is not None and of_positives is not None:
            total = total.contiguous()
            self.index.add(tile, total, of_positives)
        return total

    def _weights_and_factors(
        self, tile: Tile, sweep: Sweep, factors: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each view of the tile. Kept weights are used up, and any others are computed again."""
        if (tile.number, tile.rows.start) not in sweep.kept:
            scores = self.products.scores(tile.rows, tile.columns)
            for view in self._views(sweep.reduction.side, sweep.band, tile, scores):
                result = sweep.reduction.for_anchors(view.anchors).of_tile(view.cells)
                sweep.kept[tile.number, view.anchors.start] = self._weights_of(result, scores, view)
        for anchors in (tile.rows,) if tile.mirror is None else (tile.rows, tile.mirror):
            weights, peak = sweep.kept.pop((tile.number, anchors.start))
            own = part_of(factors, anchors)
            if peak is not None and sweep.sums.peak is not None and peak is not sweep.sums.peak:
                own = (peak - part_of(sweep.sums.peak, anchors)).exp2_().mul_(own)
            yield weights, own.unsqueeze(1) if anchors is tile.rows else own

    def _positive_weights(self, upstream: Upstream) -> Tensor | None:
        slopes = upstream.of_positives
        if slopes is None:
            return None
        if self.grid.score.power != 1:
            return slopes.contiguous()
        scores = self.positive_scores()
        return (slopes / scores).masked_fill_(scores == 0, 0).contiguous()  # as in Products.pair_weights

    def _along_directions(self, upstream: Upstream) -> Gradients:
        gradient = torch.zeros_like(self.grid.anchors)
        for sweep, factors in upstream.factors.items():
            if sweep.sums.direction is not None:
                gradient.addcmul_(sweep.sums.direction, factors.unsqueeze(1))
        weights = self._positive_weights(upstream)
        if weights is not None and self._positive_rows is not None:
            self.products.pull_each(gradient, weights, self._positive_rows)
        return Gradients(gradient)
