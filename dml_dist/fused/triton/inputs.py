"""Anchors and references as the Triton kernels read them: contiguous, with the anchors sorted by class."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..relations import SameLabel, Side
from ..tiled.products import Operand


class KernelRows(NamedTuple):
    """One side of the score matrix. The fields after `rows` are vectors, or None where they do not apply."""

    rows: Tensor
    scales: Tensor | None
    squares: Tensor | None
    classes: Tensor | None  # each numbered by its first anchor in sorted order


class ClassRuns(NamedTuple):
    """Row i of the side that a kernel holds has its class in the other side's rows first[i] to end[i]."""

    reference_order: Tensor  # the references, sorted by class
    first: Tensor
    end: Tensor


class KernelInputs(NamedTuple):
    span: slice  # these anchors among all those of the walk
    order: Tensor | slice  # sorts them by class, so that neighbours have their positives side by side
    anchors: KernelRows  # sorted, as are the next two
    own: Tensor | None
    runs: ClassRuns | None
    references: KernelRows

    def dropped(self, side: Side) -> Tensor | None:
        """The number of cells that are not on `side`, for each of the sorted anchors."""
        if self.runs is None:
            return None
        matches = self.runs.end - self.runs.first
        if side is Side.NEGATIVES:
            return matches
        positives = matches if self.own is None else matches - (self.own >= 0).long()
        return len(self.references.rows) - positives

    def runs_of_references(self) -> tuple[Tensor, ...]:
        """`runs`, for a kernel that holds the sorted references."""
        assert self.runs is not None
        assert self.anchors.classes is not None and self.references.classes is not None
        first = self.references.classes[self.runs.reference_order]
        end = torch.searchsorted(self.anchors.classes, first, right=True)
        return self.runs.reference_order, first.long(), end


def kernel_inputs(
    span: slice, anchors: Operand, references: Operand, labels: SameLabel | None
) -> KernelInputs:
    everything = slice(None)
    if labels is None:
        return KernelInputs(
            span, everything, _taken(anchors, everything), None, None, _taken(references, everything)
        )
    classes, order = labels.classes.of_anchors.int().sort(stable=True)
    reference_classes = labels.classes.of_references.int()
    ordered, reference_order = reference_classes.sort(stable=True)
    own = labels.own_references()
    first = torch.searchsorted(ordered, classes)
    end = torch.searchsorted(ordered, classes, right=True)
    return KernelInputs(
        span=span,
        order=order,
        anchors=_taken(anchors, order, classes),
        own=None if own is None else own[order],
        runs=ClassRuns(reference_order, first, end),
        references=_taken(references, everything, reference_classes),
    )


def _taken(operand: Operand, order: Tensor | slice, classes: Tensor | None = None) -> KernelRows:
    scales = None if operand.scales is None else operand.scales[order, 0].contiguous()
    squares = None if operand.squares is None else operand.squares[order, 0].contiguous()
    return KernelRows(operand.rows[order].contiguous(), scales, squares, classes)
