"""Losses on how an anchor ranks the references. Each anchor's term needs only its own row of scores."""

import math
from collections.abc import Callable

import torch
from pytorch_metric_learning import reducers
from torch import Tensor

from ...base.autograd import Number
from ...base.chunked import PartialLoss, chunk_budget, sum_over_chunks
from ...base.tensors import split_range
from ..anchor_loss import LossDict, of_anchors
from ..evaluate.partial_sums import SubLossKey
from .chunks import Chunks, ScoredChunk
from .objective import ChunkedLoss, mean_of, of_some_anchors


class NCA(ChunkedLoss):
    """-log of the probability that a softmax over the references picks the anchor's class.

    As in pml, only the anchor itself is left out. Its copy in a queue or in `ref_emb` is a positive.
    """

    needs_all_tuples = True
    is_evaluated = False  # pml returns zero for fewer than two anchors

    def compute(self, chunks: Chunks) -> PartialLoss:
        loss, whole = self.loss, chunks.whole
        self.is_evaluated = len(whole) > 1
        if not self.is_evaluated:
            return PartialLoss()
        itself = None if whole.is_queue else self.own_copies(whole)
        weights = chunks.weights(itself)

        def terms(chunk: ScoredChunk) -> LossDict:
            positions = chunk.part.positions
            logits = chunk.scores * (loss.softmax_scale if loss.distance.is_inverted else -loss.softmax_scale)
            if itself is not None:
                logits.scatter_(1, itself[positions, None], torch.finfo(logits.dtype).min)
            probabilities = logits.softmax(1).where(chunk.same_label, 0).sum(1)
            (anchors,) = torch.where(probabilities != 0)
            return of_some_anchors(-probabilities[anchors].log() * weights[positions[anchors]], anchors)

        return chunks.reduce(terms)

    def finalize(self, partial_loss: PartialLoss) -> Number:
        """If no anchor has a positive, pml takes the mean of no terms, which is NaN."""
        value = super().finalize(partial_loss)
        takes_mean = self.description.sub_losses["loss"] in (
            reducers.MeanReducer,
            reducers.ClassWeightedReducer,
        )
        if not (self.is_evaluated and takes_mean):
            return value
        return value + torch.where(torch.as_tensor(partial_loss.counts[SubLossKey("loss")]) == 0, math.nan, 0)


class RankedList(ChunkedLoss):
    """How far positives lie beyond alpha - margin, and negatives within alpha: a weighted mean of each."""

    def compute(self, chunks: Chunks) -> PartialLoss:
        loss = self.loss

        def weighted_mean(violations: Tensor, mask: Tensor, temperature: Number) -> Tensor:
            mask = (mask & (violations > 0)).to(violations.dtype)  # or each product would cast it
            violations = violations * mask
            weights = (temperature * violations).exp() * mask
            return (weights * violations).sum(1) / (weights.sum(1) + 1e-5 * mask.shape[1])

        def terms(chunk: ScoredChunk) -> LossDict:
            distances = chunk.scores
            positive, negative = (mask & (distances > 0) for mask in chunk.masks)  # pml drops duplicate rows
            pull = weighted_mean(distances - (loss.alpha - loss.margin), positive, loss.Tp)
            push = weighted_mean(loss.alpha - distances, negative, loss.Tn)
            return of_anchors((1 - loss.imbalance) * pull + loss.imbalance * push)

        return chunks.reduce(terms)


# By variant: the penalty on `n` negatives before a positive, given the loss's alpha and b.
PNP_PENALTIES: dict[str, Callable[[Tensor, Number, Number], Tensor]] = {
    "O": lambda n, alpha, b: n,
    "Ds": lambda n, alpha, b: n.log1p(),
    "Dq": lambda n, alpha, b: 1 - (1 + n) ** -alpha,
    "Iu": lambda n, alpha, b: (1 + n) * n.log1p(),
    "Ib": lambda n, alpha, b: (b * n - (b * n).log1p()) / b**2,
}


class PNP(ChunkedLoss):
    """A penalty on the soft number of negatives that rank before a positive, averaged over the positives.

    As in pml, an anchor that has a positive counts itself as another.
    """

    def compute(self, chunks: Chunks) -> PartialLoss:
        return chunks.sum(self._of_chunk)

    def _of_chunk(self, chunk: ScoredChunk) -> PartialLoss:
        positive, negative = chunk.masks
        has_positive = positive.any(1)
        relevant = chunk.same_label & has_positive[:, None]
        anchors, positives = torch.where(relevant)
        sizes = torch.bincount(anchors)

        def of_pairs(pairs: slice, inputs: tuple[Tensor, Number, Number, Number]) -> PartialLoss:
            scores, anneal, alpha, b = inputs
            rows = scores.index_select(0, anchors[pairs])
            gaps = (rows - rows.gather(1, positives[pairs, None])) / anneal
            negatives_before = (gaps.clamp(-50, 50).sigmoid() * negative[anchors[pairs]]).sum(1)
            penalties = PNP_PENALTIES[self.loss.variant](negatives_before, alpha, b)
            return mean_of("loss", (penalties / sizes[anchors[pairs]]).sum(), 0)

        # Each positive pair has a row of its own, so a large class needs chunks within the chunk.
        spans = split_range(len(anchors), max(1, chunk_budget(anchors) // relevant.shape[1]))
        inputs = chunk.scores, self.loss.anneal, self.loss.alpha, self.loss.b
        result = sum_over_chunks(of_pairs, spans, inputs, name=self.name, other_ranks_add=False)
        result.add(mean_of("loss", 0, has_positive.count_nonzero()))
        return result
