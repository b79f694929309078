"""The anchors and references of a pml loss, selected from a batch.

pml's result depends on object identity: it leaves out the diagonal if `ref_labels is labels`. A Comparison
keeps that as booleans, so its tensors can be sliced or cast freely. `pml_arguments` recreates the identities.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor

from ...base.tuples import Indices, aligned_groups, as_triplets, concatenate_tuples, filter_anchors, renumber
from ...pipeline.objective import Batch
from ...queues.storage import References
from ..arguments import PairingMode


@dataclass
class Comparison:
    """Some or all of the anchors, against all the references."""

    anchors: Tensor
    labels: Tensor | None
    refs: References
    ref_labels: Tensor | None
    positions: Tensor  # the anchors' indices in the global batch, ascending
    self_index: Tensor | None = None  # the index of each anchor's own copy in `refs`
    indices: Indices | None = None  # given tuples, with these anchors numbered from 0
    # If set, anchor i is aligned with reference start + i, which is its own copy or its partner.
    start: int | None = None
    same_rows: bool = False  # the references are exactly the anchors
    same_labels: bool = False  # the reference labels are exactly the labels
    has_partners: bool = False  # there are no labels, and an anchor's only positive is its partner
    is_queue: bool = False  # `refs` has no gradient, may have any dtype, and is overwritten after the call

    def __len__(self) -> int:
        return self.anchors.shape[0]

    @property
    def is_empty(self) -> bool:
        return len(self) == 0 or len(self.refs) == 0

    @property
    def ref_rows(self) -> Tensor:
        """`refs`, where they are known to be a tensor, as after `for_pml`."""
        assert isinstance(self.refs, Tensor)
        return self.refs

    def for_pml(self) -> "Comparison":
        """With the references as a tensor in the anchors' dtype, and with labels in place of partners."""
        if self.is_queue:
            return replace(self, refs=self.refs[:].to(self.anchors.dtype))
        if self.has_partners:
            ref_labels = torch.arange(len(self.refs), device=self.anchors.device)
            return replace(self, labels=self.positions, ref_labels=ref_labels, has_partners=False)
        return self

    def pml_arguments(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
        """pml's (embeddings, labels, ref_emb, ref_labels), identical exactly where the booleans say so."""
        refs = self.anchors if self.same_rows else _distinct_from(self.anchors, self.ref_rows)
        ref_labels = self.labels if self.same_labels else _distinct_from(self.labels, self.ref_labels)
        return self.anchors, self.labels, refs, ref_labels

    def part(self, rows: slice, indices: Indices | None = None) -> "Comparison":
        """A slice of the anchors, with `indices` as its tuples."""
        if rows.start == 0 and rows.stop >= len(self):
            return replace(self, indices=indices)
        return replace(
            self,
            anchors=self.anchors[rows],
            labels=None if self.labels is None else self.labels[rows],
            positions=self.positions[rows],
            self_index=None if self.self_index is None else self.self_index[rows],
            indices=indices,
            start=None if self.start is None else self.start + rows.start,
            same_rows=False,
            same_labels=False,
        )

    def all_pairs(self) -> Indices:
        _, labels, _, ref_labels = self.pml_arguments()
        return self.drop_self_pairs(lmu.get_all_pairs_indices(labels, ref_labels))

    def drop_self_pairs(self, indices: Indices) -> Indices:
        """Removes, from tuples that pml made, those whose positive is the anchor's own copy."""
        if self.self_index is None or self.same_labels:  # with the same labels, pml has left them out
            return indices
        with_positives = aligned_groups(indices)[0]
        (keep,) = torch.where(self.self_index[with_positives[0]] != with_positives[1])
        kept = tuple(part[keep] for part in with_positives)
        return kept + indices[len(kept) :]

    def select_local_tuples(self, whole: "Comparison", indices: Indices) -> Indices:
        """Of the tuples of `whole`, returns those of this comparison's anchors, renumbered from 0."""
        by_position = renumber(indices, lambda anchors: whole.positions[anchors])
        local = filter_anchors(by_position, lambda positions: torch.isin(positions, self.positions))
        return renumber(local, partial(torch.searchsorted, self.positions))


def compare(mode: PairingMode, batch: Batch, names: tuple[str, ...], same_labels: bool) -> Comparison:
    """`names` are those of the call's embeddings, and `same_labels` is its CallSignature's."""
    first, second = (names[-1], names[0]) if mode is PairingMode.BACKWARD else (names[0], names[-1])
    anchors, labels, start = batch.local[first], batch.local.get("labels"), batch.starts[first]
    positions = torch.arange(start, start + len(anchors), device=anchors.device)
    if mode is PairingMode.QUEUE:
        return _compare_with_queue(batch, anchors, positions)
    if mode is PairingMode.STACKED:
        return _compare_stacked(batch, first, second, positions)

    ref_labels = batch.gathered.get("labels" if same_labels else "ref_labels")
    comparison = Comparison(anchors, labels, batch.gathered[second], ref_labels, positions, start=start)
    comparison.same_rows = batch.has_all_anchors and first == second
    if mode is PairingMode.GIVEN:
        comparison.indices = batch.indices
        comparison.same_labels = batch.has_all_anchors and same_labels
        comparison.self_index = positions if same_labels and labels is not None else None
    else:  # two aligned inputs: an anchor's partner is a positive, not its own copy
        comparison.ref_labels = batch.gathered.get("labels")
        comparison.has_partners = labels is None
    return comparison


def anchors_of(mode: PairingMode, batch: Batch, names: tuple[str, ...]) -> Tensor:
    """`compare(...).anchors`, without reading the references."""
    if mode is PairingMode.STACKED:
        return torch.cat([batch.local[names[0]], batch.local[names[-1]]])
    rows = batch.local[names[-1] if mode is PairingMode.BACKWARD else names[0]]
    if mode is PairingMode.QUEUE and "enqueue_mask" in batch.local:
        return rows[~batch.local["enqueue_mask"]]
    return rows


def append_tuples(mined: Indices, given: Indices | None) -> Indices:
    """Appends the given tuples to the mined ones, converted to their form, as pml's queue does."""
    if given is None:
        return mined
    converted = as_triplets(given) if len(mined) == 3 else lmu.convert_to_pairs(given, None)
    return concatenate_tuples([mined, converted])


def _compare_with_queue(batch: Batch, rows: Tensor, positions: Tensor) -> Comparison:
    queue, labels = batch.queue, batch.local["labels"]
    assert queue is not None
    refs, ref_labels = queue.columns["rows"], queue.columns["labels"][:]
    if "enqueue_mask" in batch.local:
        (kept,) = torch.where(~batch.local["enqueue_mask"])
        return Comparison(rows[kept], labels[kept], refs, ref_labels, positions[kept], is_queue=True)
    self_index = queue.slots(batch.starts["labels"], len(rows), rows.device)
    return Comparison(rows, labels, refs, ref_labels, positions, self_index, batch.indices, is_queue=True)


def _compare_stacked(batch: Batch, first: str, second: str, positions: Tensor) -> Comparison:
    """Both views of a row share a label, which is the row's index unless labels are given."""
    count = len(batch.gathered[first])
    refs = torch.cat([batch.gathered[first], batch.gathered[second]])
    labels = batch.gathered.get("labels", torch.arange(count, device=refs.device)).repeat(2)
    positions = torch.cat([positions, positions + count])
    if batch.has_all_anchors:
        return Comparison(
            refs, labels, refs, labels, positions, positions, start=0, same_rows=True, same_labels=True
        )
    anchors = torch.cat([batch.local[first], batch.local[second]])
    return Comparison(anchors, labels[positions], refs, labels, positions, self_index=positions)


def _distinct_from(other: Tensor | None, tensor: Any) -> Any:
    """`tensor`, or a view of it if it is the same object as `other`."""
    return tensor[:] if tensor is other and tensor is not None else tensor
