"""The state of one reduction while the tiles are visited: running sums, and what backward needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    @classmethod
    def concatenated(cls, parts: Sequence["RunningSums"]) -> "RunningSums":
        if len(parts) == 1:
            return parts[0]
        return cls(**{name: torch.cat([getattr(part, name) for part in parts]) for name in parts[0].tensors})

    def of_no_pairs(self, size: int) -> "RunningSums":
        """The same fields for `size` anchors, before any tile."""
        zeros = {name: each.new_zeros(size, *each.shape[1:]) for name, each in self.tensors.items()}
        if self.running_max is not None:
            zeros["running_max"].fill_(-torch.inf)
        return RunningSums(**zeros)

    def add(self, anchors: slice, tile: "RunningSums") -> None:
        """Adds, in place, the sums that one tile gives `anchors`."""
        more = tile.tensors
        if self.running_max is not None:
            earlier, tile_max = narrow_rows(self.running_max, anchors), more.pop("running_max")
            new_max = torch.maximum(earlier, tile_max)
            decay, factor = (earlier - new_max).exp2_(), (tile_max - new_max).exp2_()
            earlier.copy_(new_max)
        for name, values in more.items():
            sums = narrow_rows(getattr(self, name), anchors)
            if self.running_max is None or not sums.is_floating_point():
                sums.add_(values)
            else:
                shape = (-1, 1)[: sums.ndim]
                sums.mul_(decay.view(shape)).addcmul_(values, factor.view(shape))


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
        self.parts: list[RunningSums] = []  # of consecutive ranges of the anchors
        self.saved_weights: dict[int, list[PairWeights]] = {}  # by tile number

    def sums_of_tile(self, masked: MaskedScores, result: TileResult) -> RunningSums:
        sums = RunningSums(result.running_max, result.total)
        if result.grad_logits is not None and self.needs_grad_bias:
            sums.grad_bias = result.grad_logits.sum(1)
        if result.grad_logits is not None and self.needs_grad_scale:
            sums.grad_scale = (result.grad_logits * masked.scores).sum(1)
        if result.counts is not None:
            sums.counts = result.counts.long()
        if masked.excluded is not None:
            sums.excluded = masked.excluded_per_anchor.long()
        return sums

    def finalize(self) -> None:
        self.sums = RunningSums.concatenated(self.parts)
        self.parts = []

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
