"""From each rank's tallies to the global value, with this rank's part of the gradient."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.autograd import needs_grad
from ..base.checks import check_temperature
from ..base.reading import Reading
from ..comm.agreement import agreement
from ..comm.channel import Channel
from ..comm.sums import add_up, described, stacked
from ..fused.merging import Peers
from ..fused.pairs import as_number
from ..objectives.objective import Batch, Placement, Tally
from .inputs import Term
from .placement import Learned, Placed

STAGE = "(adding up the ranks' terms)"


class Totals(NamedTuple):
    tallies: list[Tally] | None  # None if some rank is known to have a non-finite row
    probe: Tensor | None = None  # if nobody has looked: a scalar that is finite only if all the rows are


def evaluate(
    channel: Channel,
    terms: Sequence[Term],
    batches: Sequence[Batch],
    learned: Sequence[Learned],
    rows: Sequence[Tensor],
) -> Totals:
    """If a tally raises on some ranks, all raise. Collectives: one header, and on a GPU one all-reduce.

    There is none where every rank computes the same and writes nothing. Whether the `rows` are finite stays
    on a GPU, unless a queue or pml's code must be kept from them.
    """
    is_safe = all(term.objective.route.takes_any_rows for term in terms)
    must_know = not is_safe or any(term.queue is not None for term in terms)
    probe = Reading(partial(_probe, terms, rows)) if must_know else None
    if probe is not None and is_safe and not all(term.objective.waits_for_nothing for term in terms):
        batches = [replace(batch, reading=probe) for batch in batches]  # one wait serves both
    elif probe is not None:
        probe.value()  # now, while the device has the least to catch up on

    def is_finite() -> bool:
        return probe is None or math.isfinite(probe.value())

    split = [channel.size > 1 and term.objective.route.placement is not Placement.ALL for term in terms]
    may_fail = any(term.queue is not None and not term.objective.always_writes for term in terms)
    if channel.size == 1 or not (may_fail or any(split)):
        channel.is_halfway = False
        work = zip(terms, batches, learned, strict=True) if is_safe or is_finite() else ()
        tallies = [term.objective.tally(batch, values) for term, batch, values in work]
        if probe is None:
            return _totals(terms, tallies, _probe(terms, rows, tallies))
        return _totals(terms, tallies, probe.value())

    peers, tallies = Peers(channel.rank, channel.size, partial(stacked, channel, STAGE)), []
    with agreement(channel, STAGE) as header:
        for (objective, *_), batch, values, own in zip(terms, batches, learned, split, strict=True):
            if objective.route.takes_any_rows or is_finite():  # a fused loss's peers count on it
                tallies.append(objective.tally(replace(batch, peers=peers) if own else batch, values))
        if not (finite := is_finite()):
            check_temperatures(terms)
        shared = [tally for tally, own in zip(tallies, split, strict=False) if own and finite]
        numbers = [
            number for tally in shared for part in (tally.sums, tally.counts) for number in part.values()
        ]
        numbers += [_probe(terms, rows, tallies)] if probe is None else []
        header.numbers = not finite, *described(numbers)
    if any(row[0] for row in header.by_rank):
        return Totals(None)
    totals = iter(add_up(channel, numbers, [row[1:] for row in header.by_rank]))
    for number, tally in enumerate(tallies):
        if split[number]:
            sums: dict[str, Any] = {
                name: _global(next(totals), own, batches[number], channel) for name, own in tally.sums.items()
            }
            tallies[number] = Tally(sums, {name: next(totals) for name in tally.counts}, tally.local)
    channel.is_halfway = False
    return _totals(terms, tallies, next(totals, None))


def finish(terms: Sequence[Term], totals: Totals, placed: Placed, alone: bool) -> Any:
    def scalar(value: float) -> Tensor:
        return placed.rows[0].new_full((), value, dtype=placed.batches[0].dtype)

    if totals.tallies is None:
        nan, learned = scalar(math.nan), filter(needs_grad, (term.weight for term in terms))
        return terms[0].objective.spoiled(_Tied.apply(nan, nan, *placed.tied, *placed.shards, *learned))
    values = [term.objective.finish(tally) for term, tally in zip(terms, totals.tallies, strict=True)]
    if len(terms) == 1 and not isinstance(values[0], Tensor | float | int):
        return values[0]  # a miner's tuples, or DoNothingReducer's dict
    weights = (term.weight for term in terms)
    value = reduce(
        add, (v if isinstance(w, int) and w == 1 else v * w for v, w in zip(values, weights, strict=True))
    )
    # A single rank keeps nobody waiting. A fused route also passes a probe's NaN on to all its inputs.
    reaches_all = alone and all(
        term.objective.route.fused or (term.objective.reaches_all and totals.probe is None) for term in terms
    )
    tied = ([] if reaches_all else placed.tied) if needs_grad(value) else placed.tied + placed.shards
    value = value if isinstance(value, Tensor) else scalar(value)
    return _Tied.apply(value, totals.probe, *tied) if tied or totals.probe is not None else value


def check_temperatures(terms: Sequence[Term]) -> None:
    """This waits for the device, so it is for a first call, and to explain a spoiled one."""
    for temperature in _temperatures(terms):
        check_temperature(temperature, may_wait=True)


def _temperatures(terms: Sequence[Term]) -> list[Tensor]:
    return list({id(each): each for term in terms for each in term.objective.temperatures()}.values())


def _probe(terms: Sequence[Term], rows: Sequence[Tensor], tallies: Sequence[Tally] = ()) -> Any:
    """A scalar that is finite if the rows are, and if the temperatures are positive."""
    spread = tallies if all(term.objective.spreads_nan for term in terms) else ()
    parts = [total.detach() for tally in spread for total in tally.sums.values() if isinstance(total, Tensor)]
    dtype = torch.float64 if rows[0].dtype == torch.float64 else torch.float32
    probe = reduce(add, parts or [part.detach().sum(dtype=dtype) for part in rows])
    for temperature in _temperatures(terms):
        probe = torch.xlogy(probe, as_number(temperature.detach()))
    return probe


def _totals(terms: Sequence[Term], tallies: list[Tally], probe: Any) -> Totals:
    if probe is None or (isinstance(probe, Tensor) and not probe.is_cpu):
        return Totals(tallies, probe)
    if math.isfinite(probe):
        return Totals(tallies)
    check_temperatures(terms)
    return Totals(None)


def _global(total: Any, own: Any, batch: Batch, channel: Channel) -> Tensor:
    """Always a tensor, so that every rank rounds alike from here on."""
    if isinstance(total, Tensor):
        total = total.to(batch.dtype)
    else:
        total = torch.full((), total, dtype=batch.dtype, device=channel.device)
    return _Global.apply(own, total) if needs_grad(own) else total


class _Global(torch.autograd.Function):
    """The sum over the ranks, with the gradient of this rank's part."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, total: Tensor) -> Tensor:
        return total.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return upstream, None


class _Tied(torch.autograd.Function):
    """`value`, with a gradient of 0 for the tied tensors: DDP and our own backward run without terms too.

    If `probe` is not finite, the value and all gradients are NaN, so a GradScaler skips the step everywhere.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, probe: Tensor | None, *tied: Tensor) -> Tensor:
        ctx.probe, ctx.layouts = probe, [(tensor.shape, tensor.dtype, tensor.device) for tensor in tied]
        return value.clone() if probe is None else torch.add(value, probe, alpha=0).to(value.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        upstream = upstream if ctx.probe is None else torch.add(upstream, ctx.probe, alpha=0)
        zero = (upstream if upstream.ndim == 0 else upstream.sum()) * 0 if ctx.layouts else upstream
        return upstream, None, *(zero.to(device, dtype).expand(shape) for shape, dtype, device in ctx.layouts)
