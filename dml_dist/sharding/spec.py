"""Which part of a sharded tensor a rank holds."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import CheckpointError

COLLECT = "Use torch.distributed.checkpoint, or collect the whole with dml_dist.gather_state before saving."


class Cut(NamedTuple):
    """Runs of (start, length) along one axis of `length`, which lie side by side in the rank's tensor."""

    dim: int
    length: int
    runs: tuple[tuple[int, int], ...]

    @classmethod
    def evenly(cls, dim: int, start: int, stop: int, rank: int, ranks: int) -> "Cut":
        """Of the range from `start` to `stop`, as `tensor_split` cuts."""
        least, more = divmod(stop - start, ranks)
        return cls(dim, stop, ((start + rank * least + min(rank, more), least + (rank < more)),))

    def times(self, factor: int) -> "Cut":
        """The same cut, where each entry has become `factor` consecutive ones."""
        runs = tuple((start * factor, length * factor) for start, length in self.runs)
        return Cut(self.dim, self.length * factor, runs)

    @property
    def held(self) -> int:
        return sum(length for _, length in self.runs)

    @property
    def is_whole(self) -> bool:
        return self.runs == ((0, self.length),)

    def taken_from(self, whole: Tensor) -> Tensor:
        return (
            whole
            if self.is_whole
            else torch.cat([whole.narrow(self.dim, *run) for run in self.runs], self.dim)
        )

    def require_whole(self, what: str) -> None:
        if not self.is_whole:
            raise CheckpointError(
                f"{what} holds the shard of another rank, or of another number of ranks. {COLLECT}"
            )
