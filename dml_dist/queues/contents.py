"""A queue as one step sees it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Contents(NamedTuple):
    """The written rows and labels. They carry no gradient, have the queue's dtype, and will soon change."""

    rows: Any  # a Tensor or an Overlay
    labels: Tensor
    first: int  # the slot of this step's first entry
    size: int
    dtype: torch.dtype

    def slots(self, start: int, count: int) -> Tensor | int:
        """Where some of this step's entries lie: the first slot, if the others follow it."""
        first = (self.first + start) % self.size
        if first + count <= self.size:
            return first
        return torch.arange(first, first + count, device=self.labels.device) % self.size


@dataclass
class Overlay:
    """`base` as it would be with `rows` written from slot `first` on. Only what is asked for is copied."""

    base: Tensor
    rows: Tensor
    first: int
    size: int

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, slots: slice | Tensor) -> Tensor:
        if isinstance(slots, Tensor):
            entries = (slots - self.first) % self.size
            fresh = self.rows[entries.clamp(max=len(self.rows) - 1)]
            return torch.where((entries < len(self.rows))[..., None], fresh, self.base[slots])
        start, stop, _ = slots.indices(len(self))
        block = found = self.base[slots]
        for first in (self.first, self.first - self.size):
            low, high = max(start, first), min(stop, first + len(self.rows))
            if low < high:
                found = found.clone() if found is block else found
                found[low - start : high - start] = self.rows[low - first : high - first]
        return found
