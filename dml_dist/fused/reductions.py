"""What is made of an anchor's cells. A reduction sees a few at a time, and its partial results merge."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus as torch_softplus

from ..base.autograd import Number
from .relations import MASKED, Cells, Side

# From so many cells on, a GPU gains by fewer passes more than it loses by more kernels.
BOUND_BY_MEMORY = 2**22


@dataclass
class Partial:
    """For each of some anchors, the result over some of its cells. `sums` are in units of exp(`peak`)."""

    sums: dict[str, Tensor]
    peak: Tensor | None = None
    counts: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Reduction:
    """Of the logits z = gain * score + offset on one side. The gain of negatives is above zero."""

    side: Side
    gain: Number = 1.0  # a number, or 0-dim
    offset: Number = 0.0  # the same, or one for each anchor

    def start(self, zeros: Tensor) -> Partial:
        """The result over no cells."""
        return Partial({"total": zeros})

    def reduce(self, cells: Cells) -> tuple[Partial, Any]:
        """The result over `cells`, and each cell's slope: the derivative of the total in its logit."""
        raise NotImplementedError

    def merge(self, stacked: Partial) -> Partial:
        """Of results over disjoint cells that are stacked along a first axis, as the ranks' are."""
        counts = {name: count.sum(0) for name, count in stacked.counts.items()}
        if stacked.peak is None:
            return Partial({name: sums.sum(0) for name, sums in stacked.sums.items()}, None, counts)
        peak = stacked.peak.amax(0)
        decay = (stacked.peak - peak).exp_()
        return Partial(
            {name: (sums * per_anchor(decay, sums)).sum(0) for name, sums in stacked.sums.items()},
            peak,
            counts,
        )

    def add(self, first: Partial, second: Partial) -> Partial:
        """A running result, with one more tile's."""
        counts = {name: count.long() + second.counts[name].long() for name, count in first.counts.items()}
        if first.peak is None or second.peak is None:
            return Partial(
                {name: sums + second.sums[name] for name, sums in first.sums.items()}, None, counts
            )
        peak = torch.maximum(first.peak, second.peak)
        one, other = (first.peak - peak).exp_(), (second.peak - peak).exp_()
        sums = {
            name: (sums * per_anchor(one, sums)).addcmul_(second.sums[name], per_anchor(other, sums))
            for name, sums in first.sums.items()
        }
        return Partial(sums, peak, counts)

    def logits(self, cells: Cells, masked: bool = True) -> tuple[Tensor, Tensor | None]:
        """The logits; and the same again if they may be overwritten, as an `out` argument."""
        logits, spare, gain = cells.scores, cells.scores if cells.is_spare else None, self.gain
        offset: Any = self.offset
        if isinstance(offset, Tensor) and not isinstance(gain, Tensor):
            offset = column(offset, cells.anchors) if offset.ndim else offset
            logits = spare = torch.add(
                offset, logits, alpha=gain, out=torch.empty_like(logits) if spare is None else spare
            )
        else:
            if isinstance(gain, Tensor) or gain != 1:
                logits = spare = torch.mul(logits, gain, out=spare)
            if isinstance(offset, Tensor) or offset:
                offset = offset[cells.anchors, None] if getattr(offset, "ndim", 0) else offset
                logits = spare = torch.add(logits, offset, out=spare)
        if masked and cells.dropped is not None:
            logits = spare = torch.add(logits, cells.dropped, alpha=MASKED, out=spare)
        return logits, spare


@dataclass
class LogSumExp(Reduction):
    """log sum exp z. Over no cells it is about MASKED: finite, so that a loss's gradient is 0 and not NaN."""

    def start(self, zeros: Tensor) -> Partial:
        return Partial({"total": zeros + 1}, zeros + MASKED)

    def reduce(self, cells: Cells) -> tuple[Partial, Tensor]:
        return _exponentials(*self.logits(cells))


@dataclass
class SelfWeighted(LogSumExp):
    """log sum exp(z * weight), where weight = relu(z / |gain| + gap) carries no gradient. For cosines."""

    gap: float = 0.0

    def reduce(self, cells: Cells) -> tuple[Partial, Tensor]:
        logits, _ = self.logits(cells, masked=False)
        weights = torch.add(logits.new_full((), self.gap), logits, alpha=1 / abs(float(self.gain))).relu_()
        # A weight of 0 would unmask a MASKED score. The 1e-22 changes nothing else.
        exponents = (weights + 1e-22).mul_(logits)
        if cells.dropped is not None:
            exponents.add_(cells.dropped, alpha=MASKED)
        partial, slopes = _exponentials(exponents, exponents)
        return partial, slopes.mul_(weights)


