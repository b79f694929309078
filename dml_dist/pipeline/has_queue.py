"""What our modules with a queue of their own share."""

from typing import Any

from torch import Tensor

from ..base.checks import require_positive_int
from ..base.cuts import Cut
from ..comm.collecting import for_state_dict
from ..comm.groups import rank_and_size
from ..comm.pieces import Piece, own_part, unpacked
from ..objectives.enqueue import Enqueue
from ..queues.checkpoint import check_shapes, own_keys, prepare_own_queue
from ..queues.ring import OwnRing
from ..queues.sharded import ShardedRing
from .call import Call, Inputs, QueueWrite, Term, Timing
from .module import DistributedModule


def _of_queue(name: str, doc: str) -> Any:
    return property(
        lambda self: getattr(self._assigned_queue(), name),
        lambda self, value: setattr(self._assigned_queue(), name, value),
        doc=doc,
    )


class HasQueue(DistributedModule):
    """A module with a queue that is identical on every rank, under the attribute names of pml's."""

    queue: OwnRing

    embedding_memory: Tensor = _of_queue(
        "embedding_memory", "(memory_size, embedding_size): the rows, or a shard's."
    )
    label_memory: Tensor = _of_queue("label_memory", "(memory_size,) int64: their labels.")
    queue_idx: int = _of_queue("queue_idx", "The slot that is written next.")
    has_been_filled: bool = _of_queue("has_been_filled", "Whether every slot has been written.")

    def _make_queue(self, embedding_size: int, memory_size: int, sharded: bool = False) -> None:
        require_positive_int("embedding_size", embedding_size)
        require_positive_int("memory_size", memory_size)
        self.queue = (ShardedRing if sharded else OwnRing)(memory_size, embedding_size)

    @property
    def embedding_size(self) -> int:
        return self.queue.width

    @property
    def memory_size(self) -> int:
        return self.queue.size if "queue" in vars(self)["_modules"] else 0

    def reset_queue(self) -> None:
        """Empty the queue in place. Call it on every rank. Collectives: none."""
        if self.memory_size:
            self.queue.reset()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        queue = self._assigned_queue() if self.memory_size else None
        state = super().state_dict(*args, **kwargs)
        if isinstance(queue, ShardedRing) and not queue.cut.is_whole:
            for key in own_keys(kwargs.get("prefix", "".join(args[1:2])))[:2]:
                state[key] = for_state_dict(state[key], queue.cut, self.group)
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.memory_size:
            state |= checked_state(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *args)

    def _assigned_queue(self) -> OwnRing:
        if isinstance(self.queue, ShardedRing):
            self.queue.assign(*rank_and_size(self.group))
        return self.queue

    def _enqueueing(self, inputs: Inputs) -> Call:
        """A call that only writes all of `inputs`."""
        write = QueueWrite(
            self._assigned_queue(), Timing.UNCONDITIONALLY, tuple(inputs.rows), tuple(inputs.tags)
        )
        return Call(inputs, [Term(Enqueue(f"{type(self).__name__}.enqueue"), queue=write)])


def checked_state(module: HasQueue, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """Raise unless `state` fits. Returns the rows and labels that this rank is to load."""
    queue, keys = module._assigned_queue(), own_keys(prefix)[:2]
    cut = queue.cut if isinstance(queue, ShardedRing) else Cut(0, queue.size, ((0, queue.size),))
    for key in filter(state.__contains__, keys):
        if (found := unpacked(state[key]))[0] is not None:
            state[key] = Piece(found[1], found[0])
    prepare_own_queue(queue, state, prefix)
    check_shapes(module, state, prefix)
    return {key: own_part(cut, state[key], key) for key in keys if key in state}
