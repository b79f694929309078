"""The anchors and references of a pml loss, selected from a batch and split into chunks of anchors.

pml's result depends on object identity: it leaves out the diagonal if `ref_labels is labels`. A Comparison
keeps that as booleans, so its tensors can be sliced or cast freely. `pml_arguments` recreates the identities.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from pytorch_metric_learning import distances, miners
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor, nn

from ...base.chunked import PartialLoss, chunk_budget, sum_over_chunks
from ...base.tensors import split_range
from ...base.tuples import (
    Indices,
    aligned_groups,
    as_triplets,
    concatenate_tuples,
    filter_anchors,
    renumber,
    split_by_anchor,
)
from ...pipeline.objective import Batch, Parameters
from ...queues.storage import References
from ..anchor_loss import AnchorLoss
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


class Chunk(NamedTuple):
    rows: slice  # of the comparison's anchors
    indices: Indices | None = None  # with anchors counted from the first of `rows`


def split_into_chunks(comparison: Comparison, *workers: nn.Module | None) -> Iterator[Chunk]:
    """Chunks small enough for each loss or miner in `workers`, with their share of the user's tuples."""
    budget = chunk_budget(comparison.anchors)
    is_given = comparison.indices is not None and not comparison.is_queue
    if is_given or isinstance(workers[0], AnchorLoss):
        budget *= 4  # all pairs are not listed, which would take several times the memory of their scores
    numel_per_anchor = len(comparison.refs) * max(_numel_per_pair(worker, comparison) for worker in workers)
    step = max(1, budget // max(numel_per_anchor, 1))

    tuples: Iterable[Indices | None] = repeat(comparison.indices)
    if comparison.indices is not None and step < len(comparison):
        tuples = split_by_anchor(comparison.indices, step, len(comparison))
    return map(Chunk, split_range(len(comparison), step), tuples)


def sum_over_anchor_chunks(
    function: Callable[[Comparison, Parameters], PartialLoss],
    chunks: Iterable[Chunk],
    comparison: Comparison,
    batch: Batch,
    name: str,
) -> PartialLoss:
    """The sum of `function(a chunk's part of the comparison, the parameters)` over the chunks."""

    def compute_chunk(chunk: Chunk, inputs: tuple[Tensor, References, Parameters]) -> PartialLoss:
        anchors, refs, parameters = inputs
        return function(replace(comparison, anchors=anchors, refs=refs).part(*chunk), parameters)

    inputs = comparison.anchors, comparison.refs, batch.parameters
    is_constant = not comparison.is_queue  # a queue is overwritten before backward
    return sum_over_chunks(
        compute_chunk, chunks, inputs, name=name, other_ranks_add=batch.is_split, may_keep_graph=is_constant
    )


def _numel_per_pair(worker: nn.Module | None, comparison: Comparison) -> int:
    references = len(comparison.refs)
    if isinstance(worker, miners.AngularMiner):
        return references
    if isinstance(worker, miners.TripletMarginMiner):
        return references // 16 + 1  # pml builds an (anchors, references, references) byte mask
    distance = getattr(worker, "distance", None)
    # For p != 2, CUDA's cdist holds every pair's difference vector in backward.
    is_other_norm = isinstance(distance, distances.LpDistance) and distance.p != 2
    is_direct = is_other_norm and not comparison.anchors.is_cpu
    return comparison.anchors.shape[1] if is_direct or isinstance(distance, distances.SNRDistance) else 1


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
