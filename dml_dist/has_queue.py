"""What our two modules with a queue of their own share."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .checkpoint import prepare_own_queue
from .comm.agreement import agreement
from .comm.payload import Shard, gather_rows
from .inputs import require_positive_int, tensor_facts
from .module import DistributedModule
from .ring import OwnRing


def _of_queue(name: str, doc: str) -> Any:
    return property(
        lambda self: getattr(self.queue, name), lambda self, value: setattr(self.queue, name, value), doc=doc
    )


class HasQueue(DistributedModule):
    """A module with a queue that is identical on every rank, under the attribute names of pml's."""

    queue: OwnRing

    embedding_memory: Tensor = _of_queue("embedding_memory", "(memory_size, embedding_size): the rows.")
    label_memory: Tensor = _of_queue("label_memory", "(memory_size,) int64: their labels.")
    queue_idx: int = _of_queue("queue_idx", "The slot that is written next.")
    has_been_filled: bool = _of_queue("has_been_filled", "Whether every slot has been written.")

    def _make_queue(self, embedding_size: int, memory_size: int) -> None:
        require_positive_int("embedding_size", embedding_size)
        require_positive_int("memory_size", memory_size)
        self.queue = OwnRing(memory_size, embedding_size)
        self.register_load_state_dict_pre_hook(_before_load)

    @property
    def embedding_size(self) -> int:
        return self.queue.width

    @property
    def memory_size(self) -> int:
        return self.queue.size

    def reset_queue(self) -> None:
        """Empty the queue in place. Call it on every rank. Collectives: none."""
        self.queue.reset()

    def _enqueue(self, name: str, like: object, read: Callable[[], tuple[Tensor, Tensor]]) -> None:
        """`read` checks this rank's arguments and returns its rows and int64 labels."""
        channel = self._channel(like, ".enqueue")
        with agreement(channel) as header:
            rows, labels = read()
            self.queue.admit(name, rows)
            header.facts |= tensor_facts(name, rows) | self.queue.facts()
            header.numbers = len(rows), self._is_unsettled([self.queue])
        if any(unsettled for _, unsettled in header.by_rank):
            self._settle(channel, [self.queue], [*self.parameters(), *self.buffers()])
        counts = [int(count) for count, _ in header.by_rank]
        self.queue.require_room(sum(counts))
        rows, labels = gather_rows(
            channel, [Shard(self.queue.as_stored(rows), counts), Shard(labels, counts)]
        )
        if torch.isfinite(rows).all():
            self.queue.write(rows, labels)
        else:
            warnings.warn(f"{channel.call} wrote nothing: some rank has a non-finite row.", stacklevel=2)


def _before_load(module: HasQueue, state: dict[str, Any], prefix: str, *_: object) -> None:
    prepare_own_queue(module.queue, state, prefix)
