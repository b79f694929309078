"""Which references are an anchor's positives and negatives, and scores with a mask of all the others."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..base.autograd import Number
from ..base.checks import to_common_dtype
from ..base.tensors import narrow_rows

# The logit of an excluded pair. It is finite, so that an anchor without pairs has a gradient of 0, not NaN.
# Masks are added to the logits, which on a CPU is ten times as fast as masked_fill.
MASKED = -1e30


class PairType(Enum):
    POSITIVES = auto()
    NEGATIVES = auto()


class Relation:
    """A new relation defines `excluded`, and then works on every backend."""

    def excluded(self, pair_type: PairType, rows: slice, columns: slice, like: Tensor) -> Tensor | None:
        """The mask for `like`, the block [rows, columns] of the score matrix, in its shape and dtype.

        It is 0 for the pairs of `pair_type` and 1 for all others. None excludes nothing.
        """
        raise NotImplementedError

    def add_to_self_pairs(self, block: Tensor, rows: slice, columns: slice, value: float) -> None:
        """Adds `value` in place to the entries of `block` that pair an anchor with its own copy."""


class AllNegative(Relation):
    """Every reference is a negative."""

    def excluded(self, pair_type: PairType, rows: slice, columns: slice, like: Tensor) -> Tensor | None:
        return torch.ones_like(like) if pair_type is PairType.POSITIVES else None


class Classes(NamedTuple):
    """Labels as small integers, stored in float32, which a CPU compares ten times as fast as int64."""

    of_anchors: Tensor  # in [0, anchors), ordered like the labels
    of_references: Tensor  # the number of anchors stands for a label that no anchor has


@dataclass
class SameLabel(Relation):
    """Positives have the anchor's label, and negatives another. An anchor's own copy is neither."""

    labels: Tensor
    reference_labels: Tensor
    # The index of each anchor's own copy among the references, or -1. An int n means n, n + 1, n + 2, ...
    self_index: Tensor | int | None = None

    @cached_property
    def classes(self) -> Classes:
        labels, reference_labels = to_common_dtype(
            self.labels.contiguous(), self.reference_labels.contiguous()
        )
        ordered = labels.sort().values
        of_anchors = torch.searchsorted(ordered, labels).float()
        if reference_labels is labels:
            return Classes(of_anchors, of_anchors)
        nearest = torch.searchsorted(ordered, reference_labels, out_int32=True)
        is_unmatched = pad(ordered, (0, 1)).index_select(0, nearest) != reference_labels
        return Classes(of_anchors, nearest.masked_fill_(is_unmatched, len(labels)).float())

    def excluded(self, pair_type: PairType, rows: slice, columns: slice, like: Tensor) -> Tensor:
        classes = narrow_rows(self.classes.of_anchors, rows).unsqueeze(1)
        reference_classes = narrow_rows(self.classes.of_references, columns)
        if pair_type is PairType.NEGATIVES:
            return torch.eq(classes, reference_classes, out=torch.empty_like(like))
        mask = torch.ne(classes, reference_classes, out=torch.empty_like(like))
        self.add_to_self_pairs(mask, rows, columns, 1)
        return mask

    def add_to_self_pairs(self, block: Tensor, rows: slice, columns: slice, value: float) -> None:
        if isinstance(self.self_index, int):
            block.diagonal(self.self_index + rows.start - columns.start).add_(value)
        elif self.self_index is not None and block.shape[1] > 0:
            self_index = self.self_index[rows, None] - columns.start
            inside = self_index.clamp(0, block.shape[1] - 1)
            block.scatter_add_(1, inside, (inside == self_index).to(block.dtype).mul_(value))

    def self_indices(self) -> Tensor | None:
        if isinstance(self.self_index, int):
            return torch.arange(len(self.labels), device=self.labels.device) + self.self_index
        return self.self_index


@dataclass
class Partners(Relation):
    """Anchor i's only positive is reference `first + i`.

    With `ids`, other references that have the anchor's id are not negatives. Partners must have equal ids.
    """

    first: int
    ids: SameLabel | None = None

    def excluded(self, pair_type: PairType, rows: slice, columns: slice, like: Tensor) -> Tensor:
        if pair_type is PairType.NEGATIVES and self.ids is not None:
            return self.ids.excluded(pair_type, rows, columns, like)
        mask = torch.full_like(like, pair_type is PairType.POSITIVES)
        mask.diagonal(self.first + rows.start - columns.start).fill_(pair_type is PairType.NEGATIVES)
        return mask


@dataclass
class GivenMasks(Relation):
    """The masks of the whole matrix, as `excluded` returns them."""

    not_positive: Tensor
    not_negative: Tensor

    def excluded(self, pair_type: PairType, rows: slice, columns: slice, like: Tensor) -> Tensor:
        mask = self.not_positive if pair_type is PairType.POSITIVES else self.not_negative
        return mask if mask.shape == like.shape else mask[rows, columns]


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
