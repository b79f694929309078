"""Adds up the ranks' partial losses. Each rank gets the global sums, with the gradient of its own part."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Context, Number, needs_grad
from ..base.partial_loss import PartialLoss
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..comm.sums import add_up, encode_for_header
from . import finite
from .batch import Batch
from .call import Call
from .placement import ADDING_UP, PlacedBatches


class Totals(NamedTuple):
    partial_losses: list[PartialLoss]  # one for each term
    finite_sum: Tensor | None  # if the host has not checked the rows: finite only if all ranks' rows are


def compute_global_sums(comm: Communicator, call: Call, placed: PlacedBatches) -> Totals:
    """Computes this rank's partial losses, and adds them up. If that raises on any rank, all ranks raise.

    Collectives: one handshake, and on a GPU one all-reduce. None if no term is split and there is no queue.
    """
    if not _needs_handshake(comm, call, placed.batches):
        comm.is_halfway = False
        return _compute_local(call, placed)
    with handshake(comm, ADDING_UP) as header:
        local = _compute_local(call, placed)
        numbers = _numbers(local, placed.batches)
        header.must_match["keys of the result"] = [key for each in local.partial_losses for key in each.stats]
        header.vector = encode_for_header(numbers)
    sums = iter(add_up(comm, numbers, header.gathered_vectors()))
    comm.is_halfway = False
    partial_losses = list(local.partial_losses)
    for number, batch in enumerate(placed.batches):
        if batch.is_split:
            partial_loss = local.partial_losses[number]
            partial_losses[number] = _global_partial_loss(partial_loss, sums, batch.dtype, comm.device)
    return Totals(partial_losses, next(sums, None))


def _needs_handshake(comm: Communicator, call: Call, batches: Sequence[Batch]) -> bool:
    """A queue write may last only once every rank is known to have computed its loss."""
    return comm.size > 1 and (bool(call.writes) or any(batch.is_split for batch in batches))


def _compute_local(call: Call, placed: PlacedBatches) -> Totals:
    work = zip(call.objectives, placed.batches, placed.parameters, strict=True)
    partial_losses = [objective.compute_partial(batch, parameters) for objective, batch, parameters in work]
    finite_sum = None
    if call.inputs.must_be_finite and not finite.is_checked_on_host(call):
        batch = placed.batches[0]
        finite_sum = finite.finite_sum((batch.local[name] for name in call.inputs.rows), batch.dtype)
    return Totals(partial_losses, finite_sum)


def _numbers(local: Totals, batches: Sequence[Batch]) -> list[Number]:
    """The numbers to add up over the ranks: those of each split term, then `finite_sum` if there is one."""
    numbers: list[Number] = []
    for partial_loss, batch in zip(local.partial_losses, batches, strict=True):
        if batch.is_split:
            numbers += [
                *partial_loss.sums.values(),
                *partial_loss.counts.values(),
                *partial_loss.stats.values(),
            ]
    return numbers if local.finite_sum is None else [*numbers, local.finite_sum]


def _global_partial_loss(
    local: PartialLoss, totals: Iterator[Number], dtype: torch.dtype, device: torch.device
) -> PartialLoss:
    """Consumes this term's numbers from `totals`. Sums become tensors, so that all ranks round alike."""
    sums: dict[str, Number] = {}
    for name, part in local.sums.items():
        total = next(totals)
        if not isinstance(total, Tensor):
            total = torch.full((), total, dtype=dtype, device=device)
        total = total.to(dtype)
        sums[name] = _SumOverRanks.apply(part, total) if needs_grad(part) else total
    counts = {name: next(totals) for name in local.counts}
    return PartialLoss(sums, counts, local.result, {name: next(totals) for name in local.stats})


class _SumOverRanks(torch.autograd.Function):
    """The value of `total`, with the gradient of this rank's `part`."""

    @staticmethod
    def forward(ctx: Context, part: Tensor, total: Tensor) -> Tensor:
        return total.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
