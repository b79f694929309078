"""Which part of a sharded tensor a rank holds."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..base.tensors import even_share
from ..errors import CheckpointError

COLLECT = "Use torch.distributed.checkpoint, or collect the whole with dml_dist.gather_state before saving."


class ShardSpec(NamedTuple):
    """A rank holds these `ranges` of (start, length) along `dim`, concatenated. `length` is the full size."""

    dim: int
    length: int
    ranges: tuple[tuple[int, int], ...]

    @classmethod
    def even_split(cls, dim: int, start: int, stop: int, rank: int, ranks: int) -> "ShardSpec":
        """A rank's share of the range from `start` to `stop`, as `tensor_split` divides it."""
        share = even_share(stop - start, rank, ranks)
        return cls(dim, stop, ((start + share.start, share.stop - share.start),))

    def repeat_entries(self, factor: int) -> "ShardSpec":
        """The same shard, after each entry along `dim` has become `factor` consecutive ones."""
        ranges = tuple((start * factor, length * factor) for start, length in self.ranges)
        return ShardSpec(self.dim, self.length * factor, ranges)

    @property
    def local_size(self) -> int:
        return sum(length for _, length in self.ranges)

    @property
    def is_whole(self) -> bool:
        return self.ranges == ((0, self.length),)

    def take_local(self, whole: Tensor) -> Tensor:
        if self.is_whole:
            return whole
        return torch.cat([whole.narrow(self.dim, start, length) for start, length in self.ranges], self.dim)

    def require_whole(self, what: str) -> None:
        if not self.is_whole:
            raise CheckpointError(
                f"{what} holds the shard of another rank, or of another number of ranks. {COLLECT}"
            )
