"""A queue as one step sees it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Runs = list[tuple[slice, slice]]  # rows of the storage, each with the step's entries that go there


class Contents(NamedTuple):
    """The written rows and labels. They carry no gradient, have the queue's dtype, and will soon change."""

    rows: "Tensor | Overlay"
    labels: Tensor
    runs: Runs

    def slots(self, start: int, count: int) -> Tensor:
        """The rows at which `count` of this step's entries lie, from `start` on. -1 is on another rank."""
        slots = self.labels.new_full((count,), -1)
        for rows, entries in self.runs:
            low, high = max(start, entries.start), min(start + count, entries.stop)
            if low < high:
                first = rows.start + low - entries.start
                torch.arange(first, first + high - low, out=slots[low - start : high - start])
        return slots


@dataclass
class Overlay:
    """`base` as it would be with `entries` written to it. Only what is asked for is copied."""

    base: Tensor
    entries: Tensor
    runs: Runs

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, slots: slice | Tensor) -> Tensor:
        block = found = self.base[slots]
        for rows, entries in self.runs:
            if isinstance(slots, Tensor):
                inside = (slots >= rows.start) & (slots < rows.stop)
                fresh = self.entries[entries][(slots - rows.start).clamp_(0, rows.stop - rows.start - 1)]
                found = torch.where(inside[..., None], fresh, found)
                continue
            start, stop, _ = slots.indices(len(self))
            low, high = max(start, rows.start), min(stop, rows.stop)
            if low < high:
                found = found.clone() if found is block else found
                found[low - start : high - start] = self.entries[entries][
                    low - rows.start : high - rows.start
                ]
        return found
