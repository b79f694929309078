"""A block of the score matrix, with the cells that do not count masked out."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..base.autograd import Number

# The logit of a cell that does not count. It is finite, so that an anchor without cells has a gradient of 0
# and not NaN. Masks are added in, which on a CPU is ten times as fast as masked_fill.
MASKED = -1e30


@dataclass
class Cells:
    """The scores of some anchors, one in each row, with some of their references."""

    scores: Tensor
    dropped: Tensor | None = None  # like `scores`: 1 where a cell does not count, and 0 where it does
    dropped_places: Tensor | None = None  # in place of that mask: where such cells lie in memory
    is_last_use: bool = False  # True if nothing reads the scores after `logits`, which then overwrites them

    def transposed(self) -> "Cells":
        """The same cells, with the references as the anchors."""
        return Cells(self.scores.T, None if self.dropped is None else self.dropped.T, self.dropped_places)

    def without(self, more: Tensor) -> "Cells":
        """These cells, less those where the mask `more` is 1. It has their layout, and is overwritten."""
        if self.dropped is not None:
            more.clamp_(min=self.dropped)
        if self.dropped_places is not None:
            in_memory_order(more).index_fill_(0, self.dropped_places, 1)
        return Cells(self.scores, more)

    def logits(self, gain: Number = 1, offset: Number = 0) -> Tensor:
        """gain * score + offset, or about MASKED. `offset` may have one entry for each row.

        The caller may overwrite the result.
        """
        logits = self.scores.mul_(gain) if self.is_last_use else self.scores * gain
        if isinstance(offset, Tensor):
            logits.add_(offset.unsqueeze(-1))
        elif offset != 0:
            logits.add_(offset)
        if self.dropped is not None:
            logits.add_(self.dropped, alpha=MASKED)
        if self.dropped_places is not None:
            in_memory_order(logits).index_fill_(0, self.dropped_places, MASKED)
        return logits

    @cached_property
    def dropped_per_anchor(self) -> Tensor:
        """The number of cells that the mask leaves out, in the dtype of the scores."""
        return self.scores.new_zeros(len(self.scores)) if self.dropped is None else self.dropped.sum(1)

    @cached_property
    def members(self) -> Tensor:
        """The number of cells that the mask lets through, in the dtype of the scores."""
        return self.scores.shape[1] - self.dropped_per_anchor


def in_memory_order(block: Tensor) -> Tensor:
    """A flat view of a contiguous matrix, or of the transpose of one."""
    return block.as_strided((block.numel(),), (1,))


def above(values: Tensor, limit: Number) -> Tensor:
    """`values > limit`, as ones and zeros of the dtype of `values`."""
    return torch.gt(values, limit, out=torch.empty_like(values))