@dataclass
class Sum(Reduction):
    """sum z, over positives."""

    weights: Tensor | None = None  # one for each positive, where they all come at once

    def reduce(self, cells: Cells) -> tuple[Partial, Tensor]:
        logits, _ = self.logits(cells, masked=False)
        if self.weights is not None:
            slopes = self.weights.clone()
        elif cells.dropped is None:
            return Partial({"total": logits.sum(1)}), torch.ones_like(logits)
        else:
            slopes = (1 - cells.dropped).to(logits.dtype)
        return Partial({"total": (logits * slopes).sum(1)}), slopes


@dataclass
class Hinge(Reduction):
    """sum relu z, and how many are above zero."""

    def start(self, zeros: Tensor) -> Partial:
        return Partial({"total": zeros}, counts={"active": zeros})

    def reduce(self, cells: Cells) -> tuple[Partial, Tensor]:
        logits, spare = self.logits(cells)
        terms = torch.clamp(logits, min=0, out=spare)
        total, slopes = terms.sum(1), terms.sign_()
        return Partial({"total": total}, counts={"active": slopes.sum(1)}), slopes


@dataclass
class Softplus(Reduction):
    """sum log(1 + exp z), with each term bent smoothly towards `cap`."""

    cap: float = math.inf
    is_bounded: bool = False  # whether z is far too small for the cap to be lost in its rounding

    def reduce(self, cells: Cells) -> tuple[Partial, Tensor]:
        logits, spare = self.logits(cells)
        if logits.is_cpu and logits.amax() < min(80, self.cap - 40):  # one quick exponential serves both
            odds = torch.mul(logits, math.log2(math.e), out=spare).exp2_()
            terms, slopes = odds.log1p(), odds.div_(odds + 1)
        elif self.cap == math.inf:
            terms, slopes = softplus(logits), logits.sigmoid()
        else:
            logits = logits if self.is_bounded else logits.clamp(max=self.cap + 40)
            excess = logits - self.cap
            terms, slopes = softplus(logits).sub_(softplus(excess)), logits.sigmoid().sub_(excess.sigmoid_())
        return Partial({"total": row_sums(terms)}), slopes


@dataclass
class Largest(Reduction):
    """max z, as the peak, or about MASKED over no cells. It has no gradient."""

    def start(self, zeros: Tensor) -> Partial:
        return Partial({}, zeros + MASKED)

    def reduce(self, cells: Cells) -> tuple[Partial, None]:
        return Partial({}, self.logits(cells)[0].amax(1)), None


def softplus(values: Tensor) -> Tensor:
    """log(1 + exp), without the 2e-9 step that torch's softplus has at 20 by default."""
    return torch_softplus(values, threshold=40)


def row_sums(cells: Tensor) -> Tensor:
    return cells[:, 0] if cells.shape[1] == 1 else cells.sum(1)


def column(values: Tensor, anchors: slice) -> Tensor:
    return (values if anchors.stop - anchors.start == values.shape[0] else values[anchors]).unsqueeze(1)


def per_anchor(values: Tensor, like: Tensor) -> Tensor:
    return values if like.ndim == values.ndim else values[..., None]


def _exponentials(logits: Tensor, spare: Tensor | None) -> tuple[Partial, Tensor]:
    peak = logits.amax(1)
    if not logits.is_cpu and logits.numel() >= BOUND_BY_MEMORY:
        slopes = logits.softmax(1) if logits.is_contiguous() else logits.T.softmax(0).T
        return Partial({"total": torch.ones_like(peak)}, peak.sub_(slopes.amax(1).log_())), slopes
    slopes = torch.sub(logits, peak[:, None], out=spare)
    # On a CPU, exp2 is twice as fast as exp, and up to ten times as fast where it underflows.
    slopes = slopes.mul_(math.log2(math.e)).exp2_() if slopes.is_cpu else slopes.exp_()
    return Partial({"total": slopes.sum(1)}, peak), slopes
