"""Giving each term the rows that its placement evaluates: the gather, and the way back for gradients.

Backward runs with the single-process gradient. Only where it leaves for this rank's rows is it multiplied by
the number of ranks, which DDP's average undoes.
"""

from collections.abc import Collection
from functools import partial
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from ..base.autograd import needs_grad
from ..base.tuples import Indices, groups, shifted
from ..comm.communicator import Channel
from ..comm.gradients import for_replicated_use, for_split_use, times_ranks
from ..comm.payload import Shard, gather_rows
from ..comm.sums import largest, stacked, total
from ..fused.cross_rank import Peers
from .batch import Batch
from .batch_info import Census
from .call import Call, Term
from .local import Local, Numbering
from .objective import TUPLES, Learned
from .routes import Placement

ADDING_UP = "(adding up the ranks' terms)"  # the stage in which the terms are evaluated


class Placed(NamedTuple):
    batches: list[Batch]  # one for each term, as is the next
    learned: list[Learned]
    collective: list[Tensor]  # those whose backward is a collective, which every rank must therefore reach


class Gathered(NamedTuple):
    """Every rank's rows and given tuples, in rank order and without a gradient."""

    tensors: dict[str, Tensor]
    tuples: dict[Numbering, Indices]


class Seen(NamedTuple):
    """The fields of a Batch that depend on the placement."""

    own: dict[str, Tensor]
    all: dict[str, Tensor]
    starts: dict[str, int]


def place(channel: Channel, call: Call, census: Census, local: Local) -> Placed:
    """Collectives: one gather, unless no term reads other ranks' rows."""
    from_start = dict.fromkeys(local.tensors, 0)
    if channel.size == 1:
        seen = Seen(local.tensors, local.tensors, from_start)
        batches = [
            _batch(channel, call, census, term, seen, local.tuples, local.tuples) for term in call.terms
        ]
        return Placed(batches, local.learned, [])

    gathered = _gather(channel, call, census, local)
    summed = _summed_in_backward(channel, call, census, local, gathered)
    batches = []
    for term in call.terms:
        placement = term.objective.route.placement
        if placement is Placement.ALL:
            replicated = _replicated(channel, census, local, gathered)
            seen = Seen(replicated, replicated, from_start)
        elif placement is Placement.OWN_REFERENCES:
            seen = Seen(summed.all, summed.all, from_start)
        else:
            starts = {name: sum(counts[: channel.rank]) for name, counts in census.counts.items()}
            seen = Seen(summed.own, summed.all, starts)
        tuples = local.tuples if placement is Placement.OWN_ANCHORS else gathered.tuples
        batches.append(_batch(channel, call, census, term, seen, tuples, gathered.tuples))
    return Placed(batches, summed.learned, summed.collective)


def _gathered_for(term: Term, local: Local) -> Collection[str]:
    """The arguments of which that term needs every rank's rows."""
    objective = term.objective
    if objective.route.placement is not Placement.OWN_ANCHORS:
        return [*local.tensors, TUPLES]
    return [*objective.references, *objective.constants, *(term.queue.names if term.queue else ())]


def _summed_for(term: Term, local: Local) -> Collection[str]:
    """The gathered arguments to whose gradient every rank adds a part of its own."""
    placement = term.objective.route.placement
    if placement is Placement.OWN_REFERENCES:
        return local.tensors
    return term.objective.references if placement is Placement.OWN_ANCHORS else ()


def _batch(
    channel: Channel,
    call: Call,
    census: Census,
    term: Term,
    seen: Seen,
    tuples: dict[Numbering, Indices],
    all_tuples: dict[Numbering, Indices],
) -> Batch:
    route = term.objective.route
    peers = None
    if channel.size > 1 and route.placement is not Placement.ALL:
        collectives = (partial(each, channel, ADDING_UP) for each in (stacked, largest, total))
        peers = Peers(channel.rank, channel.size, *collectives)
    return Batch(
        own=seen.own,
        all=seen.all,
        starts=seen.starts,
        counts=census.counts,
        flags=census.flags,
        rank=channel.rank,
        route=route,
        dtype=call.inputs.compute_dtype,
        given_dtype=call.inputs.type.dtype,
        autocast=call.inputs.autocast,
        peers=peers,
        indices=tuples.get(Numbering.of(term)),
        all_indices=all_tuples.get(Numbering.of(term)),
    )


def _gather(channel: Channel, call: Call, census: Census, local: Local) -> Gathered:
    """Embeddings travel in the dtype that they were given in."""
    wanted = {name for term in call.terms for name in _gathered_for(term, local)}
    given = local.tensors | call.inputs.rows
    names = [name for name in given if name in wanted]
    shards = [Shard(given[name], census.counts[name]) for name in names]

    tuples = local.tuples if TUPLES in wanted else {}
    anchor_counts = next(iter(census.counts.values()))
    for own in tuples.values():
        for number, group in enumerate(groups(shifted(own, sum(anchor_counts[: channel.rank])))):
            counts = [survey.own[number] for survey in census.surveys]
            shards += [Shard(part, counts) for part in group]

    received = iter(gather_rows(channel, shards))
    tensors = {name: next(received).to(local.tensors[name].dtype) for name in names}
    all_tuples = {numbering: tuple(islice(received, len(own))) for numbering, own in tuples.items()}
    return Gathered(tensors, all_tuples)


def _replicated(channel: Channel, census: Census, local: Local, gathered: Gathered) -> dict[str, Tensor]:
    """The gathered tensors, for a term that every rank evaluates whole."""
    tensors = dict(gathered.tensors)
    for name in census.trained:
        tensors[name] = for_replicated_use(
            channel, Shard(local.tensors[name], census.counts[name]), tensors[name]
        )
    return tensors


class Summed(NamedTuple):
    """The tensors of the terms of which each rank evaluates a part."""

    own: dict[str, Tensor]
    all: dict[str, Tensor]
    learned: list[Learned]
    collective: list[Tensor]


def _summed_in_backward(
    channel: Channel, call: Call, census: Census, local: Local, gathered: Gathered
) -> Summed:
    """One autograd node sums, over the ranks, the gradients of references and learned tensors."""
    split = [
        number for number, each in enumerate(call.objectives) if each.route.placement is not Placement.ALL
    ]
    if not split:
        return Summed({}, {}, local.learned, [])
    own = local.tensors | {name: times_ranks(channel, local.tensors[name]) for name in census.trained}
    wanted = {name for term in call.terms for name in _summed_for(term, local)}
    names = [name for name in census.trained if name in wanted and any(census.counts[name])]
    trained = {
        (number, key): value
        for number in split
        for key, value in local.learned[number].items()
        if needs_grad(value)
    }

    rows, parameters = for_split_use(
        channel,
        [Shard(own[name], census.counts[name]) for name in names],
        [gathered.tensors[name] for name in names],
        list(trained.values()),
    )
    learned = [dict(values) for values in local.learned]
    for (number, key), parameter in zip(trained, parameters, strict=True):
        learned[number][key] = parameter
    return Summed(
        own, gathered.tensors | dict(zip(names, rows, strict=True)), list(learned), [*rows, *parameters]
    )
