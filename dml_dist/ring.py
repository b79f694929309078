"""The queue's storage: a ring of rows and labels. No collectives."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .errors import InputError

FORMAT_VERSION = 1


@dataclass
class Draft:
    """Rows that are in the ring for now. They stay only if the step succeeded in training mode."""

    slots: Tensor
    succeeded: bool = False


class Ring(nn.Module):
    """The logic of the ring, over a `store` with the four attributes of pml's CrossBatchMemory.

    Its extra state is one int64 tensor: the format version, the next slot, and the number of written slots.
    """

    def __init__(self) -> None:
        super().__init__()
        self.verified = False  # whether the ranks have compared contents since they were last replaced

    @property
    def store(self) -> Any:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return int(self.store.embedding_memory.shape[0])

    @property
    def width(self) -> int:
        return int(self.store.embedding_memory.shape[1])

    @property
    def filled(self) -> int:
        return self.size if self.store.has_been_filled else int(self.store.queue_idx)

    def contents(self) -> tuple[Tensor, Tensor]:
        """Views of the written rows and their labels. The next write changes them."""
        return self.store.embedding_memory[: self.filled], self.store.label_memory[: self.filled]

    def facts(self) -> dict[str, object]:
        return {
            "mode": "train()" if self.store.training else "eval()",
            "memory_size": self.size,
            "embedding_size": self.width,
            "queue dtype": self.store.embedding_memory.dtype,
            "queue position (was it restored or reset on some ranks only?)": (
                f"slot {int(self.store.queue_idx)} with {self.filled} rows written"
            ),
        }

    def checksum(self) -> str:
        value = 0
        for tensor in self.contents():
            for block in tensor.split(4096) if len(tensor) else ():
                value = zlib.crc32(block.cpu().contiguous().view(torch.uint8).numpy().data, value)
        return f"checksum {value:08x}"

    def admit(self, name: str, rows: Tensor) -> None:
        """Check the width of `rows` and move the ring to their device, as pml does."""
        if rows.shape[1] != self.width:
            raise InputError(f"{name} has width {rows.shape[1]}, but embedding_size is {self.width}")
        with torch.inference_mode(False):
            self.store.embedding_memory = self.store.embedding_memory.to(rows.device)
            self.store.label_memory = self.store.label_memory.to(rows.device, torch.int64)

    def require_room(self, rows: int) -> None:
        if rows > self.size:
            raise InputError(f"the ranks have {rows} rows to enqueue in all, but memory_size is {self.size}")

    def as_stored(self, rows: Tensor) -> Tensor:
        return rows.detach().to(self.store.embedding_memory.dtype)

    def write(self, rows: Tensor, labels: Tensor) -> None:
        self._put(self._next_slots(len(rows)), rows, labels)
        self._advance(len(rows))

    @contextmanager
    def drafting(self, rows: Tensor, labels: Tensor) -> Iterator[Draft]:
        """Write for the duration of the body. Only the overwritten rows are copied, to undo it."""
        store, draft = self.store, Draft(self._next_slots(len(rows)))
        position = store.queue_idx, store.has_been_filled
        overwritten = store.embedding_memory[draft.slots], store.label_memory[draft.slots]
        try:
            self._put(draft.slots, rows, labels)
            self._advance(len(rows))
            yield draft
        finally:
            if not (draft.succeeded and store.training):
                self._put(draft.slots, *overwritten)
                store.queue_idx, store.has_been_filled = position

    def reset(self) -> None:
        self.store.embedding_memory.zero_()
        self.store.label_memory.zero_()
        self.store.queue_idx, self.store.has_been_filled = 0, False

    def get_extra_state(self) -> Tensor:
        return torch.tensor([FORMAT_VERSION, int(self.store.queue_idx), self.filled], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        _, position, filled = state.tolist()
        self.store.queue_idx, self.store.has_been_filled = position, filled == self.size
        self.verified = False

    def _next_slots(self, count: int) -> Tensor:
        start = int(self.store.queue_idx)
        return torch.arange(start, start + count, device=self.store.embedding_memory.device) % self.size

    def _put(self, slots: Tensor, rows: Tensor, labels: Tensor) -> None:
        self.store.embedding_memory.index_copy_(0, slots, self.as_stored(rows))
        self.store.label_memory.index_copy_(0, slots, labels)

    def _advance(self, count: int) -> None:
        end = int(self.store.queue_idx) + count
        self.store.has_been_filled = self.store.has_been_filled or end >= self.size
        self.store.queue_idx = end % self.size


class _Unbuffered(nn.Module):
    """A tensor that is saved and follows `.to()` like a buffer, but that DDP does not broadcast."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_Unbuffered":
        with torch.inference_mode(False):
            moved = fn(self.tensor)
            self.tensor = moved if self.tensor.is_floating_point() else self.tensor.to(moved.device)
        return self

    def get_extra_state(self) -> Tensor:
        # A copy, so that saved rows keep matching the saved position, and a refused in-place load
        # (torch.distributed.checkpoint) has changed nothing.
        return self.tensor.clone()

    def set_extra_state(self, state: Tensor) -> None:
        if self.tensor.is_meta:
            self.tensor = torch.empty_like(self.tensor, device=state.device)
        self.tensor.copy_(state.detach())


class OwnRing(Ring):
    """A ring that holds its own storage."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        with torch.inference_mode(False):
            self.rows = _Unbuffered(torch.zeros(size, width))
            self.labels = _Unbuffered(torch.zeros(size, dtype=torch.int64))
        self.queue_idx = 0
        self.has_been_filled = False

    @property
    def store(self) -> "OwnRing":
        return self

    @property
    def embedding_memory(self) -> Tensor:
        return self.rows.tensor

    @embedding_memory.setter
    def embedding_memory(self, value: Tensor) -> None:
        self.rows.tensor = value

    @property
    def label_memory(self) -> Tensor:
        return self.labels.tensor

    @label_memory.setter
    def label_memory(self, value: Tensor) -> None:
        self.labels.tensor = value

    def __repr__(self) -> str:
        return f"Queue({self.filled} of {self.size} rows, width {self.width}, {self.embedding_memory.dtype})"


class BorrowedRing(Ring):
    """A ring over the buffers of a pml CrossBatchMemory. It adds the position that pml does not save."""

    def __init__(self, memory: nn.Module) -> None:
        super().__init__()
        self._memory = (memory,)  # in a tuple, or it would become a submodule and be saved twice

    @property
    def store(self) -> nn.Module:
        return self._memory[0]
