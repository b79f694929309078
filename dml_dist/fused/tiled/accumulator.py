"""One reduction on its way over the tiles: its running sums, and what backward will need."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.autograd import needs_grad
from ..masked_scores import MaskedScores
from ..reductions import LOG2_E, Reduction, TileResult
from ..score_matrix import ScoreFilter


@dataclass
class RunningSums:
    """Over the cells seen so far, for each of some anchors. A field is None if it does not apply.

    A cell's slope is the derivative of its term in its logit. If there is a peak, the next four fields are in
    units of 2**peak, so that a log-sum-exp cannot overflow.
    """

    running_max: Tensor | None = None
    total: Tensor | None = None  # of the terms
    grad_bias: Tensor | None = None  # of the slopes, which gives the offset's gradient
    grad_scale: Tensor | None = None  # of slope * score, which gives the gain's gradient
    grad_anchor: Tensor | None = None  # (anchors, width): of slope * the score's gradient in the anchor
    counts: Tensor | None = None  # the reduction's own
    excluded: Tensor | None = None  # the number of cells that a mask has left out

    @classmethod
    def concatenated(cls, runs: Sequence["RunningSums"]) -> "RunningSums":
        if len(runs) == 1:
            return runs[0]
        names = [each.name for each in fields(cls) if getattr(runs[0], each.name) is not None]
        return cls(**{name: torch.cat([getattr(run, name) for run in runs]) for name in names})

    def update_max(self, tile_max: Tensor) -> Tensor | None:
        """Returns the factor that takes a tile's sums to the new unit, unless that tile is the first."""
        if self.running_max is None:
            self.running_max = tile_max
            return None
        earlier = self.running_max
        self.running_max = torch.maximum(earlier, tile_max)
        if self.total is None:  # a maximum has no sums
            return None
        decay = (earlier - self.running_max).exp2_()
        for sums in (self.total, self.grad_bias, self.grad_scale):
            if sums is not None:
                sums.mul_(decay)
        if self.grad_anchor is not None:
            self.grad_anchor.mul_(decay.unsqueeze(1))
        return (tile_max - self.running_max).exp2_()


class SavedWeights(NamedTuple):
    """A tile's pair weights, laid out like the tile. If there is a peak, they are in units of 2**peak."""

    weights: Tensor
    running_max: Tensor | None


class Accumulator:
    """Nothing here has a graph."""

    sums: RunningSums  # of all the anchors, once `finish` has been called

    def __init__(self, reduction: Reduction, score_filter: ScoreFilter | None, with_grad_bias: bool) -> None:
        self.reduction = reduction.detach()
        self.score_filter = score_filter
        self.needs_grad_bias = with_grad_bias or needs_grad(reduction.bias)
        self.needs_grad_scale = needs_grad(reduction.scale)
        self.runs: dict[int, RunningSums] = {}  # by their first anchor
        self.kept: dict[tuple[int, int], SavedWeights] = {}  # by the tile's number and its first anchor

    def add(self, anchors: slice, cells: MaskedScores, result: TileResult) -> Tensor | None:
        """Take in the `result` over some more cells of those anchors.

        Returns the factor that takes its slopes to the unit of the sums, if they need one.
        """
        sums = self.runs.setdefault(anchors.start, RunningSums())
        factor = None if result.running_max is None else sums.update_max(result.running_max)
        if result.total is not None:
            sums.total = _plus(sums.total, result.total, factor)
        if result.grad_logits is not None and self.needs_grad_bias:
            sums.grad_bias = _plus(sums.grad_bias, result.grad_logits.sum(1), factor)
        if result.grad_logits is not None and self.needs_grad_scale:
            sums.grad_scale = _plus(sums.grad_scale, (result.grad_logits * cells.scores).sum(1), factor)
        if result.counts is not None:
            sums.counts = _plus(sums.counts, result.counts.long())
        if cells.excluded is not None:
            sums.excluded = _plus(sums.excluded, cells.excluded_per_anchor.long())
        return factor

    def add_grad_anchor(self, anchors: slice, grad_anchor: Tensor, factor: Tensor | None) -> None:
        sums = self.runs[anchors.start]
        sums.grad_anchor = _plus(
            sums.grad_anchor, grad_anchor, None if factor is None else factor.unsqueeze(1)
        )

    def finalize(self) -> None:
        self.sums = RunningSums.concatenated([self.runs[start] for start in sorted(self.runs)])
        self.runs = {}

    def value(self) -> Tensor:
        running_max, total = self.sums.running_max, self.sums.total
        if total is None:  # a maximum
            assert running_max is not None
            return running_max
        return (
            total.detach() if running_max is None else torch.add(total.log(), running_max, alpha=1 / LOG2_E)
        )

    def per_total(self, values: Tensor) -> Tensor:
        """`values` times the derivative of the value in the total."""
        return (
            values if self.sums.running_max is None or self.sums.total is None else values / self.sums.total
        )


@dataclass
class Upstream:
    """The gradients that have reached a walk's results in one backward."""

    # For each sweep, (anchors,): the factor that turns a cell's slope into its score's gradient.
    factors: dict[Accumulator, Tensor] = field(default_factory=dict)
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
