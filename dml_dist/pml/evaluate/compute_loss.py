"""Runs a loss's own `compute_loss` on chunks of anchors."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from pytorch_metric_learning import losses
from torch import Tensor

from ...base.chunked import PartialLoss, chunk_budget
from ...base.modules import override_attributes, uses_method
from ...base.tuples import Indices, as_pairs, as_triplets, select_anchors
from ...pipeline.objective import Batch, Parameters
from ..anchor_loss import AnchorLoss
from ..routing.catalog import Loss, Miner, TermType, ZeroLossRule
from ..routing.description import LossDescription
from ..routing.reducers import reduces_per_anchor
from .comparison import Chunk, Comparison, append_tuples, split_into_chunks, sum_over_anchor_chunks
from .mining import mine
from .partial_sums import mined_counts, pair_counts, reduce_terms
from .queue_distances import queue_distances


@dataclass
class ComputeLoss:
    """The tuples are the first that exist of: `mined`, the `miner`'s, the user's, and all pairs."""

    loss: Loss
    description: LossDescription
    comparison: Comparison
    miner: Miner | None = None
    mined: Indices | None = None

    def compute_partial(self, batch: Batch) -> PartialLoss:
        total, name = PartialLoss(), self.description.name
        chunks = self._chunks(total)
        with override_attributes(queue_distances(self.comparison, self.loss, self.miner)):
            total.add(sum_over_anchor_chunks(self._compute_chunk, chunks, self.comparison, batch, name))
        return total

    def _chunks(self, total: PartialLoss) -> Iterator[Chunk]:
        """Lists the tuples of one chunk at a time, and adds their counts to `total`."""
        for chunk in split_into_chunks(self.comparison, self.loss, self.miner):
            if self._takes_labels(chunk):
                yield chunk
                continue
            chosen = self._tuples_of(chunk)
            counts = mined_counts(chosen)
            indices = append_tuples(chosen, chunk.indices) if self.comparison.is_queue else chosen
            if self.description.info.term_type is not TermType.TRIPLET:
                indices = as_pairs(indices)
                counts |= pair_counts(len(indices[0]), len(indices[2]))
            total.add(PartialLoss(counts=counts))
            yield from self._within_budget(chunk.rows, indices)

    def _takes_labels(self, chunk: Chunk) -> bool:
        """An AnchorLoss builds its masks from the labels, and needs no list of all pairs."""
        has_tuples = self.miner is not None or self.mined is not None or chunk.indices is not None
        return not has_tuples and uses_method(self.loss, AnchorLoss.compute_loss)

    def _tuples_of(self, chunk: Chunk) -> Indices:
        if self.mined is not None:
            return select_anchors(self.mined, chunk.rows.start, chunk.rows.stop)
        if self.miner is not None:
            return mine(self.miner, self.comparison.part(chunk.rows))
        if chunk.indices is not None and not self.comparison.is_queue:
            return chunk.indices
        return self.comparison.part(chunk.rows).all_pairs()

    def _within_budget(self, rows: slice, indices: Indices) -> Iterator[Chunk]:
        """Splits the tuples until positives x negatives fits the budget: by anchor, then by positive."""
        fits = self._pair_matrix_numel(indices) <= chunk_budget(self.comparison.anchors)
        count = rows.stop - rows.start
        if not fits and count > 1:
            middle = rows.start + count // 2
            yield from self._within_budget(slice(rows.start, middle), select_anchors(indices, 0, count // 2))
            second_half = select_anchors(indices, count // 2, count)
            yield from self._within_budget(slice(middle, rows.stop), second_half)
        elif not fits and len(indices[0]) > 1 and not reduces_per_anchor(self.loss):
            a1, p, a2, n = indices
            for anchors, positives in zip(a1.chunk(2), p.chunk(2), strict=True):
                yield from self._within_budget(rows, (anchors, positives, a2, n))
        else:
            yield Chunk(rows, indices)

    def _pair_matrix_numel(self, indices: Indices) -> int:
        """The size of the positives x negatives matrix that pml makes for these pairs, if it makes one."""
        term_type = self.description.info.term_type
        if len(indices) == 3 or term_type not in (TermType.POSITIVE, TermType.TRIPLET):
            return 0
        _, positives, _, negatives = map(len, indices)
        references = len(self.comparison.refs)
        if term_type is TermType.TRIPLET:
            return positives * min(negatives, references)
        return positives * (references if isinstance(self.loss, losses.AngularLoss) else negatives)

    def _compute_chunk(self, part: Comparison, parameters: Parameters) -> PartialLoss:
        indices = part.indices
        anchors, labels, refs, ref_labels = part.pml_arguments()
        padded = False
        with override_attributes(parameters):
            if indices is None:
                result = self.loss.of_labels(anchors, labels, refs, ref_labels, part.self_index)
            else:
                of_triplets = self.description.info.term_type is TermType.TRIPLET
                shown = anchors, labels, as_triplets(indices) if of_triplets else indices
                padded = self.description.info.zero_rule is not ZeroLossRule.NEVER and len(indices[2]) < 2
                if padded:
                    shown = _with_padding_anchor(*shown)
                result = self.loss.compute_loss(*shown, refs, ref_labels)
            return reduce_terms(self.loss, self.description, result, anchors, labels, padded)


def _with_padding_anchor(
    anchors: Tensor, labels: Tensor | None, pairs: Indices
) -> tuple[Tensor, Tensor | None, Indices]:
    """Appends an anchor with two negative pairs, whose terms the caller drops.

    pml returns zero when it sees too few negative pairs, but only the global batch may decide that.
    """
    a1, p, a2, n = pairs
    more_pairs = a1, p, torch.cat([a2, a2.new_full((2,), len(anchors))]), torch.cat([n, n.new_zeros(2)])
    more_labels = None if labels is None else torch.cat([labels, labels[:1]])
    return torch.cat([anchors, anchors[:1].detach()]), more_labels, more_pairs
