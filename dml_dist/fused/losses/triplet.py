"""All triplets, or those whose gap lies in a window, without listing them.

A triplet's gap is its positive's score less its negative's, and it is violated if that is below the margin.
With an anchor's positives sorted, binary searches tell which run of them a negative violates, and a histogram
of the answers tells how many negatives violate each positive. The loss is linear in the scores, with those
counts as weights.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...base.autograd import GradientSums, Number
from ..grid import Layout, spans
from ..pairs import Outcome, Pairs, Terms
from ..reductions import Partial, Reduction, Sum
from ..relations import MASKED, Band, Cells, Labels, Side

Window = tuple[float, float]  # low < gap <= high
ANY_GAP = -math.inf, math.inf
FEW_POSITIVES = 24  # up to so many, a CPU compares with each faster than it searches among them


@dataclass
class Violations(Reduction):
    """The negatives' scores, each times the number of `positives` (ascending) that it violates."""

    positives: Any = None
    margin: Number = 0.0
    window: Window = ANY_GAP

    def reduce(self, cells: Cells) -> tuple[Partial, Tensor]:
        scores, positives = self.logits(cells)[0].contiguous(), self.positives[cells.anchors]
        if self.window == ANY_GAP and scores.is_cpu and positives.shape[1] <= FEW_POSITIVES:
            return self._one_by_one(scores, positives - self.margin)
        low, high = self.window
        ends, counts = torch.searchsorted(positives - self.margin, scores), {}
        if high < math.inf:
            chosen = torch.searchsorted(positives - high, scores, right=True)
            ends, counts["chosen"] = torch.minimum(ends, chosen), chosen.sum(1)
        ones = ends.new_ones(()).expand_as(ends)
        counts["ends"] = ends.new_zeros(len(ends), positives.shape[1] + 1).scatter_add_(1, ends, ones)
        if low > -math.inf:
            starts = torch.searchsorted(positives - low, scores, right=True)
            counts["passed over"] = (starts if high == math.inf else torch.minimum(starts, chosen)).sum(1)
            starts.clamp_(max=ends)
            counts["ends"].scatter_add_(1, starts, -ones)
            ends -= starts
        slopes = ends.to(scores.dtype)
        return Partial({"total": torch.linalg.vecdot(slopes, scores)}, counts=counts), slopes

    def _one_by_one(self, scores: Tensor, limits: Tensor) -> tuple[Partial, Tensor]:
        slopes, violated, violators = torch.zeros_like(scores), torch.empty_like(scores), []
        for limit in limits.split(1, dim=1):
            slopes += torch.gt(scores, limit, out=violated)
            violators.append(violated.sum(1))
        counts = {"violators": torch.stack(violators, 1).long()}
        return Partial({"total": torch.linalg.vecdot(slopes, scores)}, counts=counts), slopes


def triplet_margin(pairs: Pairs, margin: Number, window: Window = ANY_GAP) -> Outcome:
    """The positives of a block of anchors are held at once, so large classes make several blocks."""
    grid, relation = pairs.walk.grid, pairs.walk.relation
    height = grid.shape[0]
    if len(grid.tiles) > 1 and not relation.lists_positives:
        assert isinstance(relation, Labels)
        height = max(1, grid.sizes.cells // 2 // max(1, int(relation.matches(grid).max())))
        pairs = _part(pairs, slice(0, grid.shape[0])) if height >= grid.shape[0] else pairs
    if height >= grid.shape[0]:
        return _outcome(pairs, margin, window)
    sums, counts = GradientSums([pairs.anchors, pairs.refs, margin]), []
    pairs = replace(pairs, anchors=sums.leaves[0], refs=sums.leaves[1])
    for rows in spans(grid.shape[0], height):
        terms, *sides = _outcome(_part(pairs, rows), sums.leaves[2], window)
        sums.add({"loss": terms["loss"].total.sum()})
        counts.append([*terms["loss"][1:], *(members() for members in sides)])
    size, nonzero, positives, negatives = (torch.cat(numbers) for numbers in zip(*counts, strict=True))
    total: Any = sums.totals()["loss"]
    return Outcome({"loss": Terms(total, size, nonzero)}, lambda: positives, lambda: negatives)


def _outcome(pairs: Pairs, margin: Number, window: Window) -> Outcome:
    with torch.no_grad():
        ((_, cells),) = pairs.walk.cells(Side.POSITIVES, pairs.band)
        scores = cells.scores * pairs.score.sign
        scores = scores if cells.dropped is None else scores.add_(cells.dropped, alpha=-MASKED)
        ascending, order = scores.sort(1)
    limit = margin.detach() if isinstance(margin, Tensor) else margin
    (negatives,) = pairs.reduce(Violations(Side.NEGATIVES, positives=ascending, margin=limit, window=window))
    if (violators := negatives.counts.get("violators")) is None:
        running = negatives.counts["ends"].cumsum(1)
        violators = running[:, -1:] - running[:, :-1]
    weights = torch.empty_like(scores).scatter_(1, order, violators.to(scores.dtype))
    (positives,) = pairs.reduce(Sum(Side.POSITIVES, weights=weights))
    violated, chosen = violators.sum(1), negatives.counts.get("chosen")
    if chosen is None:
        chosen = _whole(positives.members()) * _whole(negatives.members())
    if "passed over" in negatives.counts:
        chosen = chosen - negatives.counts["passed over"]
    total = negatives.value - positives.value + margin * violated.to(scores.dtype)
    return Outcome({"loss": Terms(total, chosen, violated)}, positives.members, negatives.members)


def _whole(count: Any) -> Any:
    return count.long() if isinstance(count, Tensor) else count


def _part(pairs: Pairs, rows: slice) -> Pairs:
    relation, own, band = pairs.relation, pairs.own, pairs.band
    assert isinstance(relation, Labels)
    part = replace(
        pairs,
        anchors=pairs.anchors[rows],
        relation=Labels(relation.labels[rows], relation.ref_labels),
        layout=Layout.ROWS,
        own=own + rows.start if isinstance(own, int) else None if own is None else own[rows],
        band=None,
        must_list=True,
    )
    if band is None:
        return part
    judge = replace(part, score=band.judge.grid.score).walk
    limits: Any = band.positives_below, band.negatives_above
    return replace(part, band=Band(judge, *(limit[rows] for limit in limits)))
