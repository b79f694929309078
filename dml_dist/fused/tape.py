"""The autograd nodes of a walk: one for each call of `reduce`, and one for the rows behind them all."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..base.autograd import refuse_double_backward, without_autocast
from .grid import Grid, spans
from .merging import Peers
from .reductions import Partial
from .walk import Walk


def value_of(result: Partial) -> Any:
    if result.peak is None or "total" not in result.sums:
        return result.sums.get("total", result.peak)
    return result.sums["total"].log().add_(result.peak)


@dataclass
class Tape:
    """Backward reaches each reduction first, which leaves its factors here, and the rows last.

    So all the reductions of a loss, however they depend on each other, share the products of one walk.
    """

    grid: Grid
    walk: Walk | None  # None if forward has found the directions
    wanted: tuple[bool, bool]
    factors: dict[int, tuple[Any, Tensor]] = field(default_factory=dict)


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sharing: tuple[Peers | None, int], tape: Tape, *arguments: Any) -> Any:
        ctx.tape, (ctx.sweeps, local, merged, ctx.directions, _, *numbers) = tape, arguments
        ctx.dims = [getattr(number, "ndim", 0) for number in numbers]
        ctx.sums = [
            {k: v for k, v in one.sums.items() if k != "total" or one.peak is not None} for one in merged
        ]
        ctx.boosts = [None] * len(merged)
        peers, shared = sharing
        if peers is not None:
            # Each rank counts a share of a shared anchor's term, and is the only one to reach its own cells.
            for number, (own, whole) in enumerate(zip(local, merged, strict=True)):
                boost = (
                    torch.ones_like(whole.sums["total"])
                    if own.peak is None
                    else (own.peak - whole.peak).exp_()
                )
                boost[len(boost) - shared :] *= peers.size
                ctx.boosts[number] = boost
        return tuple(map(value_of, merged))

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        refuse_double_backward()
        gradients: list[Tensor | None] = []
        for number, (sweep, sums, upstream) in enumerate(zip(ctx.sweeps, ctx.sums, upstreams, strict=True)):
            upstream = upstream / sums["total"] if "total" in sums else upstream
            for name, dims in zip(("moment", "slope"), ctx.dims[2 * number :], strict=False):
                each = upstream * sums[name] if name in sums else None
                gradients.append(each if each is None or dims else each.sum())
            gain, boost = sweep.reduction.gain, ctx.boosts[number]
            factors = upstream * gain if isinstance(gain, Tensor) or gain != 1 else upstream
            source = ctx.directions[number] if ctx.tape.walk is None else sweep
            if source is not None:
                ctx.tape.factors[id(sweep)] = source, factors if boost is None else factors * boost
        return *[None] * 7, *gradients


class Aligned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, scores: Tensor, others: Tensor, token: Tensor) -> Tensor:
        ctx.tape, ctx.others = tape, others
        return scores.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        refuse_double_backward()
        ctx.tape.factors[id(ctx.others)] = ctx.others, upstream
        return None, None, None, None


class Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, anchors: Tensor, refs: Tensor | None, temperature: Any) -> Tensor:
        ctx.tape = tape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(anchors, None if tape.walk is None else refs)  # so that changes are noticed
        return anchors.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        tape, (anchors, refs) = ctx.tape, ctx.saved_tensors
        grid, factors = tape.grid, list(tape.factors.values())
        tape.factors.clear()
        with without_autocast(grid.device):
            if tape.walk is not None:
                to_anchors, to_refs = tape.walk.backward(factors, tape.wanted)
            else:
                to_anchors, to_refs = _along_directions(grid, factors), None
            moment, found = None, [to_anchors, to_refs]
            given = [anchors, anchors if refs is None else refs]
            to_anchors, to_refs = (
                each if each is None or each.dtype == rows.dtype else torch.empty_like(each, dtype=rows.dtype)
                for each, rows in zip(found, given, strict=True)
            )
            if to_anchors is not None:
                moment = grid.finish(found[0], grid.left, to_anchors, ctx.needs_input_grad[3])
            for columns in () if to_refs is None else spans(grid.shape[1], grid.width):
                whole = grid.width >= grid.shape[1]
                part, out = (each if whole else each[columns] for each in (found[1], to_refs))
                grid.finish(part, grid.right(columns), part if to_refs is found[1] else out)
        if moment is not None:  # scores are homogeneous in the anchors, and in one over the temperature
            moment = moment / grid.temperature * (-0.5 if grid.refs is grid.anchors else -1)
        return None, to_anchors, to_refs, moment


def _along_directions(grid: Grid, factors: list[tuple[Tensor, Tensor]]) -> Tensor:
    total = None
    for direction, factor in factors:
        factor = factor[:, None] if grid.left.after is None else factor[:, None] / grid.left.after
        total = direction * factor if total is None else total.addcmul_(direction, factor)
    return torch.zeros_like(grid.anchors, dtype=grid.dtype) if total is None else total
