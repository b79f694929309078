"""The storage of every queue: a ring buffer with named columns. It issues no collective."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..base.migration import Migrating
from ..base.settings import checksum
from ..errors import InputError

Writes = list[tuple[slice, slice]]  # pairs of a range of slots and the range of new rows written there
FORMAT_VERSION = 1


class Contents(NamedTuple):
    """The written rows of each column. They have no gradient, and the next write may change them."""

    columns: Mapping[str, "References"]
    writes: Writes  # of this step's rows, if they are among them

    def slots(self, start: int, count: int, device: torch.device) -> Tensor:
        """The slots of this call's rows `start` to `start + count`. -1 is a slot in another rank's shard."""
        slots = torch.full((count,), -1, device=device)
        for target, source in self.writes:
            low, high = max(start, source.start), min(start + count, source.stop)
            if low < high:
                first = target.start + low - source.start
                torch.arange(first, first + high - low, out=slots[low - start : high - start])
        return slots


@dataclass
class Overlay:
    """`base` as it would be after `new_rows` were written to it. Only what is read is copied."""

    base: Tensor
    new_rows: Tensor
    writes: Writes

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, slots: slice | Tensor) -> Tensor:
        stored = result = self.base[slots]
        for target, source in self.writes:
            new_rows = self.new_rows[source]
            if isinstance(slots, Tensor):
                is_new = (slots >= target.start) & (slots < target.stop)
                replacements = new_rows[(slots - target.start).clamp_(0, len(new_rows) - 1)]
                result = torch.where(is_new[..., None], replacements, result)
                continue
            start, stop, _ = slots.indices(len(self))
            low, high = max(start, target.start), min(stop, target.stop)
            if low < high:
                result = result.clone() if result is stored else result
                result[low - start : high - start] = new_rows[low - target.start : high - target.start]
        return result


References = Tensor | Overlay  # rows that can be sliced and indexed


class QueueStorage(Migrating, nn.Module):
    """Each column is a tensor of shape (memory_size, ...), and a submodule under its name.

    The extra state is one int64 tensor: the format version, the next slot, and the number of written slots.
    """

    next_slot = 0
    is_full = False
    is_sharded = False
    was_loaded = False  # since the ranks last compared their queues

    def __init__(self, memory_size: int, examples: Mapping[str, Tensor]) -> None:
        """`examples` has one row for each column, which gives its shape and dtype."""
        super().__init__()
        for name, example in examples.items():
            self.add_module(name, _Column(allocate(memory_size, example.shape, like=example)))

    @property
    def columns(self) -> dict[str, Tensor]:
        return {name: column.tensor for name, column in vars(self)["_modules"].items()}

    def set_column(self, name: str, tensor: Tensor) -> None:
        getattr(self, name).tensor = tensor

    @property
    def memory_size(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def num_filled(self) -> int:
        return self.memory_size if self.is_full else int(self.next_slot)

    @property
    def is_training(self) -> bool:
        return self.training

    def describe(self) -> dict[str, object]:
        """What the ranks compare in each call."""
        position = f"slot {int(self.next_slot)} with {self.num_filled} rows written"
        return {
            "mode": "train()" if self.is_training else "eval()",
            "memory_size": self.memory_size,
            "sharded": self.is_sharded,
            "queue columns": {
                name: (tuple(each.shape[1:]), each.dtype) for name, each in self.columns.items()
            },
            "queue position (was it restored or reset on some ranks only?)": position,
        }

    def describe_contents(self) -> dict[str, object]:
        """What the ranks compare on the first call and after a load. This syncs the device."""
        written = (column[:] for column in self.contents().columns.values())
        return {"queue contents (was it restored on some ranks only?)": checksum(written)}

    def accept(self, column: str, name: str, rows: Tensor) -> None:
        """Checks that `rows`, called `name` in errors, fit `column`, and moves the queue to their device."""
        columns = self.columns
        given, stored = tuple(rows.shape[1:]), tuple(columns[column].shape[1:])
        if len(given) == len(stored) == 1 and given != stored:
            raise InputError(f"{name} has width {given[0]}, but the queue's rows have width {stored[0]}")
        if given != stored:
            raise InputError(f"{name} has rows of shape {given}, but the queue's have shape {stored}")
        if columns[column].device != rows.device:
            with torch.inference_mode(False):
                for key, tensor in columns.items():
                    self.set_column(key, tensor.to(rows.device))

    def require_room(self, count: int) -> None:
        if count > self.memory_size:
            raise InputError(
                f"the ranks have {count} rows to enqueue in all, but memory_size is {self.memory_size}. It "
                "must hold the global batch."
            )

    def contents(self) -> Contents:
        """The written rows, in slot order."""
        count = self._local_rows_below(self.num_filled)
        return Contents({name: column[:count] for name, column in self.columns.items()}, [])

    def write(self, rows: Mapping[str, Tensor], undo: ExitStack | None = None) -> Contents:
        """Appends rows, already in the stored dtypes, to some or all columns. Returns the new contents.

        Closing `undo` reverts the write. Only the overwritten slots are copied for that.
        """
        columns, count = self.columns, len(next(iter(rows.values())))
        writes = self._plan_writes(count)
        if undo is not None:
            undo.callback(setattr, self, "next_slot", self.next_slot)
            undo.callback(setattr, self, "is_full", self.is_full)
        for target, source in writes:
            for name, values in rows.items():
                slots = columns[name][target]
                if undo is not None:
                    undo.callback(slots.copy_, slots.clone())
                slots.copy_(values[source])
        wraps, self.next_slot = divmod(int(self.next_slot) + count, self.memory_size)
        self.is_full = self.is_full or wraps > 0
        return self.contents()._replace(writes=writes)

    def preview(self, rows: Mapping[str, Tensor]) -> Contents:
        """What `write` would return for rows of all the columns, without writing."""
        count = len(next(iter(rows.values())))
        writes = self._plan_writes(count)
        filled = self._local_rows_below(min(self.memory_size, self.num_filled + count))
        overlays = {name: Overlay(each[:filled], rows[name], writes) for name, each in self.columns.items()}
        return Contents(overlays, writes)

    def reset(self) -> None:
        for column in self.columns.values():
            column.zero_()
        self.next_slot, self.is_full = 0, False

    def get_extra_state(self) -> Tensor:
        return torch.tensor([FORMAT_VERSION, int(self.next_slot), self.num_filled], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        _, self.next_slot, filled = state.tolist()
        self.is_full = filled == self.memory_size
        self.was_loaded = True

    def __repr__(self) -> str:
        columns = (f"{name}: {tuple(each.shape[1:])} {each.dtype}" for name, each in self.columns.items())
        return f"Queue({self.num_filled} of {self.memory_size} rows, {', '.join(columns)})"

    def _local_rows_below(self, slot: int) -> int:
        """How many of the slots below `slot` this rank stores."""
        return slot

    def _plan_writes(self, count: int) -> Writes:
        """Where the next `count` rows go: one range of slots, or two if they wrap around."""
        first = int(self.next_slot)
        head = min(count, self.memory_size - first)
        writes = (slice(first, first + head), slice(0, head)), (slice(0, count - head), slice(head, count))
        return [(target, source) for target, source in writes if source.stop > source.start]


def allocate(count: int, row_shape: Sequence[int], like: Tensor) -> Tensor:
    try:
        with torch.inference_mode(False):
            return like.new_zeros(count, *row_shape)
    except (RuntimeError, TypeError) as error:
        gibibytes = count * math.prod(row_shape) * like.element_size() / 2**30
        raise InputError(
            f"a queue of memory_size={count} with rows of shape {tuple(row_shape)} needs {gibibytes:,.0f} "
            "GiB, which could not be allocated"
        ) from error


class _Column(nn.Module):
    """A tensor that is saved and follows `.to()` like a buffer, but that DDP does not broadcast."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_Column":
        with torch.inference_mode(False):
            moved = fn(self.tensor)
            if self.tensor.is_meta:  # `to_empty` leaves garbage, and an unwritten slot must hold zeros
                moved.zero_()
            is_cast_integer = moved.dtype != self.tensor.dtype and not self.tensor.is_floating_point()
            self.tensor = self.tensor.to(moved.device) if is_cast_integer else moved
        return self

    def get_extra_state(self) -> Tensor:
        # A copy, so that the saved rows keep matching the saved position. And torch.distributed.checkpoint
        # loads into this tensor in place, which must change nothing if the load is then refused.
        return self.tensor.clone()

    def set_extra_state(self, state: Tensor) -> None:
        if self.tensor.is_meta:
            self.tensor = torch.empty_like(self.tensor, device=state.device)
        self.tensor.copy_(state.detach())
