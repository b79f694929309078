"""What our modules with a queue of their own share."""

from typing import Any

from torch import Tensor

from ..base.checks import require_positive_int
from ..objectives.enqueue import Enqueue
from ..queues.checkpoint import check_shapes, prepare_own_queue
from ..queues.ring import OwnRing
from .inputs import Inputs, Term
from .module import DistributedModule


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
        return self.queue.size if "queue" in vars(self)["_modules"] else 0

    def reset_queue(self) -> None:
        """Empty the queue in place. Call it on every rank. Collectives: none."""
        if self.memory_size:
            self.queue.reset()

    def _enqueueing(self, inputs: Inputs) -> tuple[Inputs, list[Term]]:
        return inputs, [Term(Enqueue(f"{type(self).__name__}.enqueue", *inputs.rows), queue=self.queue)]


def _before_load(module: HasQueue, state: dict[str, Any], prefix: str, *_: object) -> None:
    prepare_own_queue(module.queue, state, prefix)
    check_shapes(module, state, prefix)
