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
class MaskedScores:
    """The scores of some anchors, one in each row, with some of their references."""

    scores: Tensor
    excluded: Tensor | None = None  # like `scores`: 1 where a cell does not count, and 0 where it does
    excluded_indices: Tensor | None = None  # in place of that mask: where such cells lie in memory
    is_last_use: bool = False  # True if nothing reads the scores after `logits`, which then overwrites them

    def transposed(self) -> "MaskedScores":
        """The same cells, with the references as the anchors."""
        return MaskedScores(
            self.scores.T, None if self.excluded is None else self.excluded.T, self.excluded_indices
        )

    def without(self, more: Tensor) -> "MaskedScores":
        """These cells, less those where the mask `more` is 1. It has their layout, and is overwritten."""
        if self.excluded is not None:
            more.clamp_(min=self.excluded)
        if self.excluded_indices is not None:
            in_memory_order(more).index_fill_(0, self.excluded_indices, 1)
        return MaskedScores(self.scores, more)

    def logits(self, scale: Number = 1, bias: Number = 0) -> Tensor:
        """gain * score + offset, or about MASKED. `bias` may have one entry for each row.

        The caller may overwrite the result.
        """
        logits = self.scores.mul_(scale) if self.is_last_use else self.scores * scale
        if isinstance(bias, Tensor):
            logits.add_(bias.unsqueeze(-1))
        elif bias != 0:
            logits.add_(bias)
        if self.excluded is not None:
            logits.add_(self.excluded, alpha=MASKED)
        if self.excluded_indices is not None:
            in_memory_order(logits).index_fill_(0, self.excluded_indices, MASKED)
        return logits

    @cached_property
    def excluded_per_anchor(self) -> Tensor:
        """The number of cells that the mask leaves out, in the dtype of the scores."""
        return self.scores.new_zeros(len(self.scores)) if self.excluded is None else self.excluded.sum(1)

    @cached_property
    def num_pairs(self) -> Tensor:
        """The number of cells that the mask lets through, in the dtype of the scores."""
        return self.scores.shape[1] - self.excluded_per_anchor


def in_memory_order(block: Tensor) -> Tensor:
    """A flat view of a contiguous matrix, or of the transpose of one."""
    return block.as_strided((block.numel(),), (1,))


def greater_mask(values: Tensor, limit: Number) -> Tensor:
    """`values > limit`, as ones and zeros of the dtype of `values`."""
    return torch.gt(values, limit, out=torch.empty_like(values))
