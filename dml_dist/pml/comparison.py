"""Some anchors against all the references, and the index tuples between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import chain
from typing import Any

import torch
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor

from ..base.checks import Indices, groups, shifted
from ..objectives.objective import Batch

CPU_CELLS, GPU_CELLS = 2**20, 2**24


class View(Enum):
    """Which rows of a call are a loss's anchors, and which its references."""

    GIVEN = auto()  # embeddings against ref_emb, or against themselves
    QUEUE = auto()  # embeddings against a queue
    FORWARD = auto()  # the first rows against the second, which are aligned with them
    BACKWARD = auto()  # the other way round
    BOTH = auto()  # the mean of those two
    STACKED = auto()  # all of them against all of them


@dataclass
class Comparison:
    """`positions` and `own` have one entry for each anchor, or are the first of consecutive numbers."""

    anchors: Tensor
    labels: Any
    refs: Any
    ref_labels: Any
    positions: Any  # the anchors' places in the global batch, ascending
    own: Any = None  # the reference that is the anchor's own copy
    indices: Indices | None = None  # the user's tuples, with anchors counted from the first one here
    queue: bool = False  # refs is a view of a queue: no gradient, any dtype, and soon overwritten
    partners: bool = False  # instead of labels, an anchor's position is that of its only positive

    def __len__(self) -> int:
        return self.anchors.shape[0]

    @property
    def cell_budget(self) -> int:
        """How many cells of a matrix pml's own code may work on at once."""
        return CPU_CELLS if self.anchors.is_cpu else GPU_CELLS

    def for_pml(self, dtype: torch.dtype) -> "Comparison":
        """With tensors for all that a fused loss can do without."""
        if not (self.queue or self.partners) and self.anchors.dtype == self.refs.dtype == dtype:
            return self
        anchors, labels, ref_labels = self.anchors.to(dtype), self.labels, self.ref_labels
        refs = anchors if self.refs is self.anchors else (self.refs[:] if self.queue else self.refs).to(dtype)
        if self.partners:
            labels, ref_labels = self.spread(self.positions), torch.arange(len(refs), device=refs.device)
        return replace(self, anchors=anchors, labels=labels, refs=refs, ref_labels=ref_labels, partners=False)

    def spread(self, numbers: Tensor | int) -> Tensor:
        if isinstance(numbers, Tensor):
            return numbers
        return torch.arange(numbers, numbers + len(self), device=self.anchors.device)

    def part(self, start: int, stop: int) -> "Comparison":
        if start == 0 and stop >= len(self):
            return self

        def cut(each: Any) -> Any:
            return each + start if isinstance(each, int) else None if each is None else each[start:stop]

        indices = None if self.indices is None else between(self.indices, start, stop)
        parts = {name: cut(getattr(self, name)) for name in ("anchors", "labels", "positions", "own")}
        return replace(self, indices=indices, **parts)

    def all_pairs(self) -> Indices:
        return self.without_own(lmu.get_all_pairs_indices(self.labels, self.ref_labels))

    def without_own(self, indices: Indices) -> Indices:
        if self.own is None or self.labels is self.ref_labels:  # pml knows that it is the diagonal then
            return indices
        (keep,) = torch.where(self.spread(self.own)[indices[0]] != indices[1])
        filtered = 2 if len(indices) == 4 else 3
        return (*(part[keep] for part in indices[:filtered]), *indices[filtered:])


def compare(view: View, batch: Batch, names: tuple[str, ...], same_labels: bool) -> Comparison:
    first, second = (names[-1], names[0]) if view is View.BACKWARD else (names[0], names[-1])
    anchors, labels, start = anchors_of(view, batch, names), batch.own.get("labels"), batch.starts[first]
    own: Any
    if view is View.GIVEN:
        ref_labels = batch.all.get("labels" if same_labels else "ref_labels")
        own = start if same_labels and labels is not None else None
        return Comparison(anchors, labels, batch.all[second], ref_labels, start, own, batch.indices)
    if view is View.QUEUE:
        assert batch.queue is not None and labels is not None
        refs, ref_labels = batch.queue[:2]
        if "enqueue_mask" in batch.own:
            (kept,) = torch.where(~batch.own["enqueue_mask"])
            return Comparison(anchors, labels[kept], refs, ref_labels, start + kept, queue=True)
        own = batch.queue.slots(start, len(anchors))
        return Comparison(anchors, labels, refs, ref_labels, start, own, batch.indices, queue=True)
    if view is not View.STACKED:
        # A view, or pml would take the same labels for the same rows, and drop each anchor's partner.
        ref_labels = None if labels is None else batch.all["labels"][:]
        return Comparison(anchors, labels, batch.all[second], ref_labels, start, partners=labels is None)

    count = len(batch.all[first])
    rows = torch.arange(count, device=anchors.device)
    ref_labels = batch.all.get("labels", rows).repeat(2)
    if batch.own[first] is batch.all[first]:
        return Comparison(anchors, ref_labels, anchors, ref_labels, 0, 0)
    own = rows[start : start + len(anchors) // 2]
    own, refs = torch.cat([own, own + count]), torch.cat([batch.all[first], batch.all[second]])
    return Comparison(anchors, ref_labels[own], refs, ref_labels, own, own)


def anchors_of(view: View, batch: Batch, names: tuple[str, ...]) -> Tensor:
    if view is View.STACKED:
        return torch.cat([batch.own[names[0]], batch.own[names[-1]]])
    rows = batch.own[names[-1] if view is View.BACKWARD else names[0]]
    return rows[~batch.own["enqueue_mask"]] if view is View.QUEUE and "enqueue_mask" in batch.own else rows


def between(indices: Indices, start: int, stop: int) -> Indices:
    """The tuples whose anchor is in [start, stop), with anchors counted from `start`."""
    kept: list[Tensor] = []
    for anchors, *others in groups(indices):
        (keep,) = torch.where((anchors >= start) & (anchors < stop))
        kept += [anchors[keep] - start, *(part[keep] for part in others)]
    return tuple(kept)


def in_runs(indices: Indices, step: int, anchors: int) -> Iterator[Indices]:
    """`between` for each run of `step` anchors, without looking through all the tuples for each."""
    starts, cut = range(0, anchors, step), []
    for group in groups(indices):
        if (group[0][1:] < group[0][:-1]).any():  # most miners list theirs in order
            order = group[0].argsort(stable=True)
            group = tuple(part[order] for part in group)
        edges = torch.searchsorted(
            group[0].contiguous(), torch.arange(step, anchors, step, device=group[0].device)
        )
        ends = edges.tolist()
        cut.append(zip(*(part.tensor_split(ends) for part in group), strict=True))
    for start, *runs in zip(starts, *cut, strict=True):
        yield shifted(tuple(chain(*runs)), -start)


def restricted(indices: Indices, source: Comparison, target: Comparison) -> Indices:
    """Of tuples over the anchors of `source`, those over the anchors of `target`, renumbered."""
    kept: list[Tensor] = []
    wanted = target.spread(target.positions)
    for anchors, *others in groups(indices):
        positions = source.spread(source.positions)[anchors]
        keep = torch.isin(positions, wanted)
        kept += [torch.searchsorted(wanted, positions[keep]), *(part[keep] for part in others)]
    return tuple(kept)


def concatenated(parts: list[Indices]) -> Indices:
    return parts[0] if len(parts) == 1 else tuple(torch.cat(vectors) for vectors in zip(*parts, strict=True))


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
