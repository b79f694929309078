"""A step's writes to its queues, which last only if it succeeds in training mode."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
import torch.utils.checkpoint
from torch import Tensor

from ..errors import UnsupportedError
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


def refuse_activation_checkpoint() -> None:
    """It would run the step again in backward. torch has no public way to ask about either."""
    frame, in_backward = inspect.currentframe(), torch._C._current_graph_task_id() != -1
    while frame is not None and frame.f_code.co_filename != torch.utils.checkpoint.__file__:
        frame = frame.f_back
    if frame is not None or in_backward:
        raise UnsupportedError(
            "a loss with a queue cannot be inside an activation checkpoint, which would enqueue twice. "
            "Call it outside: it keeps no activations that a checkpoint could save."
        )
