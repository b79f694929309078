"""The adapter between our queue storage and the attributes of pml's CrossBatchMemory, in both directions."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..base.checks import require_positive_int
from ..base.modules import Attributes
from .checkpoint import check_saved_queue
from .owner import QueueOwner
from .sharded_storage import ShardedStorage
from .storage import FORMAT_VERSION, QueueStorage

PML_BUFFERS = {"rows": "embedding_memory", "labels": "label_memory"}  # by the name of our column


def _column_property(column: str, doc: str) -> Any:
    return property(
        lambda self: self._storage().columns[column],
        lambda self, value: self._storage().set_column(column, value),
        doc=doc,
    )


def _forwarding_property(owner: str, name: str, doc: str | None = None) -> Any:
    return property(
        lambda self: getattr(getattr(self, owner), name),
        lambda self, value: setattr(getattr(self, owner), name, value),
        doc=doc,
    )


class EmbeddingQueueOwner(QueueOwner):
    """A loss with a queue of the columns "rows" and "labels", which it shows under pml's names."""

    embedding_memory: Tensor = _column_property("rows", "(memory_size, embedding_size), or a shard of it.")
    label_memory: Tensor = _column_property("labels", "(memory_size,) in int64, or this rank's shard.")
    queue_idx: int = _forwarding_property("queue", "next_slot", "The slot that is written next.")
    has_been_filled: bool = _forwarding_property("queue", "is_full", "Whether every slot has been written.")

    @property
    def embedding_size(self) -> int:
        return self.queue.columns["rows"].shape[1]

    def _make_queue(self, embedding_size: int, memory_size: int, sharded: bool = False) -> None:
        require_positive_int("embedding_size", embedding_size)
        require_positive_int("memory_size", memory_size)
        examples = {"rows": torch.empty(embedding_size), "labels": torch.tensor(0)}
        self.queue = (ShardedStorage if sharded else QueueStorage)(memory_size, examples)

    def _check_state(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        keys = self._column_keys(prefix)
        if prefix + PML_BUFFERS["rows"] in state and keys["rows"] not in state:  # the state of pml's queue
            for column, buffer in PML_BUFFERS.items():
                if prefix + buffer in state:
                    state[keys[column]] = state.pop(prefix + buffer)
            _add_missing_position(state, keys["rows"], f"{prefix}queue._extra_state")
        return super()._check_state(state, prefix)


class PmlStorage(QueueStorage):
    """Storage that lives in a pml CrossBatchMemory. It saves the position, which pml does not."""

    next_slot: int = _forwarding_property("memory", "queue_idx")
    is_full: bool = _forwarding_property("memory", "has_been_filled")

    def __init__(self, memory: nn.Module) -> None:
        super().__init__(0, {})
        self._memory = (memory,)  # in a tuple, or it would become a submodule and be saved twice

    @property
    def memory(self) -> Any:
        return self._memory[0]

    @property
    def columns(self) -> dict[str, Tensor]:
        return {column: getattr(self.memory, buffer) for column, buffer in PML_BUFFERS.items()}

    def set_column(self, name: str, tensor: Tensor) -> None:
        setattr(self.memory, PML_BUFFERS[name], tensor)

    @property
    def is_training(self) -> bool:
        return self.memory.training

    def accept(self, column: str, name: str, rows: Tensor) -> None:
        super().accept(column, name, rows)
        if (labels := self.columns["labels"]).dtype != torch.int64:  # pml gives them the last batch's dtype
            self.set_column("labels", labels.long())

    def check_state(self, state: dict[str, Any], memory_prefix: str, prefix: str) -> None:
        """Raise unless `state` fits. The prefixes are those of pml's module and of this one."""
        keys = {column: memory_prefix + buffer for column, buffer in PML_BUFFERS.items()}
        _add_missing_position(state, keys["rows"], f"{prefix}_extra_state")
        check_saved_queue(self, state, keys, f"{prefix}_extra_state")


def copy_of_state(memory: nn.Module) -> Attributes:
    """Copies of a pml CrossBatchMemory's state, for `override_attributes`, so that its writes do not last."""
    names = *PML_BUFFERS.values(), "queue_idx", "has_been_filled"
    return {(memory, name): copy.deepcopy(getattr(memory, name)) for name in names}


def _add_missing_position(state: dict[str, Any], rows_key: str, position_key: str) -> None:
    """pml fills its queue from slot 0, so the rows after the last non-zero one were never written."""
    rows = state.get(rows_key)
    if position_key in state or not isinstance(rows, Tensor) or rows.ndim != 2 or len(rows) == 0:
        return
    written = rows.any(dim=1).nonzero()
    filled = int(written[-1]) + 1 if len(written) else 0
    if filled == len(rows):
        warnings.warn(
            "This pml checkpoint holds a full queue but not its position, so writing resumes at slot 0 "
            "and the rows are not replaced oldest first until the queue has turned over once.",
            stacklevel=2,
        )
    state[position_key] = torch.tensor([FORMAT_VERSION, filled % len(rows), filled])
