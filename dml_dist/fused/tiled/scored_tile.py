"""One tile of the score matrix: its scores, and the masked views of them that reductions read."""

from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ..masks import MaskedScores, PairType
from ..reductions import TileResult
from ..score_matrix import Backend, ScoreFilter
from .accumulator import PairWeights
from .positives import PositiveIndex
from .products import Products, TileScores
from .tiles import Tile


class TileView(NamedTuple):
    """A tile with its rows as the anchors, or, if `mirrored`, with its columns as the anchors."""

    anchors: slice
    masked: MaskedScores
    mirrored: bool

    def oriented(self, block: Tensor) -> Tensor:
        """Converts a block from the tile's orientation to this view's, or back."""
        return block.T if self.mirrored else block


class ScoredTile:
    """Computes the scores on first use, so a tile whose weights were saved costs no matmul in backward."""

    def __init__(self, tile: Tile, products: Products, index: PositiveIndex | None) -> None:
        self.tile = tile
        self.products = products
        self.index = index
        self._miner_scores: dict[Backend, Tensor] = {}

    @cached_property
    def computed(self) -> TileScores:
        return self.products.scores(self.tile.rows, self.tile.columns)

    def views(self, pair_type: PairType, score_filter: ScoreFilter | None) -> list[TileView]:
        """One view for the rows, and one for the columns if they are anchors too. They share the scores."""
        masked = self._masked(pair_type)
        views = [TileView(self.tile.rows, masked, mirrored=False)]
        if self.tile.mirror is not None:
            views.append(TileView(self.tile.mirror, masked.transposed(), mirrored=True))
        if score_filter is None:
            return views
        return [self._filtered(view, pair_type, score_filter) for view in views]

    def weights(self, view: TileView, result: TileResult) -> PairWeights:
        """Converts the `grad_logits` of a view's result, in place."""
        assert result.grad_logits is not None
        weights = self.products.pair_weights(view.oriented(result.grad_logits), self.computed)
        return PairWeights(weights, result.running_max, view.anchors, view.mirrored)

    def _masked(self, pair_type: PairType) -> MaskedScores:
        scores = self.computed.scores
        if pair_type is PairType.NEGATIVES and self.index is not None and self.index.others_are_negatives:
            return MaskedScores(scores, excluded_indices=self.index.indices_in(self.tile))
        relation = self.products.matrix.relation
        return MaskedScores(scores, relation.excluded(pair_type, self.tile.rows, self.tile.columns, scores))

    def _filtered(self, view: TileView, pair_type: PairType, score_filter: ScoreFilter) -> TileView:
        miner = score_filter.scored_by
        if miner is not None and miner not in self._miner_scores:
            self._miner_scores[miner] = miner.scores(self.tile.rows, self.tile.columns)
        scores = self.computed.scores if miner is None else self._miner_scores[miner]
        masked = score_filter.apply(pair_type, view.masked, view.oriented(scores), view.anchors)
        return view._replace(masked=masked)
