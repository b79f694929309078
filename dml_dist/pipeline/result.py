"""Adds up the ranks' partial losses, and connects the result to all that backward must reach on each rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Context, Number, needs_grad
from ..base.chunked import PartialLoss
from ..comm.communicator import Communicator
from ..comm.gradients import with_gradient_of
from ..comm.handshake import handshake
from ..fused.cross_rank import ADDING_UP
from .batch_info import finite_sum
from .call import Call, Inputs
from .objective import Batch

FINITE_SUM = "the sum of the rows"


class Totals(NamedTuple):
    partial_losses: list[PartialLoss]  # one for each term
    finite_sum: Tensor | None  # if the host has not checked the rows: finite only if all ranks' rows are


def compute_global_sums(comm: Communicator, call: Call, batches: Sequence[Batch]) -> Totals:
    """Computes this rank's partial losses, and adds them up. If that raises on any rank, all ranks raise.

    Collectives: one handshake, and on a GPU one all-reduce. None if no term is split and there is no queue,
    whose write may last only once every rank is known to have computed its loss.
    """
    if comm.size == 1 or not (call.writes or any(batch.is_split for batch in batches)):
        comm.is_halfway = False
        return _compute_local(call, batches)

    with handshake(comm, ADDING_UP) as header:
        partial_losses, finite_sum = _compute_local(call, batches)
        split = [each for each, batch in zip(partial_losses, batches, strict=True) if batch.is_split]
        tables = [table for partial_loss in split for table in partial_loss.tables]
        header.must_match["keys of the result"] = [key for each in partial_losses for key in each.stats]
        header.summands = {(id(table), key): table[key] for table in tables for key in table}
        if finite_sum is not None:
            header.summands[FINITE_SUM] = finite_sum
    totals = header.sums()
    comm.is_halfway = False

    for partial_loss in split:
        sums, *without_gradient = partial_loss.tables
        sums |= {key: _global_sum(sums[key], totals[id(sums), key], call.inputs) for key in sums}
        for table in without_gradient:
            table |= {key: totals[id(table), key] for key in table}
    return Totals(partial_losses, totals.get(FINITE_SUM))


def _compute_local(call: Call, batches: Sequence[Batch]) -> Totals:
    work = zip(call.objectives, batches, strict=True)
    partial_losses = [objective.compute_partial(batch) for objective, batch in work]
    if call.is_checked_on_host or not call.inputs.must_be_finite:
        return Totals(partial_losses, None)
    rows = (batches[0].local[name] for name in call.inputs.rows)
    return Totals(partial_losses, finite_sum(rows, call.inputs.compute_dtype))


def _global_sum(part: Number, total: Number, inputs: Inputs) -> Tensor:
    """`total` as a tensor, so that all ranks round it alike, with the gradient of this rank's `part`."""
    scalar = inputs.scalar(total)
    return with_gradient_of(part, scalar) if needs_grad(part) else scalar


def token_for(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A dummy scalar, if there are `tensors`, whose gradient backward passes on to every element of each.

    Create it before computing the loss. Backward then reaches it last, and adds its zeros to the real
    gradients in place, where the opposite order would allocate a copy of each.
    """
    return [_Token.apply(*tensors)] if tensors else []


def combine_terms(call: Call, totals: Totals, tokens: Sequence[Tensor]) -> object:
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
        tokens = [*tokens, *token_for(_learned_shards(call))]
    if not isinstance(value, Tensor):
        value = call.inputs.scalar(value or 0)
    if not tokens and totals.finite_sum is None:
        return value
    return _ConnectToInputs.apply(value, totals.finite_sum, *tokens)


def non_finite_result(call: Call, leaves: Sequence[Tensor]) -> object:
    """NaN, with NaN gradients: the result when some rank has a non-finite row."""
    nan = call.inputs.scalar(math.nan)
    weights = [term.weight for term in call.terms if needs_grad(term.weight)]
    connected = _ConnectToInputs.apply(nan, nan, *token_for([*leaves, *_learned_shards(call), *weights]))
    return call.objectives[0].non_finite_result(connected)


def mean_stats(call: Call, totals: Totals, anchors: int) -> dict[str, Tensor]:
    sums = {name: total for each in totals.partial_losses for name, total in each.stats.items()}
    return {name: call.inputs.scalar(total) / anchors for name, total in sums.items()}


def non_finite_stats(call: Call) -> dict[str, Tensor]:
    return {name: call.inputs.scalar(math.nan) for objective in call.objectives for name in objective.stats}


def _learned_shards(call: Call) -> list[Tensor]:
    return [shard for objective in call.objectives for shard in objective.shards if needs_grad(shard)]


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
