"""Some anchors against all the references, and the index tuples between them."""

from dataclasses import dataclass, replace

import torch
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor

from ..inputs import Indices

CPU_CELLS, GPU_CELLS = 2**20, 2**24


@dataclass
class Comparison:
    anchors: Tensor
    labels: Tensor | None
    refs: Tensor
    ref_labels: Tensor | None
    positions: Tensor  # the anchors' places in the global batch, ascending
    own: Tensor | None = None  # for each anchor, the reference that is its own copy
    indices: Indices | None = None  # the user's tuples, with anchors counted from the first one here
    queue: bool = False  # refs is a view of a queue: no gradient, any dtype, and soon overwritten

    def __len__(self) -> int:
        return len(self.anchors)

    @property
    def cell_budget(self) -> int:
        """How many cells of a matrix pml's own code may work on at once."""
        return CPU_CELLS if self.anchors.device.type == "cpu" else GPU_CELLS

    def part(self, start: int, stop: int) -> "Comparison":
        rows = slice(start, stop)
        return replace(
            self,
            anchors=self.anchors[rows],
            labels=None if self.labels is None else self.labels[rows],
            positions=self.positions[rows],
            own=None if self.own is None else self.own[rows],
            indices=None if self.indices is None else between(self.indices, start, stop),
        )

    def all_pairs(self) -> Indices:
        return self.without_own(lmu.get_all_pairs_indices(self.labels, self.ref_labels))

    def without_own(self, indices: Indices) -> Indices:
        if self.own is None:
            return indices
        keep = self.own[indices[0]] != indices[1]
        filtered = 2 if len(indices) == 4 else 3
        return (*(part[keep] for part in indices[:filtered]), *indices[filtered:])


def groups(indices: Indices) -> list[Indices]:
    """The parts that share an anchor vector, which comes first."""
    return [indices] if len(indices) == 3 else [indices[:2], indices[2:]]


def between(indices: Indices, start: int, stop: int) -> Indices:
    """The tuples whose anchor is in [start, stop), with anchors counted from `start`."""
    kept: list[Tensor] = []
    for anchors, *others in groups(indices):
        keep = (anchors >= start) & (anchors < stop)
        kept += [anchors[keep] - start, *(part[keep] for part in others)]
    return tuple(kept)


def restricted(indices: Indices, source: Comparison, target: Comparison) -> Indices:
    """Of tuples over the anchors of `source`, those over the anchors of `target`, renumbered."""
    kept: list[Tensor] = []
    for anchors, *others in groups(indices):
        positions = source.positions[anchors]
        keep = torch.isin(positions, target.positions)
        kept += [torch.searchsorted(target.positions, positions[keep]), *(part[keep] for part in others)]
    return tuple(kept)


def shifted(indices: Indices, by: int) -> Indices:
    return tuple(part for anchors, *others in groups(indices) for part in (anchors + by, *others))


def concatenated(parts: list[Indices]) -> Indices:
    return tuple(torch.cat(vectors) for vectors in zip(*parts, strict=True))


def joined(mined: Indices, given: Indices | None) -> Indices:
    """The given tuples added to the mined ones in their form, as pml's queue does."""
    if given is None:
        return mined
    return concatenated([mined, as_triplets(given) if len(mined) == 3 else lmu.convert_to_pairs(given, None)])


def as_triplets(indices: Indices) -> Indices:
    """Each positive pair with each negative of its anchor, without pml's positives x negatives mask."""
    if len(indices) == 3:
        return indices
    a1, p, a2, n = indices
    a2, order = a2.sort(stable=True)
    first = torch.searchsorted(a2, a1.contiguous())
    counts = torch.searchsorted(a2, a1.contiguous(), right=True) - first
    pair = torch.repeat_interleave(counts)
    negative = torch.arange(len(pair), device=pair.device) + (first + counts - counts.cumsum(0))[pair]
    return a1[pair], p[pair], n[order][negative]


def no_tuples(device: torch.device, parts: int = 4) -> Indices:
    return tuple(torch.empty(0, dtype=torch.int64, device=device) for _ in range(parts))
