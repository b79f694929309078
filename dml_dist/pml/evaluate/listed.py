"""The listed way: a loss that has a fused formula, on the tuples that its call was given."""

from collections.abc import Callable

from pytorch_metric_learning import reducers
from torch import Tensor

from ...base.partial_loss import Tally
from ...base.tuples import Indices, as_pairs
from ...fused.listed import listed_pairs, listed_scores
from ...pipeline.batch import Batch
from ...pipeline.objective import Learned
from ..routing.catalog import formula_of, score_of
from .chunking import Chunk, chunks_of, tally_chunks
from .comparison import Comparison
from .fused import arguments_of
from .objective import SplitLoss
from .partial_sums import tally_outcome


class ListedLoss(SplitLoss):
    def tally_own(self, batch: Batch, learned: Learned) -> Tally:
        comparison = self.compare(batch)
        indices = comparison.indices
        assert indices is not None
        _, positives, _, negatives = map(len, as_pairs(indices))
        is_alone = not batch.is_shared
        # pml returns zero for too few tuples, as a miner often gives late in training.
        is_open = self.description.info.gate.is_open(positives, negatives)
        gives_up = positives + negatives == 0 or not is_open
        if comparison.is_empty or (is_alone and gives_up):
            return Tally()

        formula = formula_of(self.loss).listed
        if formula is None:
            chunks = chunks_of(comparison, self.loss)
            tally = tally_chunks(
                self._through_masks, chunks, comparison, learned, name=self.name, other_ranks_add=not is_alone
            )
        else:
            tally = self._term_by_term(formula, comparison, indices, learned)
        tally.counts |= {"positives": positives, "negatives": negatives}
        return tally

    def _term_by_term(
        self,
        formula: Callable[..., dict[str, Tensor]],
        comparison: Comparison,
        indices: Indices,
        learned: Learned,
    ) -> Tally:
        scores = listed_scores(score_of(self.loss), comparison.anchors, comparison.ref_rows, indices)
        tally = Tally()
        for name, terms in formula(scores, *arguments_of(self.loss, learned, comparison.anchors)).items():
            skips_zeros = self.description.sub_losses[name] is reducers.AvgNonZeroReducer
            tally.sums[name] = terms.sum()
            tally.counts[name] = terms.count_nonzero() if skips_zeros else len(terms)
        return tally

    def _through_masks(self, part: Comparison, chunk: Chunk, learned: Learned) -> Tally:
        assert chunk.indices is not None
        pairs = listed_pairs(score_of(self.loss), part.anchors, part.ref_rows, chunk.indices)
        outcome = formula_of(self.loss).function(pairs, *arguments_of(self.loss, learned, part.anchors))
        return tally_outcome(outcome, pairs.directions, self.description)
