"""A ring of which each rank keeps about an equal share of the slots."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

import torch

from ..base.cuts import Cut
from .contents import Runs
from .ring import OwnRing, allocate

GROWTH = 8  # a band is at most this share of the slots before it


@lru_cache
def cut_of_slots(size: int, rank: int, ranks: int) -> Cut:
    """The slots lie in bands, each shared evenly. The bands start thin, so that the ranks' work is even while
    the ring fills, and grow, so that a checkpoint in slot order has few blocks.
    """
    runs: list[tuple[int, int]] = []
    start = 0
    while start < size and ranks > 1:
        stop = min(size, start + ranks * max(1, start // (GROWTH * ranks)))
        runs += Cut.evenly(0, start, stop, rank, ranks).runs
        start = stop
    return Cut(0, size, tuple(runs) or ((0, size),))


class ShardedRing(OwnRing):
    """It has no storage until `assign` says which share is this rank's."""

    is_sharded = True

    def __init__(self, size: int, width: int) -> None:
        super().__init__(0, width)
        self.cut = Cut(0, size, ())

    @property
    def size(self) -> int:
        return self.cut.length

    def assign(self, rank: int, ranks: int) -> None:
        """Allocate that share, or keep it of a whole ring."""
        cut, old = cut_of_slots(self.size, rank, ranks), (self.embedding_memory, self.label_memory)
        if cut == self.cut:
            return
        with torch.inference_mode(False):
            if self.filled:
                self.cut.require_whole("this queue")
                self.embedding_memory, self.label_memory = (cut.taken_from(part) for part in old)
            else:
                self.embedding_memory, self.label_memory = allocate(cut.held, self.width, old[0])
        self.cut = cut

    def checksum(self) -> str:
        return "a shard"

    def _held_below(self, slot: int) -> int:
        starts, before = _index(self.cut)
        run = bisect_right(starts, slot) - 1
        return 0 if run < 0 else before[run] + min(slot - starts[run], self.cut.runs[run][1])

    def _runs(self, count: int) -> Runs:
        (starts, before), found = _index(self.cut), []
        for slots, entries in super()._runs(count):
            for run in range(max(0, bisect_right(starts, slots.start) - 1), bisect_right(starts, slots.stop)):
                start, length = self.cut.runs[run]
                low, high = max(start, slots.start), min(start + length, slots.stop)
                held, entry = before[run] + low - start, entries.start + low - slots.start
                found += [(slice(held, held + high - low), slice(entry, entry + high - low))] * (low < high)
        return found


@lru_cache
def _index(cut: Cut) -> tuple[list[int], list[int]]:
    """Each run's first slot, and the slots held before it."""
    return [start for start, _ in cut.runs], [0, *accumulate(length for _, length in cut.runs)]
