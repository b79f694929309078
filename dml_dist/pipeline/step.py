"""Runs one loss call: gather, enqueue, compute, reduce. Every rank must take the same branches."""

from contextlib import nullcontext
from typing import NamedTuple

from torch import Tensor

from ..base.slices import pad_to
from ..comm.communicator import Communicator
from ..comm.randomness import shared_rng
from .batch import FIRST_TRAINING_CALL
from .batch_info import NON_FINITE, BatchInfo
from .call import Call
from .enqueueing import enqueue_transaction
from .local import prepare_local
from .placement import PlacedBatches, place_batches
from .result import combine_terms, mean_stats, non_finite_result, non_finite_stats, token_for
from .totals import compute_global_sums


class Step(NamedTuple):
    result: object
    warnings: tuple[str, ...] = ()
    stats: dict[str, Tensor] | None = None  # means over all the anchors
    checked_labels: bool = False


def run_call(comm: Communicator, call: Call, info: BatchInfo, is_first: bool) -> Step:
    for name, length in info.lengths.items():
        call.inputs.rows[name] = pad_to(call.inputs.rows[name], length)
    local = prepare_local(comm, call, info)
    if info.flags[NON_FINITE]:
        return Step(non_finite_result(call, local), stats=non_finite_stats(call))

    comm.mark_device()
    placed = place_batches(comm, call, info, local)
    ranks_with_rows = sum(map(bool, next(iter(info.counts.values()))))
    checks_labels = info.flags[FIRST_TRAINING_CALL] and ranks_with_rows >= min(2, comm.size)
    if checks_labels or any(objective.route.syncs_device for objective in call.objectives):
        comm.wait_for_device()
    if checks_labels and comm.size > 1:
        for objective, batch in zip(call.objectives, placed.batches, strict=True):
            objective.check_labels(batch)
    warnings = _find_likely_mistakes(call, placed) if is_first else ()

    tokens = token_for([*local.leaves, *placed.collective])
    uses_rng = any(objective.uses_rng for objective in call.objectives)
    with (
        enqueue_transaction(call.terms, placed.batches) as batches,
        shared_rng(comm) if uses_rng else nullcontext(),
    ):
        totals = compute_global_sums(comm, call, placed._replace(batches=batches))
        result = combine_terms(call, totals, local, tokens)
    return Step(result, warnings, mean_stats(call, totals, info), checks_labels)


def _find_likely_mistakes(call: Call, placed: PlacedBatches) -> tuple[str, ...]:
    pairs = zip(call.objectives, placed.batches, strict=True)
    result = [objective.find_likely_mistake(batch) for objective, batch in pairs]
    return tuple(filter(None, result))
