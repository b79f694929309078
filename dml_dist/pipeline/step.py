"""Runs one loss call: gather, enqueue, compute, reduce. Every rank must take the same branches."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

from torch import Tensor

from ..base.tensors import pad_to
from ..comm.communicator import Communicator
from ..comm.payload import shared_rng
from .batch_info import NON_FINITE, BatchInfo
from .call import Call, Term
from .likely_mistakes import warnings_of_isolated_ranks
from .objective import CHECKS_LABELS, FIRST_TRAINING_CALL, Batch
from .placement import BatchBuilder
from .result import compute_result, non_finite_result


class Step(NamedTuple):
    result: object
    stats: dict[str, Tensor]  # means over all the anchors
    warnings: Sequence[str | None] = ()
    was_checked: bool = False  # whether the checks of a module's first training call have run


def run_call(comm: Communicator, call: Call, info: BatchInfo) -> Step:
    for name, length in info.lengths.items():
        call.inputs.rows[name] = pad_to(call.inputs.rows[name], length)
    builder = BatchBuilder(comm, call, info)
    if info.flags[NON_FINITE]:
        return Step(*non_finite_result(call, builder.needs_backward))

    comm.mark_device()  # so that a later wait can tell whether this GPU was stuck before our collectives
    batches = builder.batches()
    ranks_with_rows = sum(map(bool, info.anchor_counts))
    runs_checks = info.flags[FIRST_TRAINING_CALL] and ranks_with_rows >= min(2, comm.size)
    if runs_checks or any(objective.route.syncs_device for objective in call.objectives):
        comm.wait_for_device()
    warnings = _check_first_training_call(comm, call, batches) if runs_checks else []

    uses_rng = any(objective.uses_rng for objective in call.objectives)
    with _enqueue_transaction(call.terms, batches), shared_rng(comm) if uses_rng else nullcontext():
        result, stats = compute_result(comm, call, batches, builder.needs_backward)
    return Step(result, stats, warnings, runs_checks)


def _check_first_training_call(comm: Communicator, call: Call, batches: Sequence[Batch]) -> list[str | None]:
    """Raises for labels that number each rank's rows. Returns warnings of other likely mistakes."""
    warnings = []
    for objective, batch in zip(call.objectives, batches, strict=True):
        if comm.size > 1 and batch.flags[CHECKS_LABELS]:
            objective.check_labels(batch)
        warnings.append(objective.find_likely_mistake(batch))
    if comm.size > 1:
        warnings += warnings_of_isolated_ranks(comm, call)
    return warnings


@contextmanager
def _enqueue_transaction(terms: Sequence[Term], batches: Sequence[Batch]) -> Iterator[None]:
    """Gives each batch its term's queue. If the body raises, every queue is left as it was."""
    queued = [(term.queue, batch) for term, batch in zip(terms, batches, strict=True) if term.queue]
    later = []
    with ExitStack() as undo:
        for write, batch in queued:
            storage = write.storage
            if not write.before_scoring:
                batch.queue = storage.contents()
                if storage.is_training:
                    later.append((storage, write.new_rows(batch)))
            elif storage.is_training:
                batch.queue = storage.write(write.new_rows(batch), undo)
            else:  # not a write and an undo, since a signal handler may save the queue in between
                batch.queue = storage.preview(write.new_rows(batch))
        yield
        for storage, rows in later:
            storage.write(rows, undo)
        undo.pop_all()
