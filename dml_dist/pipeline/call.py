"""The one way that a batch travels. Each decision here is taken alike on every rank."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from ..base.autograd import without_autocast
from ..comm.agreement import agreement
from ..comm.channel import Channel
from ..comm.randomness import first_ranks_draw
from ..queues.sharded import ShardedRing
from . import tuples
from .enqueueing import Enqueued, refuse_activation_checkpoint
from .inputs import Inputs, Term
from .placement import Sizes, place
from .totals import check_temperatures, evaluate, finish
from .under_trainer import check_trainer


class Agreed(NamedTuple):
    inputs: Inputs
    terms: list[Term]
    sizes: Sizes
    unsettled: bool


def read_and_agree(
    channel: Channel,
    read: Callable[[], tuple[Inputs, list[Term]]],
    settings: Callable[[], dict[str, object]],
    unsettled: bool,
    is_first: bool,
) -> Agreed:
    """`read` checks this rank's arguments and chooses the routes. All ranks hear if it raises."""
    if channel.size == 1:
        inputs, terms = read()
        return Agreed(inputs, terms, Sizes.of(inputs, [_admit(channel, inputs, terms, is_first)]), False)
    with agreement(channel) as header:
        inputs, terms = read()
        header.numbers = unsettled, *_admit(channel, inputs, terms, is_first)
        header.facts |= inputs.all_facts() | settings() | _facts(terms)
    numbers = [[int(number) for number in row[1:]] for row in header.by_rank]
    return Agreed(inputs, terms, Sizes.of(inputs, numbers), any(row[0] for row in header.by_rank))


def run(channel: Channel, inputs: Inputs, terms: list[Term], sizes: Sizes, is_first: bool) -> Any:
    with without_autocast(channel.device):
        channel.mark_device()
        placed = place(channel, inputs, terms, sizes)
        if any(term.queue is not None or not term.objective.waits_for_nothing for term in terms):
            channel.await_device()
        for term, batch in zip(terms, placed.batches, strict=True) if is_first else ():
            term.objective.look_over(batch)
        draw = first_ranks_draw(channel) if any(term.objective.random for term in terms) else nullcontext()
        with draw, Enqueued(terms, placed.batches) as queued:
            totals = evaluate(channel, terms, queued.batches, placed.learned, placed.rows + queued.entries)
            result = finish(terms, totals, placed, channel.size == 1)
            queued.succeeded = totals.tallies is not None
    return result


def _admit(channel: Channel, inputs: Inputs, terms: Sequence[Term], is_first: bool) -> list[int]:
    """The checks that all calls share. Returns the numbers that the other ranks must hear."""
    name, anchors = next(iter(inputs.rows.items()))
    check_trainer(terms, is_first)
    for queue in (term.queue for term in terms if term.queue is not None):
        if isinstance(queue, ShardedRing):
            queue.assign(channel.rank, channel.size)
        queue.admit(name, anchors)
    if any(t.objective.writes_by_itself or (t.queue is not None and t.queue.store.training) for t in terms):
        refuse_activation_checkpoint()
    if is_first:
        check_temperatures(terms)
    found = [] if inputs.indices is None else tuples.survey(inputs.indices, len(anchors), channel.size == 1)
    return inputs.numbers() + found


def is_read_on_host(argument: object) -> bool:
    """Index tuples and float labels are checked there."""
    if isinstance(argument, torch.Tensor):
        return argument.ndim == 1 and argument.is_floating_point()
    return isinstance(argument, tuple | list) and any(isinstance(part, torch.Tensor) for part in argument[:1])


def _facts(terms: Sequence[Term]) -> dict[str, object]:
    objectives = [term.objective for term in terms]
    facts: dict[str, object] = {
        "loss": ", ".join(objective.name for objective in objectives),
        "evaluation": ", ".join(f"{o.route.method} ({o.route.placement.name.lower()})" for o in objectives),
        "learnable tensors of the loss": [
            tuple(value.shape)
            for objective in objectives
            for value in objective.learned.values()
            if isinstance(value, torch.Tensor) and value.requires_grad
        ],
    }
    for number, (objective, _, queue) in enumerate(terms):
        suffix = f" of loss {number}" if len(terms) > 1 else ""
        own = {**objective.facts, **({} if queue is None else queue.facts())}
        facts |= {name + suffix: value for name, value in own.items()}
    return facts
