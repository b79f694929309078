"""A block of the score matrix, with a mask of the pairs to exclude."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..base.autograd import Number

# The logit of an excluded pair. It is finite, so that an anchor without pairs has a gradient of 0, not NaN.
# Masks are added to the logits, which on a CPU is ten times as fast as masked_fill.
MASKED = -1e30


@dataclass
class MaskedScores:
    """Scores of shape (anchors, references). At most one of the two exclusion fields is set."""

    scores: Tensor
    excluded: Tensor | None = None  # shape and dtype of `scores`: 1 for an excluded pair, 0 for any other
    excluded_indices: Tensor | None = None  # a sparse form: offsets of the excluded pairs in memory order

    def transposed(self) -> "MaskedScores":
        """The same pairs, with the references as the anchors."""
        excluded = None if self.excluded is None else self.excluded.T
        return MaskedScores(self.scores.T, excluded, self.excluded_indices)

    def without(self, more: Tensor) -> "MaskedScores":
        """Also excludes the pairs where `more` is 1. It must have the strides of `scores`, and is reused."""
        if self.excluded is not None:
            more.clamp_(min=self.excluded)
        if self.excluded_indices is not None:
            in_memory_order(more).index_fill_(0, self.excluded_indices, 1)
        return MaskedScores(self.scores, more)

    def logits(self, scale: Number = 1, bias: Number = 0, in_place: bool = False) -> Tensor:
        """scale * score + bias, or about MASKED for an excluded pair. `bias` may have one entry per row.

        The result is a new tensor, unless `in_place` overwrites the scores.
        """
        logits = self.scores.mul_(scale) if in_place else self.scores * scale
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
        """The number of pairs that `excluded` masks in each row, in the dtype of the scores."""
        return self.scores.new_zeros(len(self.scores)) if self.excluded is None else self.excluded.sum(1)

    @cached_property
    def num_pairs(self) -> Tensor:
        """The number of pairs that `excluded` leaves in each row, in the dtype of the scores."""
        return self.scores.shape[1] - self.excluded_per_anchor


def in_memory_order(block: Tensor) -> Tensor:
    """A flat view of a contiguous matrix, or of the transpose of one."""
    return block.as_strided((block.numel(),), (1,))


def greater_mask(values: Tensor, limit: Number) -> Tensor:
    """`values > limit`, as ones and zeros of the dtype of `values`."""
    return torch.gt(values, limit, out=torch.empty_like(values))
