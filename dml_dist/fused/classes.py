"""Labels, arranged so that the positives of neighbouring anchors lie side by side."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass
class Classes:
    """For B anchors sorted by label, and K references in their own order.

    A class is numbered by its first anchor; references that match no anchor get B. Small numbers
    compare quickly, and exactly whatever the labels were.
    """

    of_anchors: Tensor  # (B,)
    of_refs: Tensor  # (K,)
    ref_order: Tensor  # (K,) the references, sorted by class
    first: Tensor  # (B,) an anchor's class is ref_order[first:end]
    end: Tensor  # (B,)
    own: Tensor | None  # (B,) the reference that is the anchor itself
    unmatched: int  # B

    def part(self, rows: slice) -> "Classes":
        own = None if self.own is None else self.own[rows]
        return replace(
            self, of_anchors=self.of_anchors[rows], first=self.first[rows], end=self.end[rows], own=own
        )

    def positives(self) -> Tensor:
        return self.end - self.first - int(self.own is not None)

    def negatives(self) -> Tensor:
        return len(self.of_refs) - (self.end - self.first)


def sort_by_class(labels: Tensor, ref_labels: Tensor, own: Tensor | None) -> tuple[Tensor, Classes]:
    """The order that sorts the anchors, and the classes in that order."""
    if labels.dtype != ref_labels.dtype:
        labels, ref_labels = labels.double(), ref_labels.double()
    labels, order = labels.sort(stable=True)
    of_anchors = torch.searchsorted(labels, labels)
    nearest = torch.searchsorted(labels, ref_labels.contiguous()).clamp_(max=len(labels) - 1)
    of_refs = nearest.masked_fill_(labels[nearest] != ref_labels, len(labels))
    sorted_refs, ref_order = of_refs.sort(stable=True)
    first = torch.searchsorted(sorted_refs, of_anchors)
    end = torch.searchsorted(sorted_refs, of_anchors, right=True)
    own = None if own is None else own[order]
    return order, Classes(of_anchors, of_refs, ref_order, first, end, own, len(labels))
