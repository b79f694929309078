"""A step's writes to its queues, which last only if it succeeds in training mode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from ..base.interpreter import in_activation_checkpoint
from ..errors import UnsupportedError
from ..objectives.batch import Batch
from ..queues.contents import Contents
from .call import QueueWrite, Term, Timing


@contextmanager
def enqueued(terms: Sequence[Term], batches: Sequence[Batch]) -> Iterator[list[Batch]]:
    """Yields `batches` with their terms' queues. If the body raises, every queue is left as it was."""
    later: list[Callable[[], object]] = []
    with ExitStack() as undo:
        with_queues = []
        for term, batch in zip(terms, batches, strict=True):
            if term.queue is not None:
                batch = replace(batch, queue=_contents(term.queue, batch, undo, later))
            with_queues.append(batch)
        yield with_queues
        for write in later:
            write()
        undo.pop_all()


def refuse_activation_checkpoint() -> None:
    if in_activation_checkpoint():
        raise UnsupportedError(
            "a loss with a queue cannot be inside an activation checkpoint, which would enqueue twice. "
            "Call it outside: it keeps no activations that a checkpoint could save."
        )


def _contents(
    write: QueueWrite, batch: Batch, undo: ExitStack, later: list[Callable[[], object]]
) -> Contents:
    """The queue as the loss is to see it. The write is made now and can be undone, or is left for `later`."""
    ring = write.ring
    is_kept = ring.store.training or write.timing is Timing.UNCONDITIONALLY
    if write.timing is Timing.AFTER_SCORING and not is_kept:
        return ring.contents()
    rows, labels = _entries(write, batch)
    ring.require_room(len(rows))

    def write_now() -> Contents:
        undo.callback(ring.snapshot(len(rows)))
        return ring.write(rows, labels)

    if write.timing is Timing.BEFORE_SCORING:
        return write_now() if is_kept else ring.preview(rows, labels)
    later.append(write_now)
    return ring.contents()


def _entries(write: QueueWrite, batch: Batch) -> tuple[Tensor, Tensor | None]:
    rows = torch.cat([batch.all[name].detach() for name in write.rows]).to(write.ring.dtype)
    labels = torch.cat([batch.all[name] for name in write.labels]) if write.labels else None
    if write.mask is None:
        return rows, labels
    (chosen,) = torch.where(batch.all[write.mask])
    return rows[chosen], None if labels is None else labels[chosen]
