"""The fused routes: a pml loss and its miner, computed by their formulas in fused/."""

import math
from dataclasses import replace
from functools import partial

from pytorch_metric_learning import miners
from torch import Tensor

from ...base.autograd import Number, as_scalar
from ...base.chunked import PartialLoss, Scalars
from ...base.tensors import move_to, split_range
from ...fused import backends
from ...fused import miners as fused_miners
from ...fused.losses.triplet import Window
from ...fused.pairs import FusedTerms, Pairs
from ...fused.relations import Partners, Relation, SameLabel
from ...fused.score_matrix import Layout, ScoreMatrix
from ...fused.tiled.positives import anchors_that_fit
from ...pipeline.objective import Batch, Parameters
from ...pipeline.routes import Placement
from ..arguments import PairingMode
from ..routing.catalog import Loss, Miner, formula_of, score_of
from .chunking import Chunk, sum_over_anchor_chunks
from .comparison import Comparison
from .objective import SplitLoss
from .partial_sums import pair_counts, reduce_fused_terms


class FusedLoss(SplitLoss):
    def compute_local(self, batch: Batch) -> PartialLoss:
        comparison = self.compare(batch)
        if self._has_nothing_to_merge(comparison):
            return PartialLoss()
        anchors, refs = comparison.anchors, comparison.refs
        relation, layout = _relation(comparison), self._layout(comparison)
        pairs = batch.pairs(anchors, refs, score_of(self.loss), relation, layout, stored=comparison.is_queue)
        keeps_all_positives = not isinstance(self.miner, miners.BatchHardMiner)
        needs_whole_rows = formula_of(self.loss).needs_whole_rows and keeps_all_positives
        if needs_whole_rows and not pairs.backend.has_whole_rows:
            return self._compute_in_chunks(batch, comparison, pairs.matrix, batch.parameters)
        return self._compute_pairs(pairs, batch.parameters)

    def _has_nothing_to_merge(self, comparison: Comparison) -> bool:
        """Whether this rank may skip the loss. It may not if it has to join a merge across ranks."""
        if self.mode is PairingMode.BOTH:
            return len(comparison.refs) == 0
        if self.route.placement is Placement.LOCAL_REFERENCES:
            return len(comparison) == 0
        return comparison.is_empty

    def _layout(self, comparison: Comparison) -> Layout:
        if self.mode is PairingMode.BOTH:
            return Layout.BOTH
        return Layout.SYMMETRIC if comparison.same_rows and comparison.same_labels else Layout.ROWS

    def _compute_in_chunks(
        self, batch: Batch, comparison: Comparison, matrix: ScoreMatrix, parameters: Parameters
    ) -> PartialLoss:
        """For classes so large that only some anchors' positives fit in memory at once."""
        chunks = map(Chunk, split_range(len(comparison), anchors_that_fit(matrix)))
        function = partial(self._compute_chunk, matrix)
        return sum_over_anchor_chunks(
            function, chunks, comparison, parameters, name=self.name, other_ranks_add=batch.is_split
        )

    def _compute_chunk(
        self, whole: ScoreMatrix, part: Comparison, _: Chunk, parameters: Parameters
    ) -> PartialLoss:
        matrix = replace(
            whole,
            anchors=part.anchors,
            references=part.refs,
            relation=_relation(part),
            layout=self._layout(part),
        )
        return self._compute_pairs(Pairs(matrix, backends.with_whole_rows), parameters)

    def _compute_pairs(self, pairs: Pairs, parameters: Parameters) -> PartialLoss:
        formula = formula_of(self.loss).function
        arguments = arguments_of(self.loss, parameters, pairs.matrix.anchors)
        if isinstance(self.miner, miners.TripletMarginMiner):
            fused_terms = formula(pairs, *arguments, _window(self.miner))
        else:
            fused_terms = formula(_mined(pairs, self.miner), *arguments)
        directions = pairs.directions
        partial_loss = reduce_fused_terms(fused_terms, directions, self.description)
        positives, negatives = (
            directions[0].count(fused_terms.positives),
            directions[0].count(fused_terms.negatives),
        )
        partial_loss.counts |= pair_counts(positives, negatives)
        if self.miner is not None:
            partial_loss.counts |= _mined_counts(self.miner, pairs, fused_terms, positives, negatives)
        return partial_loss


def arguments_of(loss: Loss, parameters: Parameters, like: Tensor) -> list[Number]:
    """The attributes of `loss` that its formula takes."""
    arguments = []
    for name in formula_of(loss).arguments:
        value = parameters.get((loss, name), getattr(loss, name))
        if isinstance(value, Tensor):
            value = move_to(value, like.device, like.dtype)
        arguments.append(as_scalar(value))
    return arguments


def _relation(comparison: Comparison) -> Relation:
    if comparison.has_partners:
        assert comparison.start is not None
        return Partners(comparison.start)
    assert comparison.labels is not None and comparison.ref_labels is not None
    is_diagonal = comparison.self_index is not None and comparison.start is not None
    self_index = comparison.start if is_diagonal else comparison.self_index
    return SameLabel(comparison.labels, comparison.ref_labels, self_index)


def _mined(pairs: Pairs, miner: Miner | None) -> Pairs:
    if miner is None:
        return pairs
    if isinstance(miner, miners.MultiSimilarityMiner):
        return fused_miners.multi_similarity(pairs, score_of(miner), miner.epsilon)
    if isinstance(miner, miners.PairMarginMiner):
        return fused_miners.pair_margin(pairs, score_of(miner), miner.pos_margin, miner.neg_margin)
    return fused_miners.batch_hard(pairs, score_of(miner))


def _window(miner: Miner) -> Window:
    margin = float(miner.margin)
    windows = {
        "easy": Window(margin, math.inf),
        "hard": Window(high=min(margin, 0)),
        "semihard": Window(0, margin),
    }
    return windows.get(miner.type_of_triplets, Window(high=margin))


def _mined_counts(
    miner: Miner, pairs: Pairs, fused_terms: FusedTerms, positives: Number, negatives: Number
) -> Scalars:
    """The counts that the miner would have recorded."""
    if isinstance(miner, miners.TripletMarginMiner):
        return {"num_triplets": pairs.directions[0].count(fused_terms.sub_losses["loss"].size)}
    if isinstance(miner, miners.BatchHardMiner):
        return {"num_triplets": positives}
    return {"num_pos_pairs": positives, "num_neg_pairs": negatives}
