"""A step's writes to its queues, which last only if it succeeds in training mode."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..objectives.objective import Batch
from .inputs import Term


@dataclass
class Queued:
    batches: list[Batch]  # each with its term's queue
    entries: list[Tensor] = field(default_factory=list)  # those that a narrower dtype may have made infinite
    succeeded: bool = False


@contextmanager
def enqueue(terms: Sequence[Term], batches: Sequence[Batch]) -> Iterator[Queued]:
    queued, undo, writes = Queued(list(batches)), [], []
    try:
        for number, ((objective, _, queue), batch) in enumerate(zip(terms, batches, strict=True)):
            if queue is None:
                continue
            given, labels = objective.entries(batch)
            queue.require_room(len(given))
            rows = queue.as_stored(given)
            queued.entries += [rows] if rows.dtype != given.dtype else []
            if not objective.enqueues_first:
                contents = queue.contents()
                writes += [(queue, rows, labels)] if queue.store.training or objective.always_writes else []
            elif queue.store.training:
                undo.append(queue.snapshot(len(rows)))
                contents = queue.write(rows, labels)
            else:
                contents = queue.preview(rows, labels)
            queued.batches[number] = replace(batch, queue=contents)
        yield queued
    finally:
        for queue, rows, labels in writes if queued.succeeded else ():
            queue.write(rows, labels)
        for restore in () if queued.succeeded else reversed(undo):
            restore()
