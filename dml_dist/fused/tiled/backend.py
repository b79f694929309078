"""The walk: reductions over one tile of the score matrix at a time, and their gradients. No autograd here."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.autograd import needs_grad
from ...base.slices import narrow_rows
from ..dense import hardest_of
from ..masked_scores import MASKED, MaskedScores
from ..operations import add_transpose
from ..reductions import TileResult
from ..relations import PairType
from ..score_matrix import Layout, ScoreFilter, ScoreMatrix
from .accumulator import Accumulator, SavedWeights, Upstream
from .positives import PositiveIndex, index_positives
from .products import Products, TileScores
from .tiles import Tile, Tiling, limits_of

FETCHED_TILES = 8  # the positives' rows that a single pass copies may take the room of so many tiles


class Gradients(NamedTuple):
    anchors: Tensor | None  # where the references are the anchors, this holds both
    references: Tensor | None = None
    scale: Tensor | None = None  # the grid's


class TileView(NamedTuple):
    """A tile's cells with its rows as the anchors, or, if `mirrored`, with its columns."""

    anchors: slice
    cells: MaskedScores
    mirrored: bool

    def oriented(self, block: Tensor) -> Tensor:
        """From the tile's orientation to this one, or back."""
        return block.T if self.mirrored else block


class TiledBackend:
    """Where the references need no gradient, forward also finds the anchors' gradient, in a single pass.

    Backward then reads no reference, so a queue is free to change. Otherwise backward walks again. With
    `whole_rows`, the positives are indexed however many they are, and backward always walks again.
    """

    def __init__(self, matrix: ScoreMatrix, whole_rows: bool = False) -> None:
        self.matrix = matrix
        self.tiling = Tiling(matrix)
        self.products = Products(matrix)
        self.is_square = matrix.references is matrix.anchors
        self.wants_gain = needs_grad(matrix.scale)
        self.wants_anchors = needs_grad(matrix.anchors) or self.wants_gain  # the gain's follows from theirs
        self.wants_references = needs_grad(matrix.references)
        walks_again = self.wants_references or self.is_square or whole_rows
        self.is_single_pass = matrix.layout is Layout.ROWS and not walks_again
        self.index = self._index(whole_rows)
        self._positive_scores: Tensor | None = None
        self._positive_rows: Tensor | None = None

    def forward(self, accumulators: Sequence[Accumulator]) -> None:
        """Feed every tile to the sweeps, which share their band."""
        rows, columns = self.matrix.shape
        grad_logits = rows * columns * len(accumulators) * (2 if self.matrix.layout is Layout.BOTH else 1)
        has_backward_walk = (self.wants_anchors or self.wants_references) and not self.is_single_pass
        keeps = has_backward_walk and grad_logits <= limits_of(self.matrix).kept
        for tile in self._tiles_with_positives_read():
            self._feed_tile(accumulators, tile, keeps)
        for accumulator in accumulators:
            accumulator.finalize()

    def backward(self, upstream: Upstream) -> Gradients:
        result = (
            self._along_directions(upstream) if self.is_single_pass else self._backward_over_tiles(upstream)
        )
        if result.anchors is None:
            return result
        scale_gradients = [
            self.products.backward_through_normalization(
                narrow_rows(result.anchors, rows), self.products.anchors.part(rows)
            )
            for rows in self.tiling.row_spans
        ]
        return result._replace(scale=self.gain_gradient(scale_gradients))

    def gain_gradient(self, scale_gradients: list[Tensor]) -> Tensor | None:
        """A matrix of rows with themselves has each pair twice."""
        if not self.wants_gain:
            return None
        total = torch.cat(scale_gradients).sum()
        return total / 2 if self.is_square else total

    def _backward_over_tiles(self, upstream: Upstream) -> Gradients:
        """Walk again.

        `backward_through_normalization` has been applied to the references' gradient, but not the anchors'.
        """
        matrix, products = self.matrix, self.products
        of_anchors = torch.zeros_like(matrix.anchors) if self.wants_anchors else None
        of_references = of_anchors if self.is_square else None
        if self.wants_references and not self.is_square:
            of_references = torch.zeros_like(matrix.references[:], dtype=products.dtype)
        of_positives = self._positive_weights(upstream)

        for columns, tiles in groupby(self.tiling.tiles, lambda tile: tile.columns):
            references = products.references(columns)
            of_block = None if of_references is None else narrow_rows(of_references, columns)
            for tile in tiles:
                anchors = products.anchors.part(tile.rows)
                weights = self._tile_weights(tile, upstream, of_positives)
                if self.is_square and tile.rows == columns:  # one product serves both sides
                    weights = add_transpose(weights)
                elif of_block is not None:
                    products.add_gradient(of_block, weights.T, references, anchors)
                if of_anchors is not None:
                    products.add_gradient(narrow_rows(of_anchors, tile.rows), weights, anchors, references)
            if of_block is not None and not self.is_square:
                products.backward_through_normalization(of_block, references)
        return Gradients(of_anchors, None if self.is_square else of_references)

    def num_pairs(self, accumulator: Accumulator) -> Tensor:
        """For each anchor, the number of cells that counted in a finished sweep."""
        rows, columns = self.matrix.shape
        left_out = accumulator.sums.excluded
        if left_out is None and self.index is not None:
            left_out = self.index.matches
        elif left_out is None:
            left_out = self.matrix.anchors.new_zeros(self.matrix.size, dtype=torch.int64)
        num_pairs = columns - left_out
        if self.matrix.layout is Layout.BOTH and rows != columns:
            num_pairs[rows:] += rows - columns
        return num_pairs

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

    def hardest(self, pair_type: PairType) -> Tensor:
        """Each row's hardest reference on `pair_type`, or -1."""
        if pair_type is PairType.POSITIVES and self.index is not None:
            hardness, indices = hardest_of(
                pair_type, MaskedScores(self.positive_scores(), self.index.excluded)
            )
            return self.index.slots.gather(1, indices[:, None])[:, 0].masked_fill_(hardness < MASKED / 2, -1)
        best = self.matrix.anchors.new_full((self.matrix.size,), MASKED / 2)
        result = torch.full_like(best, -1, dtype=torch.int64)
        for tile in self._tiles_with_positives_read():
            for view in self._views(pair_type, None, tile, self.products.scores(tile.rows, tile.columns)):
                hardness, indices = hardest_of(pair_type, view.cells)
                references = indices + (tile.rows.start if view.mirrored else tile.columns.start)
                result[view.anchors] = references.where(hardness > best[view.anchors], result[view.anchors])
                best[view.anchors].clamp_(min=hardness)
        return result

    def _index(self, whole_rows: bool) -> PositiveIndex | None:
        max_cells = limits_of(self.matrix).cells
        if self.is_single_pass:
            max_cells = min(max_cells, FETCHED_TILES * max_cells // self.matrix.anchors.shape[1])
        return index_positives(self.matrix, self.tiling, None if whole_rows else max_cells)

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

    def _feed_tile(self, accumulators: Sequence[Accumulator], tile: Tile, keeps: bool) -> None:
        scores = self.products.scores(tile.rows, tile.columns)
        sides = {accumulator.reduction.pair_type for accumulator in accumulators}
        views = {
            pair_type: self._views(pair_type, accumulators[0].score_filter, tile, scores)
            for pair_type in sides
        }
        readers = [
            (accumulator, view)
            for accumulator in accumulators
            for view in views[accumulator.reduction.pair_type]
        ]
        for accumulator, view in readers[:-1]:
            self._feed(accumulator, tile, scores, view, keeps)

        # The last reader works in place, since a second tile would push the first out of a CPU's cache.
        accumulator, view = readers[-1]
        needs_scores_afterwards = self.matrix.score.power == 1 or accumulator.needs_grad_scale
        if not needs_scores_afterwards:
            view.cells.is_last_use = True
            self.products.forget_scores()
        self._feed(accumulator, tile, scores, view, keeps)

    def _views(
        self, pair_type: PairType, score_filter: ScoreFilter | None, tile: Tile, tile_scores: TileScores
    ) -> list[TileView]:
        scores = tile_scores.scores
        if pair_type is PairType.NEGATIVES and self.index is not None and self.index.others_are_negatives:
            cells = MaskedScores(scores, excluded_indices=self.index.indices_in(tile))
        else:
            cells = MaskedScores(
                scores, self.matrix.relation.excluded(pair_type, tile.rows, tile.columns, scores)
            )
        views = [TileView(tile.rows, cells, mirrored=False)]
        if tile.mirror is not None:
            views.append(TileView(tile.mirror, cells.transposed(), mirrored=True))
        if score_filter is None:
            return views
        judged = (
            scores
            if score_filter.scored_by is None
            else score_filter.scored_by.scores(tile.rows, tile.columns)
        )
        return [
            view._replace(
                cells=score_filter.apply(pair_type, view.cells, view.oriented(judged), view.anchors)
            )
            for view in views
        ]

    def _feed(
        self, accumulator: Accumulator, tile: Tile, scores: TileScores, view: TileView, keeps: bool
    ) -> None:
        result = accumulator.reduction.for_anchors(view.anchors).reduce_tile(view.cells)
        factor = accumulator.add(view.anchors, view.cells, result)
        if result.grad_logits is None:
            return
        if keeps:
            accumulator.kept[tile.number, view.anchors.start] = self._weights_of(result, scores, view)
        elif self.is_single_pass and self.wants_anchors:
            anchors = self.products.anchors.part(tile.rows)
            weights = self._weights_of(result, scores, view).weights
            direction = torch.zeros_like(anchors.rows, dtype=self.products.dtype)
            self.products.add_gradient(direction, weights, anchors, self.products.references(tile.columns))
            accumulator.add_grad_anchor(tile.rows, direction, factor)

    def _weights_of(self, result: TileResult, scores: TileScores, view: TileView) -> SavedWeights:
        assert result.grad_logits is not None
        return SavedWeights(
            self.products.pair_weights(view.oriented(result.grad_logits), scores), result.running_max
        )

    def _tile_weights(self, tile: Tile, upstream: Upstream, of_positives: Tensor | None) -> Tensor:
        """Each pair's weight in the gradient of the loss, over all the sweeps and the indexed positives."""
        total = None
        for accumulator, factors in upstream.factors.items():
            for weights, column in self._weights_and_factors(tile, accumulator, factors):
                total = weights.mul_(column) if total is None else total.addcmul_(weights, column)
        if total is None:
            total = self.matrix.anchors.new_zeros(tile.shape)
        if self.index is not None and of_positives is not None:
            total = total.contiguous()
            self.index.add(tile, total, of_positives)
        return total

    def _weights_and_factors(
        self, tile: Tile, accumulator: Accumulator, factors: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each view of the tile. Kept weights are used up, and any others are computed again."""
        if (tile.number, tile.rows.start) not in accumulator.kept:
            scores = self.products.scores(tile.rows, tile.columns)
            for view in self._views(accumulator.reduction.pair_type, accumulator.score_filter, tile, scores):
                result = accumulator.reduction.for_anchors(view.anchors).reduce_tile(view.cells)
                accumulator.kept[tile.number, view.anchors.start] = self._weights_of(result, scores, view)
        for anchors in (tile.rows,) if tile.mirror is None else (tile.rows, tile.mirror):
            weights, running_max = accumulator.kept.pop((tile.number, anchors.start))
            own = narrow_rows(factors, anchors)
            if (
                running_max is not None
                and accumulator.sums.running_max is not None
                and running_max is not accumulator.sums.running_max
            ):
                own = (running_max - narrow_rows(accumulator.sums.running_max, anchors)).exp2_().mul_(own)
            yield weights, own.unsqueeze(1) if anchors is tile.rows else own

    def _positive_weights(self, upstream: Upstream) -> Tensor | None:
        grad_logits = upstream.of_positives
        if grad_logits is None:
            return None
        if self.matrix.score.power != 1:
            return grad_logits.contiguous()
        scores = self.positive_scores()
        return (grad_logits / scores).masked_fill_(scores == 0, 0).contiguous()  # as in Products.pair_weights

    def _along_directions(self, upstream: Upstream) -> Gradients:
        gradient = torch.zeros_like(self.matrix.anchors)
        for accumulator, factors in upstream.factors.items():
            if accumulator.sums.grad_anchor is not None:
                gradient.addcmul_(accumulator.sums.grad_anchor, factors.unsqueeze(1))
        weights = self._positive_weights(upstream)
        if weights is not None and self._positive_rows is not None:
            self.products.add_gradient_per_anchor(gradient, weights, self._positive_rows)
        return Gradients(gradient)
