"""The contents of a queue, as one call sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Writes = list[tuple[slice, slice]]  # pairs of a range of slots and the range of new rows written there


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
