"""Computes reductions and their gradients one tile of the score matrix at a time, outside autograd.

Take the log-sum-exp of anchor i's logits x_ij = scale * score(a_i, r_j) + bias. As in FlashAttention, it
needs only a running maximum m_i and a running sum t_i. Each tile updates them:

    m' = max(m_i, max_j x_ij)
    t_i = t_i * exp(m_i - m') + sum_j exp(x_ij - m')
    m_i = m'

After the last tile, the value is m_i + log t_i. With its upstream gradient g_i, each pair has the weight

    w_ij = g_i * scale * exp(x_ij - m_i) / t_i

and for dot products the gradients are two more matmuls per tile: grad_a = w @ r and grad_r = w.T @ a.

A plain sum of terms f(x_ij) works alike, without m_i and with w_ij = g_i * scale * f'(x_ij).
"""

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.autograd import needs_grad
from ...base.tensors import narrow_rows
from ..dense import hardest_of
from ..masks import MASKED, MaskedScores, PairType
from ..operations import add_transpose
from ..reductions import Reduction, TileResult
from ..score_matrix import Layout, ScoreMatrix
from .accumulator import Accumulator, PairWeights, RunningSums, Upstream
from .positives import PositiveIndex, index_positives
from .products import Products
from .scored_tile import ScoredTile, TileView
from .tiles import Tile, Tiling, limits_of

FETCHED_TILES = 8  # GradientMode.IN_FORWARD copies the positives' rows, up to the memory of this many tiles


class GradientMode(Enum):
    """When the gradient's matmuls run."""

    NONE = auto()
    # Only the anchors need a gradient. Forward accumulates w @ r without the factor g_i / t_i, and backward
    # only multiplies by that. It reads no reference, so a queue may be written in between.
    IN_FORWARD = auto()
    # Backward visits the tiles again. It uses the weights that forward saved, or recomputes them.
    IN_BACKWARD = auto()


class NeedsGrad(NamedTuple):
    anchors: bool
    references: bool
    scale: bool


class Gradients(NamedTuple):
    anchors: Tensor | None  # if the references are the anchors, this is the gradient of both
    references: Tensor | None = None
    scale: Tensor | None = None  # of ScoreMatrix.scale


