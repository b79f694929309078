"""The routes that compute a pml loss, and its miner, by their formulas in fused/."""

import math
from dataclasses import replace
from functools import partial

from pytorch_metric_learning import miners, reducers
from torch import Tensor

from ...base.autograd import Number, as_scalar
from ...base.chunked import PartialLoss, Scalars
from ...base.tensors import move_to, split_range
from ...base.tuples import as_pairs
from ...fused import backends
from ...fused import miners as fused_miners
from ...fused.listed import listed_pairs, listed_scores
from ...fused.losses.triplet import Window
from ...fused.masks import Partners, Relation, SameLabel
from ...fused.pairs import FusedTerms, Pairs
from ...fused.score_matrix import Layout, ScoreMatrix
from ...fused.tiled.positives import anchors_that_fit
from ...pipeline.objective import Batch, Parameters, Placement
from ..arguments import PairingMode
from ..routing.catalog import Loss, Miner, formula_of, score_of
from .comparison import Chunk, Comparison, split_into_chunks, sum_over_anchor_chunks
from .objective import SplitLoss
from .partial_sums import SubLossKey, pair_counts, reduce_fused_terms


class FusedLoss(SplitLoss):
    """All pairs, or those that a fused miner lets through."""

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
            # The classes are so large that only some anchors' positives fit in memory at once.
            chunks = map(Chunk, split_range(len(comparison), anchors_that_fit(pairs.matrix)))
            function = partial(self._compute_chunk, pairs.matrix)
            return sum_over_anchor_chunks(function, chunks, comparison, batch, self.name)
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

    def _compute_chunk(self, whole: ScoreMatrix, part: Comparison, parameters: Parameters) -> PartialLoss:
        relation, layout = _relation(part), self._layout(part)
        matrix = replace(whole, anchors=part.anchors, references=part.refs, relation=relation, layout=layout)
        return self._compute_pairs(Pairs(matrix, backends.with_whole_rows), parameters)

    def _compute_pairs(self, pairs: Pairs, parameters: Parameters) -> PartialLoss:
        formula = formula_of(self.loss).function
        arguments = _arguments(self.loss, parameters, pairs.matrix.anchors)
        if isinstance(self.miner, miners.TripletMarginMiner):
            fused_terms = formula(pairs, *arguments, _window(self.miner))
        else:
            fused_terms = formula(_mined(pairs, self.miner), *arguments)
        directions = pairs.directions
        partial_loss = reduce_fused_terms(fused_terms, directions, self.description)
        positives = directions[0].count(fused_terms.positives)
        negatives = directions[0].count(fused_terms.negatives)
        partial_loss.counts |= pair_counts(positives, negatives)
        if self.miner is not None:
            partial_loss.counts |= _mined_counts(self.miner, pairs, fused_terms, positives, negatives)
        return partial_loss


class ListedLoss(SplitLoss):
    """The index tuples that the call was given."""

    def compute_local(self, batch: Batch) -> PartialLoss:
        comparison = self.compare(batch)
        assert comparison.indices is not None
        _, positives, _, negatives = map(len, as_pairs(comparison.indices))
        # pml returns zero for too few tuples, which a miner often gives late in training.
        has_enough_pairs = self.description.info.zero_rule.has_enough_pairs(positives, negatives)
        pml_returns_zero = positives + negatives == 0 or not has_enough_pairs
        if comparison.is_empty or (pml_returns_zero and not batch.is_split):
            return PartialLoss()

        if formula_of(self.loss).listed is None:
            chunks = split_into_chunks(comparison, self.loss)
            partial_loss = sum_over_anchor_chunks(self._compute_chunk, chunks, comparison, batch, self.name)
        else:
            partial_loss = self._compute_chunk(comparison, batch.parameters)
        partial_loss.counts |= pair_counts(positives, negatives)
        return partial_loss

    def _compute_chunk(self, part: Comparison, parameters: Parameters) -> PartialLoss:
        assert part.indices is not None
        formula, arguments = formula_of(self.loss), _arguments(self.loss, parameters, part.anchors)
        operands = score_of(self.loss), part.anchors, part.ref_rows, part.indices
        if formula.listed is None:
            pairs = listed_pairs(*operands)
            return reduce_fused_terms(formula.function(pairs, *arguments), pairs.directions, self.description)

        partial_loss = PartialLoss()
        for name, terms in formula.listed(listed_scores(*operands), *arguments).items():
            skips_zeros = self.description.sub_losses[name] is reducers.AvgNonZeroReducer
            partial_loss.sums[SubLossKey(name)] = terms.sum()
            partial_loss.counts[SubLossKey(name)] = terms.count_nonzero() if skips_zeros else len(terms)
        return partial_loss


def _arguments(loss: Loss, parameters: Parameters, like: Tensor) -> list[Number]:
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
