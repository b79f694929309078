"""Sweeps in plain PyTorch, one tile at a time and in place."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .grid import NOTHING, Grid, Tile
from .sweep import SOFTPLUS_CAP, Kind, Sweep, Swept, Wanted


def forward(grid: Grid, sweep: Sweep, wanted: Wanted) -> Swept:
    def counters(needed: bool, dtype: torch.dtype | None = None) -> Tensor | None:
        return grid.anchors.new_zeros(len(grid.anchors), dtype=dtype) if needed else None

    out = Swept(
        value=grid.anchors.new_zeros(len(grid.anchors)),
        members=counters(grid.band is not None, torch.int64),
        active=counters(sweep.kind is Kind.HINGE, torch.int64),
        direction=torch.zeros_like(grid.anchors) if wanted.anchors else None,
        moment=counters(wanted.scale),
        slope=counters(wanted.offset),
        kept=[] if wanted.backward and len(grid.anchors) <= grid.kept_rows else None,
    )
    derivatives = [sums for sums in (out.direction, out.moment, out.slope) if sums is not None]
    peak = torch.full_like(out.value, NOTHING)
    for tile in grid.tiles(sweep.side):
        rows, new_peak = tile.rows, None
        if out.members is not None:
            out.members[rows] += tile.members()
        logits = _logits(tile, sweep, keep_closeness=wanted.scale or grid.metric.euclidean)
        if sweep.kind.exponential:
            exponents, weight = _exponents(tile, sweep, logits)
            new_peak = torch.maximum(peak[rows], exponents.amax(1))
            decay = (peak[rows] - new_peak).exp_()
            for sums in (out.value, *derivatives):
                _per_anchor(sums[rows]).mul_(decay[:, None])
            peak[rows] = new_peak
            slopes = _exp_(exponents.sub_(new_peak[:, None]))
            out.value[rows] += slopes.sum(1)
            slopes = slopes if weight is None else slopes.mul_(weight)
        else:
            sums, slopes = _sums_and_slopes(tile, sweep, logits)
            out.value[rows] += sums
        if out.active is not None:
            out.active[rows] += slopes.sum(1).long()
        if out.slope is not None:
            out.slope[rows] += slopes.sum(1)
        if out.moment is not None:
            out.moment[rows] += torch.linalg.vecdot(slopes, tile.closeness)
        if out.direction is not None:
            grid.push(tile, slopes, out.direction, None)
        if out.kept is not None:
            out.kept.append((replace(tile, dropped=None), slopes, new_peak))
    return finish_logsumexp(out, peak) if sweep.kind.exponential else out


def finish_logsumexp(out: Swept, peak: Tensor) -> Swept:
    """Turn sums of exp(cell - peak) into a log-sum-exp and its derivatives."""
    total = out.value.clamp(min=1)  # the peak's own term is 1, so this changes only anchors without cells
    for sums in (out.direction, out.moment, out.slope):
        if sums is not None:
            _per_anchor(sums).div_(total[:, None])
    out.value = total.log_().add_(peak)
    return out


def backward(grid: Grid, sweep: Sweep, swept: Swept, factor: Tensor) -> tuple[Tensor, Tensor]:
    to_anchors, to_refs = torch.zeros_like(grid.anchors), torch.zeros_like(grid.refs)
    for tile, weights in _weights(grid, sweep, swept, factor[:, None]):
        grid.push(tile, weights, to_anchors, to_refs)
    return to_anchors, to_refs


def _weights(grid: Grid, sweep: Sweep, swept: Swept, factor: Tensor) -> Iterator[tuple[Tile, Tensor]]:
    if swept.kept is not None:
        for tile, slopes, peak in swept.kept:
            decay = 1 if peak is None else (peak - swept.value[tile.rows]).exp_()[:, None]
            yield tile, slopes * (factor[tile.rows] * decay)
        return
    for tile in grid.tiles(sweep.side):
        logits = _logits(tile, sweep, keep_closeness=grid.metric.euclidean)
        if sweep.kind.exponential:
            exponents, weight = _exponents(tile, sweep, logits)
            slopes = _exp_(exponents.sub_(swept.value[tile.rows, None]))
            slopes = slopes if weight is None else slopes.mul_(weight)
        else:
            _, slopes = _sums_and_slopes(tile, sweep, logits)
        yield tile, slopes.mul_(factor[tile.rows])


def _logits(tile: Tile, sweep: Sweep, keep_closeness: bool) -> Tensor:
    logits = tile.closeness * sweep.scale if keep_closeness else tile.closeness.mul_(sweep.scale)
    if isinstance(sweep.offset, Tensor):
        return logits.add_(sweep.offset[tile.rows, None])
    return logits.add_(sweep.offset) if sweep.offset else logits


def _exponents(tile: Tile, sweep: Sweep, logits: Tensor) -> tuple[Tensor, Tensor | None]:
    if sweep.kind is Kind.LOGSUMEXP:
        return tile.masked(logits), None
    weight = (logits / sweep.gamma).add_(sweep.gap).relu_()
    return tile.masked(logits.mul_(weight)), weight


def _sums_and_slopes(tile: Tile, sweep: Sweep, logits: Tensor) -> tuple[Tensor, Tensor]:
    if sweep.kind is Kind.SUM:
        kept = torch.ones_like(logits) if tile.dropped is None else 1 - tile.dropped
        return logits.mul_(kept).sum(1), kept
    logits = tile.masked(logits)
    if sweep.kind is Kind.HINGE:
        return logits.relu_().sum(1), logits.sign_()
    terms = _exp_(logits.abs().neg_()).log1p_().add_(logits.relu())
    headroom = SOFTPLUS_CAP - terms
    slopes = logits.sigmoid_().mul_(headroom.sigmoid())
    return terms.clamp_(max=SOFTPLUS_CAP).sub_(_exp_(headroom.abs_().neg_()).log1p_()).sum(1), slopes


def _exp_(cells: Tensor) -> Tensor:
    # On a CPU, exp2 is twice as fast as exp, and up to ten times as fast where it underflows.
    return cells.mul_(math.log2(math.e)).exp2_()


def _per_anchor(sums: Tensor) -> Tensor:
    return sums if sums.ndim == 2 else sums[:, None]
