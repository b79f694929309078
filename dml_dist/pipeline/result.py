"""Builds a call's result, and connects it to every tensor that backward must reach on all ranks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..base.autograd import Context, Number, needs_grad
from .batch_info import BatchInfo
from .call import Call
from .local import LocalInputs
from .totals import Totals


def token_for(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A dummy scalar, if there are `tensors`, whose gradient backward passes on to every element of each.

    Create it before computing the loss. Backward then reaches it last, and adds its zeros to the real
    gradients in place, where the opposite order would allocate a copy of each.
    """
    return [_Token.apply(*tensors)] if tensors else []


def combine_terms(call: Call, totals: Totals, local: LocalInputs, tokens: Sequence[Tensor]) -> object:
    """The weighted sum of the terms. A single term may return something else, as a miner does.

    Backward reaches the `tokens`, which come from `token_for`.
    """
    value: Number | None = None
    for term, partial_loss in zip(call.terms, totals.partial_losses, strict=True):
        result = term.objective.finalize(partial_loss)
        if not isinstance(result, Tensor | float | int):
            if len(call.terms) > 1:
                raise TypeError(
                    f"{term.objective.name} returned a {type(result).__name__}, which cannot be added"
                )
            return result
        is_unweighted = isinstance(term.weight, int) and term.weight == 1
        weighted = result if is_unweighted else result * term.weight
        value = weighted if value is None else value + weighted

    if not needs_grad(value):  # any real term reaches the shards, and a zero gradient of their size is costly
        tokens = [*tokens, *token_for(local.shards)]
    if not isinstance(value, Tensor):
        value = _scalar(call, value or 0)
    if not tokens and totals.finite_sum is None:
        return value
    return _ConnectToInputs.apply(value, totals.finite_sum, *tokens)


def non_finite_result(call: Call, local: LocalInputs) -> object:
    """NaN, with NaN gradients: the result when some rank has a non-finite row."""
    nan = _scalar(call, math.nan)
    weights = [term.weight for term in call.terms if needs_grad(term.weight)]
    connected = _ConnectToInputs.apply(nan, nan, *token_for([*local.leaves, *local.shards, *weights]))
    return call.objectives[0].non_finite_result(connected)


def mean_stats(call: Call, totals: Totals, info: BatchInfo) -> dict[str, Tensor]:
    anchors = sum(next(iter(info.counts.values())))
    dtype, stats = call.inputs.compute_dtype, {}
    for partial_loss in totals.partial_losses:
        for name, total in partial_loss.stats.items():
            scalar = total.to(dtype) if isinstance(total, Tensor) else _scalar(call, total)
            stats[name] = scalar / anchors
    return stats


def non_finite_stats(call: Call) -> dict[str, Tensor]:
    return {name: _scalar(call, math.nan) for objective in call.objectives for name in objective.stats}


def _scalar(call: Call, value: float) -> Tensor:
    return torch.full((), value, dtype=call.inputs.compute_dtype, device=call.inputs.type.device)


class _Token(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, *tensors: Tensor) -> Tensor:
        ctx.layouts = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        return tensors[0].new_empty(())

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, zero: Tensor) -> tuple[Tensor, ...]:
        return tuple(zero.to(device, dtype).expand(shape) for shape, dtype, device in ctx.layouts)


class _ConnectToInputs(torch.autograd.Function):
    """Returns `value`, with a zero gradient for the `tokens`, so that DDP and our collectives always run.

    If `finite_sum` is not finite, the value and all gradients are NaN, so GradScaler skips the step on all
    ranks.
    """

    @staticmethod
    def forward(ctx: Context, value: Tensor, finite_sum: Tensor | None, *tokens: Tensor) -> Tensor:
        ctx.finite_sum = finite_sum
        ctx.devices = [token.device for token in tokens]
        # An activation checkpoint reruns our forward when backward first reads a saved tensor. Reading one
        # here makes every rank do so at the same point, even a rank without rows.
        ctx.save_for_backward(value)
        return value.clone() if finite_sum is None else torch.add(value, finite_sum, alpha=0).to(value.dtype)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        if ctx.finite_sum is not None:
            upstream = torch.add(upstream, ctx.finite_sum, alpha=0)
        zero = (upstream.sum() if upstream.ndim else upstream) * 0
        return upstream, None, *map(zero.to, ctx.devices)
