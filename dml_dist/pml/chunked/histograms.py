"""Losses on soft histograms of the scores, in which a score is shared between its two nearest nodes."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...base.chunked import PartialLoss, at_least_one
from ...base.tuples import Indices, aligned_groups, as_pairs, filter_anchors
from ..anchor_loss import LossDict
from ..evaluate.comparison import Comparison
from .chunks import Chunks, ScoredChunk, count
from .objective import ChunkedLoss, mean_of, of_some_anchors


def soft_histograms(lower: Tensor, shares: tuple[Tensor, Tensor], mask: Tensor, nodes: int) -> Tensor:
    """(anchors, references) -> (anchors, nodes). `shares` go to the node `lower`, and to the next one."""
    zeros = shares[0].new_zeros(len(mask), nodes - 1)
    below, above = (zeros.scatter_add(1, lower, share * mask) for share in shares)
    return pad(below, (0, 1)) + pad(above, (1, 0))


class FastAP(ChunkedLoss):
    """1 - average precision, estimated from the histograms of an anchor's distances."""

    needs_all_tuples = True

    def compute(self, chunks: Chunks) -> PartialLoss:
        bins = self.loss.num_bins
        bin_width = 2**self.loss.distance.power / bins
        weights = chunks.weights(self.own_copies(chunks.whole))

        def terms(chunk: ScoredChunk) -> LossDict:
            scaled = chunk.scores / bin_width
            lower = scaled.detach().long().clamp_(max=bins)
            share = (scaled - lower).relu()  # which has no gradient exactly on a node, as in pml
            shares = 1 - share, share
            # The extra node takes what rounding puts beyond the largest distance.
            positives, negatives = (
                soft_histograms(lower, shares, mask, bins + 2)[:, :-1] for mask in chunk.masks
            )
            retrieved = (positives + negatives).cumsum(1)
            precision = positives.cumsum(1) / retrieved.where(retrieved > 0, 1)
            sizes = chunk.masks[0].count_nonzero(1)
            (anchors,) = torch.where(sizes)
            average_precision = (positives * precision).sum(1)[anchors] / sizes[anchors]
            return of_some_anchors((1 - average_precision) * weights[chunk.part.positions[anchors]], anchors)

        return chunks.reduce(terms)


class Histogram(ChunkedLoss):
    """The probability that a random negative pair is more similar than a random positive pair.

    pml takes each unordered pair that occurs in a triplet, once. Here such a pair counts in both orders.
    """

    needs_all_tuples = True
    merges_across_ranks = True

    def compute(self, chunks: Chunks) -> PartialLoss:
        delta, whole = self.loss.delta, chunks.whole
        nodes = round(1 + 2 / delta)
        own_copies = self.own_copies(whole)
        anchor_of = chunks.anchor_of_each_reference(own_copies)
        if whole.indices is None:
            has_positive = _has_positive(whole)
            is_anchor_of_triplet = has_positive[anchor_of] & (anchor_of >= 0)
        else:
            pairs = _in_both_orders(whole.indices, own_copies, anchor_of)
            chunks = replace(
                chunks, local=replace(chunks.local, indices=chunks.local.select_local_tuples(whole, pairs))
            )

        def histograms(chunk: ScoredChunk) -> Tensor:
            positive, negative = (copies.bool() for copies in chunk.copies)
            if whole.indices is None:
                negative = negative & (has_positive[chunk.part.positions, None] | is_anchor_of_triplet)
            # As in pml, a score's bin and the nodes' positions are rounded to float32.
            lower = ((chunk.scores.detach().float() + 1) / delta).long().clamp_(0, nodes - 2)
            shares = (
                ((lower + 1) * delta - 1 - chunk.scores) / delta,
                (chunk.scores + 1 - lower * delta) / delta,
            )
            by_anchor = [soft_histograms(lower, shares, mask, nodes) for mask in (positive, negative)]
            sizes = torch.stack([count(positive), count(negative)])
            return torch.cat([torch.stack(by_anchor).sum(1).double(), sizes[:, None]], 1)

        counts, sizes = chunks.total(histograms, 2, nodes + 1).split(nodes, 1)
        positive_density, negative_density = (counts / at_least_one(sizes.detach())).to(chunks.batch.dtype)
        return mean_of("loss", (negative_density * positive_density.cumsum(0)).sum(), 1)  # of equal values


def _has_positive(whole: Comparison) -> Tensor:
    assert whole.labels is not None and whole.ref_labels is not None
    ordered, labels = whole.ref_labels.sort().values, whole.labels.contiguous()
    class_sizes = torch.searchsorted(ordered, labels, right=True) - torch.searchsorted(ordered, labels)
    return class_sizes > (0 if whole.self_index is None else 1)


def _in_both_orders(tuples: Indices, own_copies: Tensor | None, anchor_of: Tensor) -> Indices:
    """The pairs of the anchors that have a triplet, and the reverse of those whose reference is an anchor."""
    a1, _, a2, _ = pairs = as_pairs(tuples)
    pairs = filter_anchors(pairs, lambda anchors: torch.isin(anchors, a1) & torch.isin(anchors, a2))
    if own_copies is None:
        return pairs
    result: list[Tensor] = []
    for anchors, others in aligned_groups(pairs):
        is_anchor = anchor_of[others] >= 0
        result.append(torch.cat([anchors, anchor_of[others[is_anchor]]]))
        result.append(torch.cat([others, own_copies[anchors[is_anchor]]]))
    return tuple(result)
