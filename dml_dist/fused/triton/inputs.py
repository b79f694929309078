"""Anchors and references as the Triton kernels read them: contiguous, with the anchors sorted by class."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..masks import PairType, SameLabel
from ..tiled.products import PreparedRows

EVERYTHING = slice(None)


class KernelRows(NamedTuple):
    """The anchors or the references. The fields after `rows` are vectors, or None where they do not apply."""

    rows: Tensor
    inverse_norms: Tensor | None
    squares: Tensor | None
    classes: Tensor | None  # a class is numbered by the position of its first anchor in sorted order


class ClassRanges(NamedTuple):
    """Held row i has the same class as the other operand's sorted rows first[i] to end[i]."""

    reference_order: Tensor  # the references, sorted by class
    first: Tensor
    end: Tensor


class KernelInputs(NamedTuple):
    span: slice  # the position of these anchors among all anchors of the matrix
    order: Tensor | slice  # sorts the anchors by class, so that a block's positives are adjacent
    references: KernelRows
    anchors: KernelRows  # sorted, as are the next two
    self_index: Tensor | None = None
    class_ranges: ClassRanges | None = None

    def excluded(self, pair_type: PairType) -> Tensor | None:
        """The number of pairs that are not of `pair_type`, for each of the sorted anchors."""
        if self.class_ranges is None:
            return None
        matches = self.class_ranges.end - self.class_ranges.first
        if pair_type is PairType.NEGATIVES:
            return matches
        positives = matches if self.self_index is None else matches - (self.self_index >= 0).long()
        return len(self.references.rows) - positives

    def ranges_of_references(self) -> tuple[Tensor, ...]:
        """`class_ranges`, for a kernel that holds the sorted references."""
        assert self.class_ranges is not None
        assert self.anchors.classes is not None and self.references.classes is not None
        first = self.references.classes[self.class_ranges.reference_order]
        end = torch.searchsorted(self.anchors.classes, first, right=True)
        return self.class_ranges.reference_order, first.long(), end


def kernel_inputs(
    span: slice, anchors: PreparedRows, references: PreparedRows, labels: SameLabel | None
) -> KernelInputs:
    if labels is None:
        return KernelInputs(span, EVERYTHING, _select_rows(references), _select_rows(anchors))
    classes, order = labels.classes.of_anchors.int().sort(stable=True)
    reference_classes = labels.classes.of_references.int()
    ordered, reference_order = reference_classes.sort(stable=True)
    self_index = labels.self_indices()
    first = torch.searchsorted(ordered, classes)
    end = torch.searchsorted(ordered, classes, right=True)
    return KernelInputs(
        span=span,
        order=order,
        anchors=_select_rows(anchors, order, classes),
        self_index=None if self_index is None else self_index[order],
        class_ranges=ClassRanges(reference_order, first, end),
        references=_select_rows(references, EVERYTHING, reference_classes),
    )


def _select_rows(
    operand: PreparedRows, order: Tensor | slice = EVERYTHING, classes: Tensor | None = None
) -> KernelRows:
    inverse_norms = None if operand.inverse_norms is None else operand.inverse_norms[order, 0].contiguous()
    squares = None if operand.squares is None else operand.squares[order, 0].contiguous()
    return KernelRows(operand.rows[order].contiguous(), inverse_norms, squares, classes)
