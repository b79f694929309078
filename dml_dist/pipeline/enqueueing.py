"""A step's writes to its queues, which last only if it succeeds in training mode."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.utils.checkpoint
from torch import Tensor

from ..errors import UnsupportedError
from ..objectives.objective import Batch, Objective
from ..queues.contents import Contents
from ..queues.ring import Ring
from .inputs import Term


class Enqueued:
    """Within it, `batches` have their terms' queues. The body sets `succeeded` to keep what was written."""

    def __init__(self, terms: Sequence[Term], batches: Sequence[Batch]) -> None:
        self.terms, self.batches, self.succeeded = terms, list(batches), False
        self.entries: list[Tensor] = []  # those that a narrower dtype may have made infinite
        self._undo: list[Callable[[], object]] = []
        self._commit: list[Callable[[], object]] = []

    def __enter__(self) -> "Enqueued":
        try:
            for number, (objective, _, queue) in enumerate(self.terms):
                if queue is not None:
                    batch = self.batches[number]
                    self.batches[number] = replace(batch, queue=self._draft(objective, queue, batch))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for action in self._commit if self.succeeded else reversed(self._undo):
            action()

    def _draft(self, objective: Objective, queue: Ring, batch: Batch) -> Contents:
        given, labels = objective.entries(batch)
        queue.require_room(len(given))
        rows = queue.as_stored(given)
        if rows.dtype != given.dtype:
            self.entries.append(rows)
        if not objective.enqueues_first:
            if queue.store.training or objective.always_writes:
                self._commit.append(partial(queue.write, rows, labels))
            return queue.contents()
        if not queue.store.training:
            return queue.preview(rows, labels)
        self._undo.append(queue.snapshot(len(rows)))
        return queue.write(rows, labels)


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
