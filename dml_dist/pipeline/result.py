"""Adds up the ranks' partial losses, and connects the result to all that backward must reach on each rank."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..base.autograd import Context, Number, needs_grad
from ..base.chunked import PartialLoss
from ..comm.communicator import Communicator
from ..comm.gradients import with_gradient_of
from ..comm.handshake import handshake
from ..fused.cross_rank import ADDING_UP
from .batch_info import finite_sum
from .call import Call
from .objective import Batch

FINITE_SUM = "the sum of the rows"


def compute_result(
    comm: Communicator, call: Call, batches: Sequence[Batch], needs_backward: Sequence[Tensor]
) -> tuple[object, dict[str, Tensor]]:
    """The call's result, whose backward reaches all of `needs_backward`, and the means of its statistics.

    If a loss raises on any rank, all ranks raise. Collectives: one handshake, and on a GPU one all-reduce.
    None if no term is split and there is no queue, whose write may last only if every rank succeeds.
    """
    tokens = _token_for(needs_backward)
    finite = None
    if not call.is_checked_on_host and call.inputs.must_be_finite:
        finite = finite_sum((batches[0].local[name] for name in call.inputs.rows), call.inputs.compute_dtype)
    if comm.size > 1 and (call.writes or any(batch.is_split for batch in batches)):
        partial_losses, finite = _add_up(comm, call, batches, finite)
    else:
        comm.finish()
        partial_losses = _compute_local(call, batches)

    anchors = sum(next(iter(batches[0].counts.values())))
    stats = {name: total for each in partial_losses for name, total in each.stats.items()}
    means = {name: call.inputs.scalar(total) / anchors for name, total in stats.items()}
    return _combine_terms(call, partial_losses, finite, tokens), means


def non_finite_result(call: Call, needs_backward: Sequence[Tensor]) -> tuple[object, dict[str, Tensor]]:
    """The same when some rank has a non-finite row: NaN, with NaN gradients."""
    nan = call.inputs.scalar(math.nan)
    weights = [term.weight for term in call.terms if needs_grad(term.weight)]
    connected = _ConnectToInputs.apply(
        nan, nan, *_token_for([*needs_backward, *_learned_shards(call), *weights])
    )
    stats = {name: nan.clone() for objective in call.objectives for name in objective.stats}
    return call.objectives[0].non_finite_result(connected), stats


def _compute_local(call: Call, batches: Sequence[Batch]) -> list[PartialLoss]:
    return [
        objective.compute_partial(batch) for objective, batch in zip(call.objectives, batches, strict=True)
    ]


def _add_up(
    comm: Communicator, call: Call, batches: Sequence[Batch], finite: Tensor | None
) -> tuple[list[PartialLoss], Tensor | None]:
    """Each rank gets the global sums, with the gradient of its own part."""
    with handshake(comm, ADDING_UP) as header:
        partial_losses = _compute_local(call, batches)
        split = [each for each, batch in zip(partial_losses, batches, strict=True) if batch.is_split]
        tables = [table for partial_loss in split for table in partial_loss.tables]
        header.must_match["keys of the result"] = [key for each in partial_losses for key in each.stats]
        header.summands = {(id(table), key): table[key] for table in tables for key in table}
        if finite is not None:
            header.summands[FINITE_SUM] = finite
    totals = header.sums()
    comm.finish()

    for sums, *without_gradient in (partial_loss.tables for partial_loss in split):
        for key, part in sums.items():
            total = call.inputs.scalar(totals[id(sums), key])  # a tensor, so that all ranks round alike
            sums[key] = with_gradient_of(part, total) if needs_grad(part) else total
        for table in without_gradient:
            table |= {key: totals[id(table), key] for key in table}
    return partial_losses, totals.get(FINITE_SUM)


def _combine_terms(
    call: Call, partial_losses: Sequence[PartialLoss], finite: Tensor | None, tokens: Sequence[Tensor]
) -> object:
    """The weighted sum of the terms. A single term may return something else, as a miner does."""
    value: Number | None = None
    for term, partial_loss in zip(call.terms, partial_losses, strict=True):
        result = term.objective.finalize(partial_loss)
        if not isinstance(result, Tensor | float | int):
            if len(call.terms) == 1:
                return result
            raise TypeError(
                f"{term.objective.name} returned a {type(result).__name__}, which cannot be added"
            )
        is_unweighted = isinstance(term.weight, int) and term.weight == 1
        weighted = result if is_unweighted else result * term.weight
        value = weighted if value is None else value + weighted

    if not needs_grad(value):  # any real term reaches the shards, and a zero gradient of their size is costly
        tokens = [*tokens, *_token_for(_learned_shards(call))]
    if not isinstance(value, Tensor):
        value = call.inputs.scalar(value or 0)
    return _ConnectToInputs.apply(value, finite, *tokens) if tokens or finite is not None else value


def _learned_shards(call: Call) -> list[Tensor]:
    return [shard for objective in call.objectives for shard in objective.shards if needs_grad(shard)]


def _token_for(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A dummy scalar, if there are `tensors`, whose gradient backward passes on to every element of each.

    Create it before computing the loss. Backward then reaches it last, and adds its zeros to the real
    gradients in place, where the opposite order would allocate a copy of each.
    """
    return [_Token.apply(*tensors)] if tensors else []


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

    If `finite_sum` is not finite, the value and all gradients are NaN, and GradScaler skips the step.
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
