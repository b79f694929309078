"""Losses whose terms are hinges on single pairs."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...base.autograd import Number
from ...base.chunked import PartialLoss, at_least_one
from ...base.modules import override_attributes
from ...base.tuples import Indices
from ...fused.masks import SameLabel
from ...fused.operations import unit_rows
from ...fused.score import Score
from ..anchor_loss import LossDict
from ..evaluate.comparison import Comparison
from .chunks import Chunks, ScoredChunk, count
from .objective import ChunkedLoss, mean_of


class ThresholdConsistentMargin(ChunkedLoss):
    """The mean violation of the positives that miss their margin, plus that of the negatives."""

    def compute(self, chunks: Chunks) -> PartialLoss:
        loss = self.loss

        def mean_violation(name: str, violations: Tensor, copies: Tensor, weight: Number) -> PartialLoss:
            hard = copies * (violations >= 0)
            return mean_of(name, weight * (violations * hard).sum(), count(hard))

        def means(chunk: ScoredChunk) -> PartialLoss:
            positive, negative = chunk.copies
            result = mean_violation("pos_loss", loss.margin_plus - chunk.scores, positive, loss.lambda_plus)
            result.add(
                mean_violation("neg_loss", chunk.scores - loss.margin_minus, negative, loss.lambda_minus)
            )
            return result

        # pml calls cosine_similarity, whose smallest norm is not that of its own distances.
        with override_attributes({(loss.distance, "normalize"): partial(loss.distance.normalize, eps=1e-8)}):
            return replace(chunks, score=None).sum(means)


class LiftedStructure(ChunkedLoss):
    """For a positive pair: its distance plus a soft maximum over both rows' negatives, hinged and squared."""

    merges_across_ranks = True

    def compute(self, chunks: Chunks) -> PartialLoss:
        loss, margin = self.loss, self.loss.distance.margin
        no_negatives = torch.finfo(chunks.batch.dtype).min

        def soft_maxima(chunk: ScoredChunk) -> Tensor:
            copies = chunk.copies[1]
            violations = margin(loss.neg_margin, chunk.scores)
            if chunk.part.indices is not None:
                violations = violations + copies.log()
            own = violations.where(copies.bool(), no_negatives).logsumexp(1)
            return own.new_zeros(len(chunks.whole)).index_put((chunk.part.positions,), own)

        def terms(chunk: ScoredChunk, maxima: Tensor) -> LossDict:
            anchors, positives = pairs = chunk.positive_pairs()
            positions = chunk.part.positions[anchors]
            both = torch.logaddexp(
                maxima[positions], maxima[positives].where(positives != positions, no_negatives)
            )
            violations = both.where(both > no_negatives, 0) + margin(chunk.scores[pairs], loss.pos_margin)
            return {"loss": _of_pairs(violations.relu().square()[:, None] / 2, pairs)}

        # pml reads a positive's index as an anchor's, even where the references are other rows.
        more_references = max(0, len(chunks.whole.refs) - len(chunks.whole))
        maxima = chunks.total(soft_maxima, len(chunks.whole)).to(chunks.batch.dtype)
        return chunks.reduce(terms, pad(maxima, (0, more_references), value=no_negatives))


class IntraPairVariance(ChunkedLoss):
    """The squared amount by which a pair is worse than the mean pair of its kind."""

    merges_across_ranks = True

    def compute(self, chunks: Chunks) -> PartialLoss:
        loss = self.loss

        def sums_and_counts(chunk: ScoredChunk) -> Tensor:
            sums = torch.stack([(chunk.scores * copies).sum() for copies in chunk.copies])
            return torch.stack([sums.double(), torch.stack([*map(count, chunk.copies)]).double()])

        def excess(
            scores: Tensor, pairs: Indices, mean: Tensor, eps: Number, is_larger_better: bool
        ) -> dict[str, object]:
            listed = scores.flatten().index_select(0, pairs[0] * scores.shape[1] + pairs[1])
            return _of_pairs(
                loss.variance_with_eps(listed, mean, eps, is_larger_better).relu().square(), pairs
            )

        def terms(chunk: ScoredChunk, means: Tensor) -> LossDict:
            is_similarity = loss.distance.is_inverted
            return {
                "pos_loss": excess(
                    chunk.scores, chunk.positive_pairs(), means[0], loss.pos_eps, is_similarity
                ),
                "neg_loss": excess(
                    chunk.scores, chunk.negative_pairs(), means[1], loss.neg_eps, not is_similarity
                ),
            }

        if chunks.local.indices is None and chunks.score is not None and not chunks.score.euclidean:
            sums, counts = chunks.over_ranks(_sums_by_class(chunks.local, chunks.score))
        else:
            sums, counts = chunks.total(sums_and_counts, 2, 2)
        return chunks.reduce(terms, (sums / at_least_one(counts.detach())).to(chunks.batch.dtype))


def _sums_by_class(local: Comparison, score: Score) -> Tensor:
    """The sums and counts of the positive and the negative dot products, without a matrix of them."""
    assert local.labels is not None and local.ref_labels is not None
    anchors, refs = (
        unit_rows(rows) if score.normalized else rows for rows in (local.anchors, local.ref_rows)
    )
    refs = pad(refs.double(), (0, 1), value=1)  # the last column counts
    classes, ref_classes = (each.long() for each in SameLabel(local.labels, local.ref_labels).classes)
    same_class = refs.new_zeros(len(local) + 1, refs.shape[1]).index_add(0, ref_classes, refs)[classes]
    positives = same_class if local.self_index is None else same_class - refs[local.self_index]
    partners = torch.stack([positives, refs.sum(0) - same_class])
    return torch.stack([(partners[..., :-1] * anchors).sum((1, 2)), partners[..., -1].sum(1)])


def _of_pairs(terms: Tensor, pairs: Indices) -> dict[str, object]:
    return {"losses": terms, "indices": pairs, "reduction_type": "pair"}
