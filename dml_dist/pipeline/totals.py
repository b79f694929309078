"""From each rank's tallies to those of the global batch, with this rank's part of the gradient."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Context, Number, needs_grad
from ..base.partial_loss import Tally
from ..comm.communicator import Channel
from ..comm.handshake import agreement
from ..comm.sums import add_up, described
from . import finite
from .batch import Batch
from .call import Call
from .placement import ADDING_UP, Placed


class Totals(NamedTuple):
    tallies: list[Tally]  # one for each term
    probe: Tensor | None  # if the host has not looked: a scalar that is finite only if all ranks' rows are


def evaluate(channel: Channel, call: Call, placed: Placed) -> Totals:
    """Tally, check and add up. If a tally raises on some ranks, all raise.

    Collectives: one header, and on a GPU one all-reduce. None if all ranks compute the same, with no queue.
    """
    if not _needs_header(channel, call, placed.batches):
        channel.is_halfway = False
        return _of_this_rank(call, placed)
    with agreement(channel, ADDING_UP) as header:
        own = _of_this_rank(call, placed)
        numbers = _numbers(own, placed.batches)
        header.facts["keys of the result"] = [name for tally in own.tallies for name in tally.stats]
        header.numbers = described(numbers)
    sums = iter(add_up(channel, numbers, header.by_rank))
    channel.is_halfway = False
    tallies = list(own.tallies)
    for number, batch in enumerate(placed.batches):
        if batch.is_shared:
            tallies[number] = _global_tally(tallies[number], sums, batch.dtype, channel.device)
    return Totals(tallies, next(sums, None))


def _needs_header(channel: Channel, call: Call, batches: Sequence[Batch]) -> bool:
    """A queue is written only once every rank is known to have evaluated its loss."""
    return channel.size > 1 and (bool(call.writes) or any(batch.is_shared for batch in batches))


def _of_this_rank(call: Call, placed: Placed) -> Totals:
    work = zip(call.objectives, placed.batches, placed.learned, strict=True)
    tallies = [objective.tally(batch, learned) for objective, batch, learned in work]
    probe = None
    if call.inputs.must_be_finite and not finite.host_looks(call):
        batch = placed.batches[0]
        probe = finite.probe((batch.own[name] for name in call.inputs.rows), batch.dtype)
    return Totals(tallies, probe)


def _numbers(own: Totals, batches: Sequence[Batch]) -> list[Number]:
    """What is added up over the ranks: the tallies of the terms that they share, then any probe."""
    numbers: list[Number] = []
    for tally, batch in zip(own.tallies, batches, strict=True):
        if batch.is_shared:
            numbers += [*tally.sums.values(), *tally.counts.values(), *tally.stats.values()]
    return numbers if own.probe is None else [*numbers, own.probe]


def _global_tally(own: Tally, totals: Iterator[Number], dtype: torch.dtype, device: torch.device) -> Tally:
    """`totals` gives this tally's numbers next. Sums become tensors, so that every rank rounds alike."""
    sums: dict[str, Number] = {}
    for name, part in own.sums.items():
        total = next(totals)
        if not isinstance(total, Tensor):
            total = torch.full((), total, dtype=dtype, device=device)
        total = total.to(dtype)
        sums[name] = _SumOverRanks.apply(part, total) if needs_grad(part) else total
    counts = {name: next(totals) for name in own.counts}
    return Tally(sums, counts, own.result, {name: next(totals) for name in own.stats})


class _SumOverRanks(torch.autograd.Function):
    """The value of `total`, with the gradient of this rank's `part`."""

    @staticmethod
    def forward(ctx: Context, part: Tensor, total: Tensor) -> Tensor:
        return total.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
