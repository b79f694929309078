"""The way that a batch travels once the ranks have agreed on a call. Every rank decides alike here."""

from typing import NamedTuple

from torch import Tensor

from ..base.cuts import padded_to
from ..base.random_state import current_state, restore
from ..comm.channel import Channel
from ..comm.randomness import first_ranks_draw
from ..objectives.batch import FIRST_TRAINING_CALL
from ..objectives.objective import Draws
from ..objectives.routes import Method
from .admission import SPOILED, Census
from .call import Call
from .enqueueing import enqueued
from .finishing import finish, mean_stats, spoiled, spoiled_stats
from .local import localise
from .placement import Placed, place
from .totals import Totals, evaluate

SEEN_TO_DRAW = "an earlier call was seen to draw random numbers"  # a flag of the module's


class Step(NamedTuple):
    result: object
    drew: bool = False  # whether a user's function has turned out to draw random numbers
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

    with enqueued(call.terms, placed.batches) as batches:
        totals = _evaluate_with_one_draw(channel, call, placed._replace(batches=batches), census)
        result = finish(call, totals, local, placed.collective)
    return Step(result, totals.drew, advice, mean_stats(call, totals, census), checks_labels)


def _advice(call: Call, placed: Placed) -> tuple[str, ...]:
    pairs = zip(call.objectives, placed.batches, strict=True)
    found = [objective.advice(batch) for objective, batch in pairs]
    return tuple(filter(None, found))


def _evaluate_with_one_draw(channel: Channel, call: Call, placed: Placed, census: Census) -> Totals:
    """Whatever is random draws what rank 0 draws.

    That takes a broadcast of the generators. A user's function of some anchors is first tried without one,
    and is run again if it turns out to draw.
    """
    draws = {objective.draws for objective in call.objectives}
    if channel.size == 1 or draws == {Draws.NEVER}:
        return evaluate(channel, call, placed)

    # A loss that is evaluated whole may change its own state, and so must run only once.
    can_repeat = all(objective.route.method is not Method.WHOLE for objective in call.objectives)
    is_tried = can_repeat and Draws.ALWAYS not in draws and not census.flags[SEEN_TO_DRAW]
    if is_tried:
        before = current_state([channel.device])
        totals = evaluate(channel, call, placed, watched=before)
        if not totals.drew:
            return totals
        restore(before)
    with first_ranks_draw(channel):
        return evaluate(channel, call, placed)._replace(drew=is_tried)
