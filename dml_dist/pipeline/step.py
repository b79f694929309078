"""The way that a batch travels once the ranks have agreed on a call. Every rank decides alike here."""

from contextlib import nullcontext
from typing import NamedTuple

from torch import Tensor

from ..base.slices import padded_to
from ..comm.communicator import Channel
from ..comm.randomness import first_ranks_draw
from .batch import FIRST_TRAINING_CALL
from .batch_info import SPOILED, Census
from .call import Call
from .enqueueing import enqueued
from .local import localise
from .placement import Placed, place
from .result import finish, mean_stats, spoiled, spoiled_stats
from .totals import evaluate


class Step(NamedTuple):
    result: object
    advice: tuple[str, ...] = ()
    stats: dict[str, Tensor] | None = None  # means over all the anchors
    checked_labels: bool = False


def take_step(channel: Channel, call: Call, census: Census, is_first: bool) -> Step:
    for name, length in census.lengths.items():
        call.inputs.rows[name] = padded_to(call.inputs.rows[name], length)
    local = localise(channel, call, census)
    if census.flags[SPOILED]:
        return Step(spoiled(call, local), stats=spoiled_stats(call))

    channel.mark_device()
    placed = place(channel, call, census, local)
    ranks_with_rows = sum(map(bool, next(iter(census.counts.values()))))
    checks_labels = census.flags[FIRST_TRAINING_CALL] and ranks_with_rows >= min(2, channel.size)
    if checks_labels or any(objective.route.reads_device for objective in call.objectives):
        channel.await_device()
    if checks_labels and channel.size > 1:
        for objective, batch in zip(call.objectives, placed.batches, strict=True):
            objective.check_labels(batch)
    advice = _advice(call, placed) if is_first else ()

    uses_rng = any(objective.uses_rng for objective in call.objectives)
    with (
        enqueued(call.terms, placed.batches) as batches,
        first_ranks_draw(channel) if uses_rng else nullcontext(),
    ):
        totals = evaluate(channel, call, placed._replace(batches=batches))
        result = finish(call, totals, local, placed.collective)
    return Step(result, advice, mean_stats(call, totals, census), checks_labels)


def _advice(call: Call, placed: Placed) -> tuple[str, ...]:
    pairs = zip(call.objectives, placed.batches, strict=True)
    found = [objective.advice(batch) for objective, batch in pairs]
    return tuple(filter(None, found))
