"""The state of one reduction while the tiles are visited: running sums, and what backward needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.autograd import needs_grad
from ...base.tensors import narrow_rows
from ..masks import MaskedScores
from ..reductions import LOG2_E, Reduction, TileResult
from ..score_matrix import ScoreFilter


@dataclass
class RunningSums:
    """Per-anchor sums over the pairs seen so far. A field that does not apply is None.

    For a log-sum-exp, `total` and the three gradients are divided by 2**running_max, so that they cannot
    overflow. Below, w is the derivative of a pair's term with respect to its logit.
    """

    running_max: Tensor | None = None
    total: Tensor | None = None  # sum of the terms
    grad_bias: Tensor | None = None  # sum of w
    grad_scale: Tensor | None = None  # sum of w * score
    grad_anchor: Tensor | None = None  # (anchors, width): sum of w * d score / d anchor
    counts: Tensor | None = None  # see Reduction.with_counts
    excluded: Tensor | None = None  # the number of masked pairs

    @classmethod
    def concatenated(cls, blocks: Sequence["RunningSums"]) -> "RunningSums":
        if len(blocks) == 1:
            return blocks[0]
        names = [each.name for each in fields(cls) if getattr(blocks[0], each.name) is not None]
        return cls(**{name: torch.cat([getattr(block, name) for block in blocks]) for name in names})

    def update_max(self, tile_max: Tensor) -> Tensor | None:
        """Rescales the sums to a new maximum. Returns the factor for the tile's own sums, if any."""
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


class PairWeights(NamedTuple):
    """The pair weights of one view of a tile, without their per-anchor factor, in the tile's orientation."""

    weights: Tensor
    tile_max: Tensor | None  # for a log-sum-exp: the weights are divided by 2**tile_max
    anchors: slice
    mirrored: bool

    def factor(self, upstream_factors: Tensor, running_max: Tensor | None) -> Tensor:
        """The per-anchor factor, shaped to broadcast with `weights`. The arguments cover all anchors."""
        factor = narrow_rows(upstream_factors, self.anchors)
        if self.tile_max is not None and running_max is not None and self.tile_max is not running_max:
            factor = (self.tile_max - narrow_rows(running_max, self.anchors)).exp2_().mul_(factor)
        return factor if self.mirrored else factor.unsqueeze(1)


class Accumulator:
    """Accumulates one reduction over tiles, outside autograd."""

    sums: RunningSums  # for all anchors; set by `finalize`

    def __init__(self, reduction: Reduction, score_filter: ScoreFilter | None, with_grad_bias: bool) -> None:
        self.reduction = reduction.detach()
        self.score_filter = score_filter
        self.needs_grad_bias = with_grad_bias or needs_grad(reduction.bias)
        self.needs_grad_scale = needs_grad(reduction.scale)
        self.blocks: dict[int, RunningSums] = {}  # for each block of anchors, by its first index
        self.saved_weights: dict[int, list[PairWeights]] = {}  # by tile number

    def add(self, anchors: slice, masked: MaskedScores, result: TileResult) -> Tensor | None:
        """Adds the `result` of one tile to the sums of `anchors`.

        Returns the factor that rescales the tile's `grad_logits` to the new maximum, if they need one.
        """
        sums = self.blocks.setdefault(anchors.start, RunningSums())
        factor = None if result.running_max is None else sums.update_max(result.running_max)
        if result.total is not None:
            sums.total = _plus(sums.total, result.total, factor)
        if result.grad_logits is not None and self.needs_grad_bias:
            sums.grad_bias = _plus(sums.grad_bias, result.grad_logits.sum(1), factor)
        if result.grad_logits is not None and self.needs_grad_scale:
            sums.grad_scale = _plus(sums.grad_scale, (result.grad_logits * masked.scores).sum(1), factor)
        if result.counts is not None:
            sums.counts = _plus(sums.counts, result.counts.long())
        if masked.excluded is not None:
            sums.excluded = _plus(sums.excluded, masked.excluded_per_anchor.long())
        return factor

    def add_grad_anchor(self, anchors: slice, grad_anchor: Tensor, factor: Tensor | None) -> None:
        sums = self.blocks[anchors.start]
        column = None if factor is None else factor.unsqueeze(1)
        sums.grad_anchor = _plus(sums.grad_anchor, grad_anchor, column)

    def finalize(self) -> None:
        self.sums = RunningSums.concatenated([self.blocks[start] for start in sorted(self.blocks)])
        self.blocks = {}

    def value(self) -> Tensor:
        running_max, total = self.sums.running_max, self.sums.total
        if total is None:  # a maximum
            assert running_max is not None
            return running_max
        if running_max is None:
            return total.detach()
        return torch.add(total.log(), running_max, alpha=1 / LOG2_E)

    def per_total(self, values: Tensor) -> Tensor:
        """`values` times d value / d total: 1 / total for a log-sum-exp, and 1 for a sum."""
        if self.sums.running_max is None or self.sums.total is None:
            return values
        return values / self.sums.total


@dataclass
class Upstream:
    """The upstream gradients of one backward pass, collected from the autograd nodes."""

    # For each reduction, (anchors,): the factor that turns its `grad_logits` into gradients of the scores.
    factors: dict[Accumulator, Tensor] = field(default_factory=dict)
    grad_positives: Tensor | None = None  # the gradient of the indexed positives' scores

    def take(self) -> "Upstream":
        taken = Upstream(self.factors, self.grad_positives)
        self.factors = {}
        self.grad_positives = None
        return taken


def _plus(sums: Tensor | None, more: Tensor, factor: Tensor | None = None) -> Tensor:
    if sums is None:
        return more
    return sums.add_(more) if factor is None else sums.addcmul_(more, factor)
