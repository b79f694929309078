"""The cross-entropies of Matryoshka InfoNCE (Kusupati et al., 2022), one chunk of anchors at a time.

A width's dot products are those of the previous width plus those of the further columns. So all the widths
together cost the matrix products of the widest alone.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number
from ..base.chunked import PartialLoss, chunk_budget, sum_over_chunks
from ..base.tensors import split_range
from ..fused.masks import MaskedScores, PairType, Relation, greater_mask
from ..fused.operations import MIN_NORM, dot_products
from ..fused.reductions import logsumexp, softplus


class AtWidth(NamedTuple):
    """What is known of each anchor at one width, before it meets the candidates."""

    width: int
    right: Tensor  # its score with the right answer
    limits: Tensor | None  # the highest score that a wrong answer may have and still count
    queued: Tensor | None  # the log-sum-exp of its logits with the queue


class Segments(NamedTuple):
    """Rows, split along their columns at the Matryoshka widths."""

    columns: tuple[Tensor, ...]  # those that each width adds to the one before
    inverse_norms: Tensor  # (widths, rows)


def sum_over_widths(
    anchors: Tensor,
    candidates: Tensor,
    relation: Relation,
    widths: Sequence[AtWidth],
    scale: Number,
    *,
    normalize: bool,
    other_ranks_add: bool,
) -> Number:
    """The sum of the cross-entropies over the anchors and over the ascending `widths`."""
    inputs = _segments(anchors, widths, normalize), _segments(candidates, widths, normalize), widths, scale
    numel_per_anchor = max(1, len(candidates) * len(widths))
    chunks = split_range(len(anchors), max(1, 4 * chunk_budget(anchors) // numel_per_anchor))
    function = partial(_sum_for_chunk, relation)
    partial_loss = sum_over_chunks(function, chunks, inputs, name="InfoNCE", other_ranks_add=other_ranks_add)
    return partial_loss.sums.get("loss", 0)


def _segments(rows: Tensor, widths: Sequence[AtWidth], normalize: bool) -> Segments:
    edges = [0, *(each.width for each in widths), rows.shape[1]]
    columns = rows.split([stop - start for start, stop in pairwise(edges)], dim=1)[:-1]
    if not normalize:
        return Segments(columns, rows.new_ones(len(widths), len(rows)))
    squared_norms = torch.stack([(segment * segment).sum(1) for segment in columns]).cumsum(0)
    return Segments(columns, squared_norms.clamp(min=MIN_NORM**2).rsqrt())


def _sum_for_chunk(
    relation: Relation, rows: slice, inputs: tuple[Segments, Segments, Sequence[AtWidth], Number]
) -> PartialLoss:
    anchors, candidates, widths, scale = inputs
    segments = zip(anchors.columns, candidates.columns, strict=True)
    products = list(accumulate(dot_products(left[rows], right) for left, right in segments))
    not_negative = relation.excluded(PairType.NEGATIVES, rows, slice(0, products[0].shape[1]), products[0])
    total: Number = 0
    for number, (_, right, limits, queued) in enumerate(widths):
        # The anchors are normalised together with the temperature, which saves a pass over the matrix.
        inverse_norms = anchors.inverse_norms[number, rows, None]
        masked = MaskedScores(products[number] * candidates.inverse_norms[number], not_negative)
        if limits is not None:
            masked = masked.without(greater_mask(masked.scores * inverse_norms, limits[rows, None]))
        wrong = logsumexp(masked.logits(inverse_norms * scale))
        if queued is not None:
            wrong = torch.logaddexp(wrong, queued[rows])
        total = total + softplus(wrong - scale * right[rows]).sum()
    return PartialLoss({"loss": total})
