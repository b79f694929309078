"""What is made of an anchor's cells. A reduction sees a few at a time, and its partial results merge."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus as torch_softplus

from ..base.autograd import Number
from . import large_tiles
from .grid import column
from .relations import MASKED, Cells, Side

LOG2_E = math.log2(math.e)  # on a CPU, exp2 is twice as fast as exp, and up to ten times where it underflows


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

    def completed(self, result: Partial) -> Partial:
        """From the result over the last of a rank's tiles."""
        return result

    def logits(self, cells: Cells, masked: bool = True) -> tuple[Tensor, Tensor | None]:
        """The logits; and the same again if they may be overwritten, as an `out` argument."""
        logits, spare, gain = cells.scores, cells.scores if cells.is_spare else None, self.gain
        offset: Any = self.offset
        if isinstance(offset, Tensor) and not isinstance(gain, Tensor):
            offset = column(offset, cells.anchors) if offset.ndim else offset
            logits = spare = torch.add(
                offset, logits, alpha=gain, out=torch.empty_like(logits) if spare is None else spare
            )
        elif not isinstance(gain, Tensor) and gain != 1 and offset and spare is None:
            logits = spare = torch.rsub(logits, offset, alpha=-gain)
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

    is_bounded: bool = False  # whether exp z can neither overflow nor vanish, so that no peak is taken out

    def start(self, zeros: Tensor) -> Partial:
        return Partial({"total": zeros + 1}, zeros + MASKED)

    def reduce(self, cells: Cells) -> tuple[Partial, Tensor]:
        logits, spare = self.logits(cells)
        if not self.is_bounded:
            return _exponentials(logits, spare)
        slopes = torch.mul(logits, LOG2_E, out=spare).exp2_()
        return Partial({"total": slopes.sum(1)}), slopes

    def completed(self, result: Partial) -> Partial:
        if result.peak is None:
            total = result.sums["total"]
            is_empty = torch.eq(total, 0, out=torch.empty_like(total))
            total += is_empty
            result.peak = is_empty.mul_(MASKED)
        return result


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
        if large_tiles.is_bound_by_memory(cells.scores) and not isinstance(self.gain, Tensor) and self.gain:
            return self._by_mask(cells, self.gain)
        logits, spare = self.logits(cells)
        terms = torch.clamp(logits, min=0, out=spare)
        total, slopes = terms.sum(1), terms.sign_()
        return Partial({"total": total}, counts={"active": slopes.sum(1)}), slopes

    def _by_mask(self, cells: Cells, gain: float) -> tuple[Partial, Tensor]:
        """No logit is written: the total is linear in the active cells' scores."""
        offset: Any = self.offset
        offset = offset[cells.anchors] if getattr(offset, "ndim", 0) else offset
        edge = offset[:, None] / -gain if getattr(offset, "ndim", 0) else offset / -gain
        active = cells.scores > edge if gain > 0 else cells.scores < edge
        active = active if cells.dropped is None else active.view(torch.uint8) > cells.dropped
        count, summed = large_tiles.summable(active).sum(1), (cells.scores * active).sum(1)
        summed = summed if gain == 1 else summed.mul_(gain)
        total = (
            summed.addcmul_(count, offset) if isinstance(offset, Tensor) else summed.add_(count, alpha=offset)
        )
        return Partial({"total": total}, counts={"active": count}), active


@dataclass
class Softplus(Reduction):
    """sum log(1 + exp z), with each term bent smoothly towards `cap`."""

    cap: float = math.inf
    is_bounded: bool = False  # whether z is far too small for the cap to be lost in its rounding

    def reduce(self, cells: Cells) -> tuple[Partial, Tensor]:
        logits, spare = self.logits(cells)
        is_costly = logits.is_cpu and (logits.numel() > 2**12 or self.cap < math.inf)
        if is_costly and logits.amax().item() < min(80, self.cap - 40):  # one quick exponential serves both
            odds = torch.mul(logits, LOG2_E, out=spare).exp2_()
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


def per_anchor(values: Tensor, like: Tensor) -> Tensor:
    return values if like.ndim == values.ndim else values[..., None]


def _exponentials(logits: Tensor, spare: Tensor | None) -> tuple[Partial, Tensor]:
    if large_tiles.is_bound_by_memory(logits):
        slopes = logits.softmax(1) if logits.is_contiguous() else logits.T.softmax(0).T
        largest, places = slopes.max(1, keepdim=True)
        peak = logits.gather(1, places).sub_(largest.log_())[:, 0]
        return Partial({"total": torch.ones_like(peak)}, peak), slopes
    peak = logits.amax(1)
    slopes = torch.sub(logits, peak[:, None], out=spare)
    slopes = slopes.mul_(LOG2_E).exp2_() if slopes.is_cpu else slopes.exp_()
    return Partial({"total": slopes.sum(1)}, peak), slopes
