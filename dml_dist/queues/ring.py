"""The queue's storage: a ring of rows and labels. No collectives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..base.settings import checksum
from ..errors import InputError
from .contents import Contents, Overlay, Runs

FORMAT_VERSION = 1


class Ring(nn.Module):
    """The logic of the ring, over a `store` with the four attributes of pml's CrossBatchMemory.

    Its extra state is one int64 tensor: the format version, the next slot, and the number of written slots.
    """

    is_sharded = False
    was_loaded = False  # since the ranks last compared their queues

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

    def contents(self) -> Contents:
        written = self._held_below(self.filled)
        return Contents(self.store.embedding_memory[:written], self.store.label_memory[:written], [])

    def facts(self) -> dict[str, object]:
        return {
            "mode": "train()" if self.store.training else "eval()",
            "memory_size": self.size,
            "sharded": self.is_sharded,
            "embedding_size": self.width,
            "queue dtype": self.dtype,
            "queue position (was it restored or reset on some ranks only?)": (
                f"slot {int(self.store.queue_idx)} with {self.filled} rows written"
            ),
        }

    def checksum(self) -> str:
        contents = self.contents()
        return checksum([contents.rows[:], contents.labels])

    def admit(self, name: str, rows: Tensor) -> None:
        """Check the width of `rows` and move the ring to their device, as pml does."""
        if rows.shape[1] != self.width:
            raise InputError(f"{name} has width {rows.shape[1]}, but embedding_size is {self.width}")
        store = self.store
        if store.embedding_memory.device != rows.device or store.label_memory.dtype != torch.int64:
            store.embedding_memory = store.embedding_memory.to(rows.device)
            store.label_memory = store.label_memory.to(rows.device, torch.int64)

    def require_room(self, rows: int) -> None:
        if rows > self.size:
            raise InputError(f"the ranks have {rows} rows to enqueue in all, but memory_size is {self.size}")

    @property
    def dtype(self) -> torch.dtype:
        return self.store.embedding_memory.dtype

    def write(self, rows: Tensor, labels: Tensor | None) -> Contents:
        """`rows` have the stored dtype. Returns the contents then, with where they went."""
        store, first, runs = self.store, int(self.store.queue_idx), self._runs(len(rows))
        for slots, entries in runs:
            store.embedding_memory[slots] = rows[entries]
            if labels is not None:
                store.label_memory[slots] = labels[entries]
        store.has_been_filled = store.has_been_filled or first + len(rows) >= self.size
        store.queue_idx = (first + len(rows)) % self.size
        return self.contents()._replace(runs=runs)

    def preview(self, rows: Tensor, labels: Tensor | None) -> Contents:
        """What `write` would return, without writing."""
        store, now = self.store, self.contents()
        if len(rows) == 0 or labels is None:
            return now
        filled, runs = self._held_below(min(self.size, self.filled + len(rows))), self._runs(len(rows))
        return now._replace(
            rows=Overlay(store.embedding_memory[:filled], rows, runs),
            runs=runs,
            labels=Overlay(store.label_memory[:filled], labels, runs)[:],
        )

    def snapshot(self, count: int) -> Callable[[], None]:
        """A function that undoes the next write of `count` rows. Only the slots in question are copied."""
        store, position = self.store, (self.store.queue_idx, self.store.has_been_filled)
        views = [
            part[slots]
            for slots, _ in self._runs(count)
            for part in (store.embedding_memory, store.label_memory)
        ]
        saved = [(view, view.clone()) for view in views]

        def restore() -> None:
            for view, values in saved:
                view.copy_(values)
            store.queue_idx, store.has_been_filled = position

        return restore

    def reset(self) -> None:
        self.store.embedding_memory.zero_()
        self.store.label_memory.zero_()
        self.store.queue_idx, self.store.has_been_filled = 0, False

    def get_extra_state(self) -> Tensor:
        return torch.tensor([FORMAT_VERSION, int(self.store.queue_idx), self.filled], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        _, position, filled = state.tolist()
        self.was_loaded = True
        self.store.queue_idx, self.store.has_been_filled = position, filled == self.size

    def _held_below(self, slot: int) -> int:
        return slot

    def _runs(self, count: int) -> Runs:
        """The next `count` slots, in at most two runs, each with the entries that go there."""
        first = int(self.store.queue_idx)
        head = min(count, self.size - first)
        runs = (slice(first, first + head), slice(0, head)), (slice(0, count - head), slice(head, count))
        return [(slots, entries) for slots, entries in runs if entries.stop > entries.start]


def allocate(size: int, width: int, like: Tensor | None = None) -> tuple[Tensor, Tensor]:
    try:
        with torch.inference_mode(False):
            rows = torch.zeros(size, width) if like is None else like.new_zeros(size, width)
            return rows, rows.new_zeros(size, dtype=torch.int64)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"a queue of memory_size={size} and embedding_size={width} needs "
            f"{size * (4 * width + 8) / 2**30:,.0f} GiB, which could not be allocated"
        ) from error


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
        self.rows, self.labels = (_Unbuffered(tensor) for tensor in allocate(size, width))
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
