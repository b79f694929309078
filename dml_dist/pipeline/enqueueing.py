"""Makes a call's queue writes transactional: they last only if the call succeeds in training mode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from ..queues.contents import Contents
from .batch import Batch
from .call import QueueWrite, Term


@contextmanager
def enqueue_transaction(terms: Sequence[Term], batches: Sequence[Batch]) -> Iterator[list[Batch]]:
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


def _contents(
    write: QueueWrite, batch: Batch, undo: ExitStack, later: list[Callable[[], object]]
) -> Contents:
    """The queue as the loss should see it. Writes now and registers an `undo`, or appends to `later`."""
    storage = write.storage
    if not write.before_scoring and not storage.is_training:
        return storage.contents()
    rows = _new_rows(write, batch)
    count = len(next(iter(rows.values())))
    storage.require_room(count)

    def write_now() -> Contents:
        undo.callback(storage.snapshot(count))
        return storage.write(rows)

    if write.before_scoring:
        return write_now() if storage.is_training else storage.preview(rows)
    later.append(write_now)
    return storage.contents()


def _new_rows(write: QueueWrite, batch: Batch) -> dict[str, Tensor]:
    columns = write.storage.columns
    rows = {
        column: torch.cat([batch.gathered[name].detach() for name in names]).to(columns[column].dtype)
        for column, names in write.sources.items()
    }
    if write.mask is None:
        return rows
    (chosen,) = torch.where(batch.gathered[write.mask])
    return {column: values[chosen] for column, values in rows.items()}
