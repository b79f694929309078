"""Some anchors against all the references, taken from a batch as a pml loss would be called."""

from dataclasses import dataclass, replace

import torch
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor

from ...base.tuples import Indices, aligned_groups, as_triplets, concatenate_tuples
from ...fused.score_matrix import References
from ...pipeline.batch import Batch
from ..arguments import PairingMode


@dataclass
class Comparison:
    anchors: Tensor
    labels: Tensor | None
    refs: References
    ref_labels: Tensor | None
    positions: Tensor  # the anchors' places in the global batch, ascending
    self_index: Tensor | None = None  # for each anchor, the reference that is its own copy
    indices: Indices | None = None  # the user's tuples, with anchors counted from the first one here
    start: int | None = None  # the first of `positions`, if the others follow without a gap
    has_partners: bool = False  # True if, in place of labels, an anchor's position is its only positive
    is_queue: bool = (
        False  # True if `refs` is a queue: without a gradient, of any dtype, and soon overwritten
    )

    def __len__(self) -> int:
        return self.anchors.shape[0]

    @property
    def is_empty(self) -> bool:
        return len(self) == 0 or len(self.refs) == 0

    @property
    def ref_rows(self) -> Tensor:
        """`refs`, once they are a tensor."""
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

    def part(self, rows: slice) -> "Comparison":
        """Those anchors, without the user's tuples."""
        if rows.start == 0 and rows.stop >= len(self):
            return replace(self, indices=None)  # not sliced: pml asks whether labels is ref_labels
        positions = self.positions[rows]
        self_index = None if self.self_index is None else self.self_index[rows]
        return replace(
            self,
            anchors=self.anchors[rows],
            labels=None if self.labels is None else self.labels[rows],
            positions=positions,
            self_index=positions if self.self_index is self.positions else self_index,
            indices=None,
            start=None if self.start is None else self.start + rows.start,
        )

    def all_pairs(self) -> Indices:
        return self.drop_self_pairs(lmu.get_all_pairs_indices(self.labels, self.ref_labels))

    def drop_self_pairs(self, indices: Indices) -> Indices:
        """`indices` without the tuples whose positive is the anchor's own copy."""
        if (
            self.self_index is None or self.labels is self.ref_labels
        ):  # pml knows that it is the diagonal then
            return indices
        with_positives = aligned_groups(indices)[0]
        (keep,) = torch.where(self.self_index[with_positives[0]] != with_positives[1])
        kept = tuple(part[keep] for part in with_positives)
        return kept + indices[len(kept) :]

    def select_local_tuples(self, whole: "Comparison", indices: Indices) -> Indices:
        """Of tuples over the anchors of `whole`, those over these anchors, renumbered."""
        kept: list[Tensor] = []
        for anchors, *others in aligned_groups(indices):
            positions = whole.positions[anchors]
            keep = torch.isin(positions, self.positions)
            kept += [torch.searchsorted(self.positions, positions[keep]), *(part[keep] for part in others)]
        return tuple(kept)


def compare(mode: PairingMode, batch: Batch, names: tuple[str, ...], same_labels: bool) -> Comparison:
    """`names` are those of the call's embeddings. `same_labels` says that they share one set of labels."""
    first, second = (names[-1], names[0]) if mode is PairingMode.BACKWARD else (names[0], names[-1])
    anchors = batch.local[first]
    labels = batch.local.get("labels")
    start = batch.starts[first]
    positions = torch.arange(start, start + len(anchors), device=anchors.device)
    if mode is PairingMode.QUEUE:
        return _with_queue(batch, anchors, positions)
    if mode is PairingMode.STACKED:
        return _stacked(batch, first, second, positions)
    refs = batch.gathered[second]
    if mode is PairingMode.GIVEN:
        ref_labels = batch.gathered.get("labels" if same_labels else "ref_labels")
        self_index = positions if same_labels and labels is not None else None
        return Comparison(anchors, labels, refs, ref_labels, positions, self_index, batch.indices, start)
    if labels is None:
        return Comparison(anchors, None, refs, None, positions, start=start, has_partners=True)
    # A view, or pml would take the same labels for the same rows, and drop each anchor's partner.
    return Comparison(anchors, labels, refs, batch.gathered["labels"][:], positions)


def anchors_of(mode: PairingMode, batch: Batch, names: tuple[str, ...]) -> Tensor:
    if mode is PairingMode.STACKED:
        return torch.cat([batch.local[names[0]], batch.local[names[-1]]])
    rows = batch.local[names[-1] if mode is PairingMode.BACKWARD else names[0]]
    return (
        rows[~batch.local["enqueue_mask"]]
        if mode is PairingMode.QUEUE and "enqueue_mask" in batch.local
        else rows
    )


def append_tuples(mined: Indices, given: Indices | None) -> Indices:
    """The given tuples added to the mined ones in their form, as pml's queue does."""
    if given is None:
        return mined
    return concatenate_tuples(
        [mined, as_triplets(given) if len(mined) == 3 else lmu.convert_to_pairs(given, None)]
    )


def _with_queue(batch: Batch, rows: Tensor, positions: Tensor) -> Comparison:
    queue, labels = batch.queue, batch.local["labels"]
    assert queue is not None
    refs, ref_labels = queue.columns["rows"], queue.columns["labels"][:]
    if "enqueue_mask" in batch.local:
        (kept,) = torch.where(~batch.local["enqueue_mask"])
        return Comparison(rows[kept], labels[kept], refs, ref_labels, positions[kept], is_queue=True)
    self_index = queue.slots(batch.starts["labels"], len(rows), rows.device)
    return Comparison(rows, labels, refs, ref_labels, positions, self_index, batch.indices, is_queue=True)


def _stacked(batch: Batch, first: str, second: str, positions: Tensor) -> Comparison:
    """Both views of a row share a label, which is the row's number unless labels are given."""
    count = len(batch.gathered[first])
    refs = torch.cat([batch.gathered[first], batch.gathered[second]])
    ref_labels = batch.gathered.get("labels", torch.arange(count, device=refs.device)).repeat(2)
    positions = torch.cat([positions, positions + count])
    if batch.local[first] is batch.gathered[first]:
        return Comparison(refs, ref_labels, refs, ref_labels, positions, self_index=positions, start=0)
    anchors = torch.cat([batch.local[first], batch.local[second]])
    return Comparison(anchors, ref_labels[positions], refs, ref_labels, positions, self_index=positions)
