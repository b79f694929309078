"""The gather, and the way back for gradients.

Backward runs with the single-process gradient. Only where it leaves for this rank's rows is it multiplied by
the number of ranks, which DDP's average undoes.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.autograd import needs_grad
from ..base.checks import groups, shifted
from ..comm.channel import Channel
from ..comm.gradients import for_replicated_use, for_split_use, requiring_grad, times_ranks
from ..comm.labels import reconciled
from ..comm.payload import Shard, gather_rows
from ..objectives.objective import Batch, Placement
from . import tuples
from .inputs import Inputs, Term

Learned = Mapping[Hashable, Any]


class Sizes(NamedTuple):
    """What the header said of every rank."""

    counts: dict[str, list[int]]
    traits: dict[str, list[int]]  # the second of `Inputs.numbers`
    surveys: list[list[int]]  # of the tuples

    @classmethod
    def of(cls, inputs: Inputs, by_rank: Sequence[Sequence[int]]) -> "Sizes":
        names, columns = [*inputs.rows, *inputs.tags], list(map(list, zip(*by_rank, strict=True)))
        counts, traits = (dict(zip(names, columns[first::2], strict=False)) for first in (0, 1))
        return cls(counts, traits, [list(row[2 * len(names) :]) for row in by_rank])


class Placed(NamedTuple):
    batches: list[Batch]  # one for each term
    learned: list[Learned]
    rows: list[Tensor]  # all the embeddings that this rank has seen
    tied: list[Tensor]  # what backward must reach


def place(channel: Channel, inputs: Inputs, terms: Sequence[Term], sizes: Sizes) -> Placed:
    """Collectives: one gather, unless no term reads other ranks' rows."""
    objectives, dtype, alone = [term.objective for term in terms], inputs.compute_dtype, channel.size == 1
    given = inputs.rows | {n: reconciled(channel, n, tag, sizes.traits[n]) for n, tag in inputs.tags.items()}
    own_indices = _own_indices(channel, inputs, terms, sizes)
    gathered, all_indices = (
        (given, own_indices) if alone else _gather(channel, given, own_indices, terms, sizes)
    )

    own, everything = dict(given), dict(gathered)
    trained = [name for name in inputs.rows if any(sizes.traits[name])]
    for name in () if alone and all(o.route.fused for o in objectives) else inputs.rows:
        own[name] = requiring_grad(own[name].to(dtype)) if name in trained else own[name].to(dtype)
        if name in everything:
            everything[name] = own[name] if alone else everything[name].to(dtype)
    learned = [{key: _cast(value, inputs) for key, value in o.learned.items()} for o in objectives]
    tied = [own[name] for name in trained] + [
        v for o in objectives for v in o.learned.values() if needs_grad(v)
    ]
    tied += filter(needs_grad, [_moved(weight, inputs) for o in objectives for weight in o.own_weights])

    starts = dict.fromkeys(sizes.counts, 0)
    batches = dict.fromkeys(
        Placement, Batch(everything, everything, sizes.counts, channel.rank, starts, dtype, inputs.type.dtype)
    )
    split = [number for number, o in enumerate(objectives) if o.route.placement is not Placement.ALL]
    if not alone and len(split) < len(terms):
        whole = everything | {
            name: for_replicated_use(channel, Shard(own[name], sizes.counts[name]), everything[name])
            for name in trained
        }
        batches[Placement.ALL] = replace(batches[Placement.ALL], own=whole, all=whole)
    if not alone and split:
        own = own | {name: times_ranks(channel, own[name]) for name in trained}
        names = [
            name
            for name in trained
            if any(sizes.counts[name]) and any(name in objectives[number].references for number in split)
        ]
        keys = [
            (number, key) for number in split for key, value in learned[number].items() if needs_grad(value)
        ]
        shards = [Shard(own[name], sizes.counts[name]) for name in names]
        parameters = [learned[number][key] for number, key in keys]
        references, stand_ins = for_split_use(
            channel, shards, [everything[name] for name in names], parameters
        )
        for (number, key), stand_in in zip(keys, stand_ins, strict=True):
            learned[number][key] = stand_in
        tied += [*references, *stand_ins]
        starts = {name: sum(counts[: channel.rank]) for name, counts in sizes.counts.items()}
        shared = everything | dict(zip(names, references, strict=True))
        batches[Placement.OWN_ANCHORS] = replace(
            batches[Placement.OWN_ANCHORS], own=own, all=shared, starts=starts
        )
        batches[Placement.OWN_REFERENCES] = replace(batches[Placement.OWN_REFERENCES], own=shared, all=shared)

    def batch_of(term: Term) -> Batch:
        placement, slots = term.objective.route.placement, term.queue is not None
        if inputs.indices is None:
            return batches[placement]
        indices = (own_indices if placement is Placement.OWN_ANCHORS else all_indices)[slots]
        return replace(batches[placement], indices=indices, all_indices=all_indices.get(slots))

    rows = [everything.get(name, own[name]) for name in inputs.rows]
    return Placed([batch_of(term) for term in terms], list(learned), rows, tied)


def _own_indices(channel: Channel, inputs: Inputs, terms: Sequence[Term], sizes: Sizes) -> dict[bool, Any]:
    """Keyed by whether their references are a queue's slots."""
    if inputs.indices is None:
        return {}
    counts = [sizes.counts[name] for name in inputs.rows]
    for objective, _, queue in terms:
        limit = math.inf if objective.hides_references else sum(counts[-1])
        limit = limit if queue is None else min(queue.size, queue.filled + sum(counts[0]))
        tuples.check_range(channel, sizes.surveys, sum(counts[0]), limit)
    rank, found = channel.rank, sizes.surveys[channel.rank]
    return {
        slots: tuples.own_tuples(inputs.indices, found, rank, counts[0][rank], None if slots else counts[-1])
        for slots in sorted({term.queue is not None for term in terms})
    }


def _gather(
    channel: Channel, given: dict[str, Tensor], indices: dict[bool, Any], terms: Sequence[Term], sizes: Sizes
) -> tuple[dict[str, Tensor], dict[bool, Any]]:
    objectives = [term.objective for term in terms]
    names = [name for name in given if any(o.gathered is None or name in o.gathered for o in objectives)]
    shards = [Shard(given[name], sizes.counts[name]) for name in names]
    if not any(o.route.placement is Placement.ALL or o.reads_all_indices for o in objectives):
        indices = {}
    start = sum(next(iter(sizes.counts.values()))[: channel.rank])
    for own in indices.values():
        for number, group in enumerate(groups(shifted(own, start))):
            shards += [Shard(part, [found[2 + number] for found in sizes.surveys]) for part in group]
    received = iter(gather_rows(channel, shards))
    gathered = {name: next(received) for name in names}
    return gathered, {slots: tuple(next(received) for _ in own) for slots, own in indices.items()}


def _cast(value: Any, inputs: Inputs) -> Any:
    """A copy, since pml would change a parameter's dtype for good."""
    if not isinstance(value, Tensor):
        return value
    return _moved(value, inputs).to(inputs.type.device, inputs.compute_dtype, non_blocking=value.is_cpu)


def _moved(value: Tensor, inputs: Inputs) -> Tensor:
    """Class weights follow the rows to their device once, as in pml."""
    device = inputs.type.device
    if isinstance(value, torch.nn.Parameter) and value.device != device and value.numel() > 1:
        gradient, value.grad = value.grad, None
        value.data = value.data.to(device)
        value.grad = None if gradient is None else gradient.to(device)
    return value
