"""One reduction on its way over the tiles: its running sums, and what backward will need."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.autograd import needs_grad
from ..masked_scores import Cells
from ..reductions import LOG2_E, Reduction, TileResult
from ..score_matrix import Band


@dataclass
class Sums:
    """Over the cells seen so far, for each of some anchors. A field is None if it does not apply.

    A cell's slope is the derivative of its term in its logit. If there is a peak, the next four fields are in
    units of 2**peak, so that a log-sum-exp cannot overflow.
    """

    peak: Tensor | None = None
    total: Tensor | None = None  # of the terms
    slope: Tensor | None = None  # of the slopes, which gives the offset's gradient
    moment: Tensor | None = None  # of slope * score, which gives the gain's gradient
    direction: Tensor | None = None  # (anchors, width): of slope * the score's gradient in the anchor
    counts: Tensor | None = None  # the reduction's own
    dropped: Tensor | None = None  # the number of cells that a mask has left out

    @classmethod
    def concatenated(cls, runs: Sequence["Sums"]) -> "Sums":
        if len(runs) == 1:
            return runs[0]
        names = [each.name for each in fields(cls) if getattr(runs[0], each.name) is not None]
        return cls(**{name: torch.cat([getattr(run, name) for run in runs]) for name in names})

    def raise_peak(self, tile_peak: Tensor) -> Tensor | None:
        """Returns the factor that takes a tile's sums to the new unit, unless that tile is the first."""
        if self.peak is None:
            self.peak = tile_peak
            return None
        earlier = self.peak
        self.peak = torch.maximum(earlier, tile_peak)
        if self.total is None:  # a maximum has no sums
            return None
        decay = (earlier - self.peak).exp2_()
        for sums in (self.total, self.slope, self.moment):
            if sums is not None:
                sums.mul_(decay)
        if self.direction is not None:
            self.direction.mul_(decay.unsqueeze(1))
        return (tile_peak - self.peak).exp2_()


class Kept(NamedTuple):
    """A tile's pair weights, laid out like the tile. If there is a peak, they are in units of 2**peak."""

    weights: Tensor
    peak: Tensor | None


class Sweep:
    """Nothing here has a graph."""

    sums: Sums  # of all the anchors, once `finish` has been called

    def __init__(self, reduction: Reduction, band: Band | None, with_slope: bool) -> None:
        self.reduction = reduction.detach()
        self.band = band
        self.wants_slope = with_slope or needs_grad(reduction.offset)
        self.wants_moment = needs_grad(reduction.gain)
        self.runs: dict[int, Sums] = {}  # by their first anchor
        self.kept: dict[tuple[int, int], Kept] = {}  # by the tile's number and its first anchor

    def add(self, anchors: slice, cells: Cells, result: TileResult) -> Tensor | None:
        """Take in the `result` over some more cells of those anchors.

        Returns the factor that takes its slopes to the unit of the sums, if they need one.
        """
        sums = self.runs.setdefault(anchors.start, Sums())
        factor = None if result.peak is None else sums.raise_peak(result.peak)
        if result.total is not None:
            sums.total = _plus(sums.total, result.total, factor)
        if result.slopes is not None and self.wants_slope:
            sums.slope = _plus(sums.slope, result.slopes.sum(1), factor)
        if result.slopes is not None and self.wants_moment:
            sums.moment = _plus(sums.moment, (result.slopes * cells.scores).sum(1), factor)
        if result.counts is not None:
            sums.counts = _plus(sums.counts, result.counts.long())
        if cells.dropped is not None:
            sums.dropped = _plus(sums.dropped, cells.dropped_per_anchor.long())
        return factor

    def add_direction(self, anchors: slice, direction: Tensor, factor: Tensor | None) -> None:
        sums = self.runs[anchors.start]
        sums.direction = _plus(sums.direction, direction, None if factor is None else factor.unsqueeze(1))

    def finish(self) -> None:
        self.sums = Sums.concatenated([self.runs[start] for start in sorted(self.runs)])
        self.runs = {}

    def value(self) -> Tensor:
        peak, total = self.sums.peak, self.sums.total
        if total is None:  # a maximum
            assert peak is not None
            return peak
        return total.detach() if peak is None else torch.add(total.log(), peak, alpha=1 / LOG2_E)

    def per_total(self, values: Tensor) -> Tensor:
        """`values` times the derivative of the value in the total."""
        return values if self.sums.peak is None or self.sums.total is None else values / self.sums.total


@dataclass
class Upstream:
    """The gradients that have reached a walk's results in one backward."""

    # For each sweep, (anchors,): the factor that turns a cell's slope into its score's gradient.
    factors: dict[Sweep, Tensor] = field(default_factory=dict)
    of_positives: Tensor | None = None  # the gradient of the indexed positives' scores

    def take(self) -> "Upstream":
        taken = Upstream(self.factors, self.of_positives)
        self.factors = {}
        self.of_positives = None
        return taken


def _plus(sums: Tensor | None, more: Tensor, factor: Tensor | None = None) -> Tensor:
    if sums is None:
        return more
    return sums.add_(more) if factor is None else sums.addcmul_(more, factor)
