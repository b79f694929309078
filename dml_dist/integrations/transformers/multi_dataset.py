"""Makes all ranks of a sentence-transformers trainer draw from the same dataset in each step.

Accelerate hands consecutive batches to different ranks. So the trainer's multi-dataset sampler chooses among
global batches, and each one is then split into one batch per rank.
"""

from collections.abc import Iterator
from functools import wraps
from itertools import chain, islice
from typing import Any

import numpy as np


def draw_from_one_dataset_per_step(trainer: Any) -> None:
    make_sampler = trainer.get_multi_dataset_batch_sampler

    @wraps(make_sampler)
    def make_aligned_sampler(dataset: Any, batch_samplers: list[Any], *args: Any, **kwargs: Any) -> Any:
        ranks = trainer.accelerator.num_processes
        if ranks == 1 or trainer.accelerator.split_batches:  # the ranks share each batch already
            return make_sampler(dataset, batch_samplers, *args, **kwargs)
        merged = [GlobalBatches(sampler, ranks) for sampler in batch_samplers]
        return PerRankBatches(make_sampler(dataset, merged, *args, **kwargs), batch_samplers[0], ranks)

    trainer.get_multi_dataset_batch_sampler = make_aligned_sampler


class GlobalBatches:
    """Joins each `ranks` consecutive batches of one dataset's sampler into one."""

    def __init__(self, sampler: Any, ranks: int) -> None:
        self.sampler = sampler
        self.ranks = ranks
        self.batch_size = sampler.batch_size * ranks
        self.drop_last = sampler.drop_last

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.ranks)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self.sampler)
        while group := list(islice(batches, self.ranks)):
            if len(group) == self.ranks or not self.drop_last:
                yield list(chain(*group))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)


class PerRankBatches:
    """Splits each batch of `sampler` into `ranks` consecutive ones, which are like those of `like`."""

    def __init__(self, sampler: Any, like: Any, ranks: int) -> None:
        self.sampler = sampler
        self.ranks = ranks
        self.drop_last = like.drop_last
        # Given a size, Accelerate would skip each step that has a shorter batch.
        self.batch_size = like.batch_size if like.drop_last else None

    def __len__(self) -> int:
        return len(self.sampler) * self.ranks

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self.sampler:
            if len(batch) >= self.ranks:  # their collator takes no empty batch
                yield from (part.tolist() for part in np.array_split(batch, self.ranks))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
