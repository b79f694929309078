"""A queue of which each rank stores about an equal share of the slots."""

from bisect import bisect_right
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from ..sharding.spec import ShardSpec
from .storage import QueueStorage, Writes, allocate

GROWTH = 8  # a stripe is at most one eighth of the slots before it


class ShardedStorage(QueueStorage):
    """It is empty until `assign` says which share is this rank's, so it can be built without a group."""

    is_sharded = True

    def __init__(self, memory_size: int, examples: Mapping[str, Tensor]) -> None:
        super().__init__(0, examples)
        self.spec = ShardSpec(0, memory_size, ())

    @property
    def memory_size(self) -> int:
        return self.spec.length

    def assign(self, rank: int, ranks: int) -> None:
        """Allocate that rank's share. If this holds a whole queue so far, keep that share of it."""
        spec = _striped(self.memory_size, rank, ranks)
        if spec == self.spec:
            return
        if self.num_filled:
            self.spec.require_whole("this queue")
        with torch.inference_mode(False):
            for name, old in self.columns.items():
                if self.num_filled:
                    self.set_column(name, spec.take_local(old))
                else:
                    self.set_column(name, allocate(spec.local_size, old.shape[1:], like=old))
        self.spec = spec

    def describe_contents(self) -> dict[str, object]:
        return {"queue shards restored since the last call": self.was_loaded}

    def _local_rows_below(self, slot: int) -> int:
        starts, offsets = _starts_and_offsets(self.spec)
        index = bisect_right(starts, slot) - 1
        return 0 if index < 0 else offsets[index] + min(slot - starts[index], self.spec.ranges[index][1])

    def _plan_writes(self, count: int) -> Writes:
        starts, offsets = _starts_and_offsets(self.spec)
        writes = []
        for slots, source in super()._plan_writes(count):
            first = max(0, bisect_right(starts, slots.start) - 1)
            for index in range(first, bisect_right(starts, slots.stop)):
                start, length = self.spec.ranges[index]
                low, high = max(start, slots.start), min(start + length, slots.stop)
                if low < high:
                    row, new_row = offsets[index] + low - start, source.start + low - slots.start
                    writes.append((slice(row, row + high - low), slice(new_row, new_row + high - low)))
        return writes


@lru_cache
def _striped(memory_size: int, rank: int, ranks: int) -> ShardSpec:
    """The slots are divided into stripes, and each stripe is split evenly among the ranks.

    The first stripes are thin, so that the ranks have equal work while the queue fills. Later ones grow, so
    that a checkpoint in slot order has few blocks.
    """
    ranges: list[tuple[int, int]] = []
    start = 0
    while start < memory_size and ranks > 1:
        stop = min(memory_size, start + ranks * max(1, start // (GROWTH * ranks)))
        ranges += ShardSpec.even_split(0, start, stop, rank, ranks).ranges
        start = stop
    return ShardSpec(0, memory_size, tuple(ranges) or ((0, memory_size),))


@lru_cache
def _starts_and_offsets(spec: ShardSpec) -> tuple[list[int], list[int]]:
    """For each of this rank's ranges: its first slot, and its first row in the local tensors."""
    return [start for start, _ in spec.ranges], [0, *accumulate(length for _, length in spec.ranges)]
