"""Differentiable sweeps: what a fused loss is written in."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..eager import needs_grad, refuse_double_backward
from .grid import Grid, Side
from .sweep import Backend, Kind, Sweep, Swept, Wanted

Number = float | Tensor


class Reduced(NamedTuple):
    """One entry for each anchor."""

    value: Tensor
    members: Tensor  # how many cells took part
    active: Tensor | None  # how many hinges were above zero


class Terms(NamedTuple):
    """One sub-loss: the sum of its terms, their number, and the number above zero."""

    total: Tensor
    count: Tensor | int  # type: ignore[assignment]
    nonzero: Tensor | None = None


class Outcome(NamedTuple):
    """A fused loss on some anchors. The pair counts decide whether pml would have returned zero."""

    terms: dict[str, Terms]
    positives: Tensor | int = 0
    negatives: Tensor | int = 0


@dataclass
class Pairs:
    grid: Grid
    backend: Backend

    def positives(self, kind: Kind, scale: Number = 1.0, offset: Number = 0.0, **shape: float) -> Reduced:
        return self._reduce(Sweep(kind, Side.POSITIVES, scale, offset, **shape))

    def negatives(self, kind: Kind, scale: Number = 1.0, offset: Number = 0.0, **shape: float) -> Reduced:
        return self._reduce(Sweep(kind, Side.NEGATIVES, scale, offset, **shape))

    def _reduce(self, sweep: Sweep) -> Reduced:
        grid = self.grid
        if isinstance(sweep.offset, Tensor):
            sweep.offset = sweep.offset.expand(len(grid.anchors))
        # When the references need no gradient, the forward pass yields all of it and they are not kept.
        one_pass = needs_grad(grid.anchors) and not needs_grad(grid.refs)
        wanted = Wanted(one_pass, needs_grad(sweep.scale), needs_grad(sweep.offset), needs_grad(grid.refs))
        value, members, active = _Reduce.apply(
            self, sweep, wanted, grid.anchors, grid.refs, sweep.scale, sweep.offset
        )
        return Reduced(value, self._members(sweep.side) if members is None else members, active)

    def _members(self, side: Side) -> Tensor:
        grid = self.grid
        if grid.classes is None:
            return torch.full((len(grid.anchors),), len(grid.refs), device=grid.anchors.device)
        return grid.classes.positives() if side is Side.POSITIVES else grid.classes.negatives()


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pairs: Pairs, sweep: Sweep, wanted: Wanted, anchors: Tensor, refs: Tensor, *_: Number
    ) -> Any:
        swept = pairs.backend.forward(pairs.grid, sweep, wanted)
        ctx.sweep, ctx.pairs, ctx.kept = sweep, pairs if wanted.backward else None, swept.kept
        # The rows are saved so that autograd notices if they are changed in place.
        rows = (swept.value, anchors, refs) if wanted.backward else ()
        ctx.save_for_backward(swept.direction, swept.moment, swept.slope, *rows)
        return swept.value, swept.members, swept.active

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> Any:
        refuse_double_backward()
        direction, moment, slope, *rows = ctx.saved_tensors
        factor = upstream * ctx.sweep.scale
        to_anchors, to_refs = None if direction is None else direction * factor[:, None], None
        if rows:
            swept = Swept(rows[0], kept=ctx.kept)
            ctx.kept = None  # a second backward computes the tiles again
            with torch.autocast(upstream.device.type, enabled=False):
                to_anchors, to_refs = ctx.pairs.backend.backward(ctx.pairs.grid, ctx.sweep, swept, factor)
        to_scale = None if moment is None else (upstream * moment).sum()
        return None, None, None, to_anchors, to_refs, to_scale, None if slope is None else upstream * slope


def softplus(values: Tensor) -> Tensor:
    """log(1 + exp), without the 2e-9 step that torch's softplus has at 20."""
    return torch.logaddexp(values, values.new_zeros(()))
