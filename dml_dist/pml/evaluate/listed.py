"""The "listed" route: a fused formula on the index tuples that the call was given."""

from collections.abc import Callable

from pytorch_metric_learning import reducers
from torch import Tensor

from ...base.chunked import PartialLoss
from ...base.tuples import Indices, as_pairs
from ...fused.listed import listed_pairs, listed_scores
from ...pipeline.objective import Batch, Parameters
from ..routing.catalog import formula_of, score_of
from .chunking import Chunk, split_into_chunks, sum_over_anchor_chunks
from .comparison import Comparison
from .fused import arguments_of
from .objective import SplitLoss
from .partial_sums import SubLossKey, pair_counts, reduce_fused_terms


class ListedLoss(SplitLoss):
    def compute_local(self, batch: Batch) -> PartialLoss:
        comparison = self.compare(batch)
        indices = comparison.indices
        assert indices is not None
        _, positives, _, negatives = map(len, as_pairs(indices))
        is_alone = not batch.is_split
        # pml returns zero for too few tuples, which a miner often gives late in training.
        has_enough_pairs = self.description.info.zero_rule.has_enough_pairs(positives, negatives)
        pml_returns_zero = positives + negatives == 0 or not has_enough_pairs
        if comparison.is_empty or (is_alone and pml_returns_zero):
            return PartialLoss()

        formula = formula_of(self.loss).listed
        if formula is None:
            chunks = split_into_chunks(comparison, self.loss)
            partial_loss = sum_over_anchor_chunks(
                self._compute_with_masks,
                chunks,
                comparison,
                batch.parameters,
                name=self.name,
                other_ranks_add=not is_alone,
            )
        else:
            partial_loss = self._compute_per_tuple(formula, comparison, indices, batch.parameters)
        partial_loss.counts |= pair_counts(positives, negatives)
        return partial_loss

    def _compute_per_tuple(
        self,
        formula: Callable[..., dict[str, Tensor]],
        comparison: Comparison,
        indices: Indices,
        parameters: Parameters,
    ) -> PartialLoss:
        scores = listed_scores(score_of(self.loss), comparison.anchors, comparison.ref_rows, indices)
        partial_loss = PartialLoss()
        for name, terms in formula(scores, *arguments_of(self.loss, parameters, comparison.anchors)).items():
            skips_zeros = self.description.sub_losses[name] is reducers.AvgNonZeroReducer
            partial_loss.sums[SubLossKey(name)] = terms.sum()
            partial_loss.counts[SubLossKey(name)] = terms.count_nonzero() if skips_zeros else len(terms)
        return partial_loss

    def _compute_with_masks(self, part: Comparison, chunk: Chunk, parameters: Parameters) -> PartialLoss:
        assert chunk.indices is not None
        pairs = listed_pairs(score_of(self.loss), part.anchors, part.ref_rows, chunk.indices)
        arguments = arguments_of(self.loss, parameters, part.anchors)
        fused_terms = formula_of(self.loss).function(pairs, *arguments)
        return reduce_fused_terms(fused_terms, pairs.directions, self.description)
