"""A call's result, tied to everything that backward has to reach on every rank."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..base.autograd import Context, Number, needs_grad
from .batch_info import Census
from .call import Call
from .local import Local
from .totals import Totals


def finish(call: Call, totals: Totals, local: Local, collective: Sequence[Tensor]) -> object:
    """The weighted sum of the terms; or what a lone term returns that is no number, as a miner does."""
    value: Number | None = None
    for term, tally in zip(call.terms, totals.tallies, strict=True):
        result = term.objective.finish(tally)
        if not isinstance(result, Tensor | float | int):
            if len(call.terms) > 1:
                raise TypeError(
                    f"{term.objective.name} returned a {type(result).__name__}, which cannot be added"
                )
            return result
        is_unweighted = isinstance(term.weight, int) and term.weight == 1
        weighted = result if is_unweighted else result * term.weight
        value = weighted if value is None else value + weighted

    tied = [*local.leaves, *collective]
    if not needs_grad(value):  # any term reaches the shards, which are too large to tie in for nothing
        tied += local.shards
    if not isinstance(value, Tensor):
        value = _scalar(call, value or 0)
    return _Tied.apply(value, totals.probe, *tied) if tied or totals.probe is not None else value


def spoiled(call: Call, local: Local) -> object:
    """The result where some rank has a non-finite row: NaN, with NaN for every gradient."""
    nan = _scalar(call, math.nan)
    weights = [term.weight for term in call.terms if needs_grad(term.weight)]
    return call.objectives[0].spoiled(_Tied.apply(nan, nan, *local.leaves, *local.shards, *weights))


def mean_stats(call: Call, totals: Totals, census: Census) -> dict[str, Tensor]:
    anchors = sum(next(iter(census.counts.values())))
    stats = {}
    for tally in totals.tallies:
        for name, total in tally.stats.items():
            scalar = (
                total.to(call.inputs.compute_dtype) if isinstance(total, Tensor) else _scalar(call, total)
            )
            stats[name] = scalar / anchors
    return stats


def spoiled_stats(call: Call) -> dict[str, Tensor]:
    return {name: _scalar(call, math.nan) for objective in call.objectives for name in objective.stats}


def _scalar(call: Call, value: float) -> Tensor:
    return torch.full((), value, dtype=call.inputs.compute_dtype, device=call.inputs.type.device)


class _Tied(torch.autograd.Function):
    """`value`, with a gradient of 0 for the tied tensors, so that DDP and our collectives always run.

    If `probe` is not finite, the value and all gradients are NaN, so a GradScaler skips the step everywhere.
    """

    @staticmethod
    def forward(ctx: Context, value: Tensor, probe: Tensor | None, *tied: Tensor) -> Tensor:
        ctx.probe = probe
        # An activation checkpoint repeats our forward when backward first reads a saved tensor. Reading one
        # here makes every rank do that at the same point, even a rank without rows.
        ctx.save_for_backward(value)
        ctx.layouts = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tied]
        return value.clone() if probe is None else torch.add(value, probe, alpha=0).to(value.dtype)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        if ctx.probe is not None:
            upstream = torch.add(upstream, ctx.probe, alpha=0)
        zero = (upstream.sum() if upstream.ndim else upstream) * 0
        return upstream, None, *(zero.to(device, dtype).expand(shape) for shape, dtype, device in ctx.layouts)