class TiledBackend:
    """With `whole_rows`, the positives are indexed however many they are, and gradients run in backward."""

    def __init__(self, matrix: ScoreMatrix, whole_rows: bool = False) -> None:
        self.matrix = matrix
        self.tiling = Tiling(matrix)
        self.products = Products(matrix)
        self.needs_grad = NeedsGrad(*map(needs_grad, (matrix.anchors, matrix.references, matrix.scale)))
        self.mode = self._gradient_mode(whole_rows)
        self.index = self._build_index(whole_rows)
        self._positive_scores: Tensor | None = None
        self._positive_rows: Tensor | None = None

    def forward(self, accumulators: Sequence[Accumulator]) -> None:
        """Runs all `accumulators` in one pass over the tiles. They must have the same score filter."""
        directions = 2 if self.matrix.layout is Layout.BOTH else 1
        num_weights = math.prod(self.matrix.shape) * directions * len(accumulators)
        can_save = num_weights <= limits_of(self.matrix).saved_weights
        for scored in self._scored_tiles():
            self._accumulate_tile(accumulators, scored, can_save)
        for accumulator in accumulators:
            accumulator.finalize()

    def backward(self, upstream: Upstream) -> Gradients:
        if self.mode is GradientMode.IN_FORWARD:
            gradients = self._scale_accumulated_gradient(upstream)
        else:
            gradients = self._backward_over_tiles(upstream)
        if gradients.anchors is None:
            return gradients
        grad_scale_by_row = [
            self.products.backward_through_normalization(
                narrow_rows(gradients.anchors, rows), self.products.anchors.part(rows)
            )
            for rows in self.tiling.row_spans
        ]
        return gradients._replace(scale=self._grad_scale(grad_scale_by_row))

    def num_pairs(self, accumulator: Accumulator) -> Tensor:
        """For each anchor, the number of pairs in a finalized accumulator."""
        rows, columns = self.matrix.shape
        excluded = accumulator.sums.excluded
        if excluded is None and self.index is not None:
            excluded = self.index.matches
        elif excluded is None:
            excluded = self.matrix.anchors.new_zeros(self.matrix.size, dtype=torch.int64)
        num_pairs = columns - excluded
        if self.matrix.layout is Layout.BOTH and rows != columns:
            num_pairs[rows:] += rows - columns
        return num_pairs

    def positive_scores(self) -> Tensor:
        """The index's narrow matrix. The first pass over the tiles fills it; without one, this runs one."""
        if self._positive_scores is None:
            for _ in self._scored_tiles():
                pass
        assert self._positive_scores is not None
        return self._positive_scores

    def save_positive_rows(self) -> None:
        """Copies the references for the gradient of `positive_scores`, if backward cannot read them."""
        if self.mode is GradientMode.IN_FORWARD and self.index is not None:
            self._positive_rows = self.products.fetch(self.index.slots).compared().to(self.products.dtype)

    def hardest(self, pair_type: PairType) -> Tensor:
        """The index of each anchor's hardest reference of `pair_type`, or -1 if it has none."""
        if pair_type is PairType.POSITIVES and self.index is not None:
            positives = MaskedScores(self.positive_scores(), self.index.excluded)
            hardness, slots = hardest_of(pair_type, positives)
            references = self.index.slots.gather(1, slots[:, None])[:, 0]
            return references.masked_fill_(hardness < MASKED / 2, -1)
        best = self.matrix.anchors.new_full((self.matrix.size,), MASKED / 2)
        result = torch.full_like(best, -1, dtype=torch.int64)
        for scored in self._scored_tiles():
            for view in scored.views(pair_type, None):
                hardness, indices = hardest_of(pair_type, view.masked)
                references = indices + (scored.tile.rows if view.mirrored else scored.tile.columns).start
                result[view.anchors] = references.where(hardness > best[view.anchors], result[view.anchors])
                best[view.anchors].clamp_(min=hardness)
        return result

    def _gradient_mode(self, whole_rows: bool) -> GradientMode:
        if not any(self.needs_grad):
            return GradientMode.NONE
        if self.needs_grad.references or self.matrix.references_are_anchors:
            return GradientMode.IN_BACKWARD
        if whole_rows or self.matrix.layout is not Layout.ROWS:
            return GradientMode.IN_BACKWARD
        return GradientMode.IN_FORWARD

    def _build_index(self, whole_rows: bool) -> PositiveIndex | None:
        max_numel = limits_of(self.matrix).numel
        if self.mode is GradientMode.IN_FORWARD:
            max_numel = min(max_numel, FETCHED_TILES * max_numel // self.matrix.anchors.shape[1])
        return index_positives(self.matrix, self.tiling, None if whole_rows else max_numel)

    def _scored_tiles(self) -> Iterator[ScoredTile]:
        """Yields every tile. The first pass also gathers the scores of the indexed positives."""
        tiles = (ScoredTile(tile, self.products, self.index) for tile in self.tiling.tiles)
        if self.index is None or self._positive_scores is not None:
            yield from tiles
            return
        positives = self.index.zeros()
        for scored in tiles:
            self.index.read(scored.tile, scored.computed.scores, positives)
            yield scored
            del scored.computed  # or the caller would still hold this tile while the next is computed
        self._positive_scores = positives

    def _accumulate_tile(
        self, accumulators: Sequence[Accumulator], scored: ScoredTile, can_save: bool
    ) -> None:
        pair_types = {accumulator.reduction.pair_type for accumulator in accumulators}
        views = {pair_type: scored.views(pair_type, accumulators[0].score_filter) for pair_type in pair_types}
        steps = [(each, view) for each in accumulators for view in views[each.reduction.pair_type]]
        for step, (accumulator, view) in enumerate(steps, 1):
            # The last reader of the scores overwrites them: a copy would push them out of a CPU's cache.
            gradient_reads_scores = self.matrix.score.power == 1 or accumulator.needs_grad_scale
            in_place = step == len(steps) and not gradient_reads_scores
            sums = self._reduce_and_save(accumulator, scored, view, in_place, can_save)
            if len(self.tiling.tiles) == 1:
                accumulator.parts.append(sums)
                continue
            # One allocation for all anchors: small ones between the tiles' would fragment the heap.
            accumulator.parts = accumulator.parts or [sums.of_no_pairs(self.matrix.size)]
            accumulator.parts[0].add(view.anchors, sums)

    def _reduce_and_save(
        self, accumulator: Accumulator, scored: ScoredTile, view: TileView, in_place: bool, can_save: bool
    ) -> RunningSums:
        """The sums over one view of a tile. Saves its pair weights, if backward is to use them."""
        result = _reduce_view(accumulator.reduction, view, in_place)
        sums = accumulator.sums_of_tile(view.masked, result)
        if result.grad_logits is None:
            return sums
        tile, products = scored.tile, self.products
        if self.mode is GradientMode.IN_FORWARD:
            anchors = products.anchors.part(tile.rows)
            weights = scored.weights(view, result).weights
            sums.grad_anchor = torch.zeros_like(anchors.rows, dtype=products.dtype)
            products.add_gradient(sums.grad_anchor, weights, anchors, products.references(tile.columns))
        elif self.mode is GradientMode.IN_BACKWARD and can_save:
            accumulator.saved_weights.setdefault(tile.number, []).append(scored.weights(view, result))
        return sums

    def _scale_accumulated_gradient(self, upstream: Upstream) -> Gradients:
        """Backward of GradientMode.IN_FORWARD."""
        gradient = torch.zeros_like(self.matrix.anchors)
        for accumulator, factors in upstream.factors.items():
            if accumulator.sums.grad_anchor is not None:
                gradient.addcmul_(accumulator.sums.grad_anchor, factors.unsqueeze(1))
        weights = self._positive_weights(upstream)
        if weights is not None and self._positive_rows is not None:
            self.products.add_gradient_per_anchor(gradient, weights, self._positive_rows)
        return Gradients(gradient)

    def _backward_over_tiles(self, upstream: Upstream) -> Gradients:
        """Backward of GradientMode.IN_BACKWARD. It leaves the anchors' normalisation to the caller."""
        matrix, products = self.matrix, self.products
        grad_anchors = grad_references = None
        if self.needs_grad.anchors or self.needs_grad.scale:  # the scale's gradient follows from the anchors'
            grad_anchors = torch.zeros_like(matrix.anchors)
        if matrix.references_are_anchors:
            grad_references = grad_anchors
        elif self.needs_grad.references:
            grad_references = torch.zeros_like(matrix.references[:], dtype=products.dtype)
        positive_weights = self._positive_weights(upstream)

        for columns, tiles in groupby(self.tiling.tiles, lambda tile: tile.columns):
            references = products.references(columns)
            grad_block = None if grad_references is None else narrow_rows(grad_references, columns)
            for tile in tiles:
                anchors = products.anchors.part(tile.rows)
                weights = self._tile_weights(tile, upstream, positive_weights)
                if matrix.references_are_anchors and tile.rows == columns:  # one matmul serves both operands
                    weights = add_transpose(weights)
                elif grad_block is not None:
                    products.add_gradient(grad_block, weights.T, references, anchors)
                if grad_anchors is not None:
                    products.add_gradient(narrow_rows(grad_anchors, tile.rows), weights, anchors, references)
            if grad_block is not None and not matrix.references_are_anchors:
                products.backward_through_normalization(grad_block, references)
        return Gradients(grad_anchors, None if matrix.references_are_anchors else grad_references)

    def _tile_weights(self, tile: Tile, upstream: Upstream, positive_weights: Tensor | None) -> Tensor:
        """The tile's w_ij, summed over all reductions and the indexed positives."""
        scored = ScoredTile(tile, self.products, self.index)
        total = None
        for accumulator, factors in upstream.factors.items():
            # Saved weights are overwritten here, so a second backward recomputes them.
            saved = accumulator.saved_weights.pop(tile.number, None)
            for part in saved or _recompute_weights(accumulator, scored):
                factor = part.factor(factors, accumulator.sums.running_max)
                total = part.weights.mul_(factor) if total is None else total.addcmul_(part.weights, factor)
        if total is None:
            total = self.matrix.anchors.new_zeros(tile.shape)
        if self.index is not None and positive_weights is not None:
            total = total.contiguous()
            self.index.add(tile, total, positive_weights)
        return total

    def _positive_weights(self, upstream: Upstream) -> Tensor | None:
        """Products.pair_weights for the indexed positives."""
        grad_scores = upstream.grad_positives
        if grad_scores is None:
            return None
        if self.matrix.score.power != 1:
            return grad_scores.contiguous()
        scores = self.positive_scores()
        return (grad_scores / scores).masked_fill_(scores == 0, 0).contiguous()

    def _grad_scale(self, by_row: list[Tensor]) -> Tensor | None:
        if not self.needs_grad.scale:
            return None
        total = torch.cat(by_row).sum()
        # If the references are the anchors, both rows of a pair have counted it.
        return total / 2 if self.matrix.references_are_anchors else total


def _reduce_view(reduction: Reduction, view: TileView, in_place: bool = False) -> TileResult:
    reduction = reduction.for_anchors(view.anchors)
    return reduction.reduce_tile(reduction.tile_logits(view.masked, in_place))


def _recompute_weights(accumulator: Accumulator, scored: ScoredTile) -> list[PairWeights]:
    views = scored.views(accumulator.reduction.pair_type, accumulator.score_filter)
    return [scored.weights(view, _reduce_view(accumulator.reduction, view)) for view in views]
