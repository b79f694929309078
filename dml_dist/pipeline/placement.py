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
    shards: list[Tensor]  # which any term reaches, and which are too large to tie in for nothing


def place(channel: Channel, inputs: Inputs, terms: Sequence[Term], sizes: Sizes) -> Placed:
    """Collectives: one gather, unless no term reads other ranks' rows."""
    objectives, dtype = [term.objective for term in terms], inputs.compute_dtype
    learned = [{key: _cast(value, inputs) for key, value in o.learned.items()} for o in objectives]
    weights = [value for o in objectives for value in o.learned.values()]
    shards = [_moved(weight, inputs) for o in objectives for weight in o.own_weights if needs_grad(weight)]
    trained = [name for name in inputs.rows if any(sizes.traits[name])]
    own_indices = all_indices = _own_indices(channel, inputs, terms, sizes)
    own = inputs.rows | inputs.tags
    batch = Batch(own, own, sizes.counts, channel.rank, dict.fromkeys(own, 0), dtype, inputs.type.dtype)
    if channel.size > 1:
        own |= {name: reconciled(channel, name, tag, sizes.traits[name]) for name, tag in inputs.tags.items()}
        gathered, all_indices = _gather(channel, own, own_indices, terms, sizes)
        batch.all = {name: rows.to(dtype) if name in inputs.rows else rows for name, rows in gathered.items()}
    if channel.size > 1 or not all(o.route.takes_any_rows for o in objectives):
        own |= {name: rows.to(dtype) for name, rows in inputs.rows.items()}
        own |= {name: requiring_grad(own[name]) for name in trained}
    tied = [own[name] for name in trained] + [each for each in weights if needs_grad(each)]
    rows = [batch.all.get(name, own[name]) for name in inputs.rows]

    batches = [batch] * len(terms)
    if channel.size > 1:
        split = [number for number, o in enumerate(objectives) if o.route.placement is not Placement.ALL]
        by_placement = (
            {Placement.ALL: _replicated(channel, batch, trained)} if len(split) < len(terms) else {}
        )
        if split:
            references = {name for number in split for name in objectives[number].references}
            found, reached = _split(
                channel, batch, trained, references, [learned[number] for number in split]
            )
            by_placement, tied = by_placement | found, tied + reached
        batches = [by_placement[o.route.placement] for o in objectives]
    for number, (objective, _, queue) in enumerate(terms) if inputs.indices is not None else ():
        slots = queue is not None
        indices = (own_indices if objective.route.placement is Placement.OWN_ANCHORS else all_indices)[slots]
        batches[number] = replace(batches[number], indices=indices, all_indices=all_indices.get(slots))
    return Placed(batches, list(learned), rows, tied, shards)


def _replicated(channel: Channel, batch: Batch, trained: Sequence[str]) -> Batch:
    whole = dict(batch.all)
    for name in trained:
        whole[name] = for_replicated_use(channel, Shard(batch.own[name], batch.counts[name]), whole[name])
    return replace(batch, own=whole, all=whole)


def _split(
    channel: Channel,
    batch: Batch,
    trained: Sequence[str],
    references: set[str],
    learned: Sequence[dict[Any, Any]],
) -> tuple[dict[Placement, Batch], list[Tensor]]:
    """The batches, and the tensors whose backward is a collective. `learned` gets stand-ins in place."""
    own = {**batch.own, **{name: times_ranks(channel, batch.own[name]) for name in trained}}
    names = [name for name in trained if name in references and any(batch.counts[name])]
    places = [(values, key) for values in learned for key, value in values.items() if needs_grad(value)]
    shards, gathered = [Shard(own[n], batch.counts[n]) for n in names], [batch.all[n] for n in names]
    rows, stand_ins = for_split_use(channel, shards, gathered, [values[key] for values, key in places])
    for (values, key), stand_in in zip(places, stand_ins, strict=True):
        values[key] = stand_in
    shared = {**batch.all, **dict(zip(names, rows, strict=True))}
    starts = {name: sum(counts[: channel.rank]) for name, counts in batch.counts.items()}
    batches = {
        Placement.OWN_ANCHORS: replace(batch, own=own, all=shared, starts=starts),
        Placement.OWN_REFERENCES: replace(batch, own=shared, all=shared),
    }
    return batches, [*rows, *stand_ins]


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
    device = inputs.type.device
    return _moved(value, inputs).to(device, inputs.compute_dtype, non_blocking=value.is_cpu)


def _moved(value: Tensor, inputs: Inputs) -> Tensor:
    """Class weights follow the rows to their device once, as in pml."""
    device = inputs.type.device
    if isinstance(value, torch.nn.Parameter) and value.device != device and value.numel() > 1:
        gradient, value.grad = value.grad, None
        value.data = value.data.to(device)
        value.grad = None if gradient is None else gradient.to(device)
    return value
