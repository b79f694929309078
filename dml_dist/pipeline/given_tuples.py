"""A call's `indices_tuple`: checking it, and renumbering it from pml's convention to the global batch's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.tensors import local_slice
from ..base.tuples import Indices, aligned_groups, renumber, rotate
from ..comm.communicator import Communicator
from ..errors import InputError
from .call import Call, Numbering


class IndexBounds(NamedTuple):
    """A summary of one rank's tuples, which the handshake shares."""

    largest_anchor: int
    largest_reference: int
    local: Sequence[int]  # for each of `aligned_groups`, the number of tuples whose anchor is on that rank


def find_index_bounds(indices: Indices, rows: int, alone: bool) -> list[int]:
    """The numbers of this rank's IndexBounds. `rows` is its number of anchors. Syncs the device once."""
    filled = [group for group in aligned_groups(indices) if len(group[0])]
    anchors = [bound for group in filled for bound in group[0].aminmax()]
    references = [bound for group in filled for part in group[1:] for bound in part.aminmax()]
    local = [] if alone else [(group[0] < rows).sum() for group in aligned_groups(indices)]
    scalars = anchors + references + local
    numbers = iter(torch.stack(scalars).tolist() if scalars else [])

    anchor_bounds = [next(numbers) for _ in anchors]
    reference_bounds = [next(numbers) for _ in references]
    local_counts = [len(group[0]) for group in aligned_groups(indices)] if alone else list(numbers)
    if (lowest := min(anchor_bounds + reference_bounds, default=0)) < 0:
        raise InputError(f"indices_tuple has index {lowest}, but indices start at 0")
    return [max(anchor_bounds, default=-1), max(reference_bounds, default=-1), *local_counts]


def local_tuples(
    comm: Communicator, call: Call, counts: Mapping[str, list[int]], bounds: Sequence[IndexBounds]
) -> dict[Numbering, Indices]:
    """The given tuples whose anchor is on this rank, in each numbering that a term reads."""
    if call.inputs.indices is None:
        return {}
    names = list(call.inputs.rows)
    anchor_counts, reference_counts = counts[names[0]], counts[names[-1]]
    for term in call.terms:
        references = None if term.numbering is Numbering.QUEUE_SLOTS else sum(reference_counts)
        if term.queue is not None:
            storage = term.queue.storage
            references = min(storage.memory_size, storage.num_filled + sum(anchor_counts))
        _check_range(comm, bounds, sum(anchor_counts), references)

    local = _keep_local_anchors(call.inputs.indices, bounds[comm.rank], anchor_counts[comm.rank])
    # In one process, a queue would read a miner's global row numbers as slots. Other slots stay as given.
    own_references = {
        Numbering.GLOBAL_ROWS: local_slice(reference_counts, comm.rank),
        Numbering.QUEUE_SLOTS: call.inputs.mined_references or slice(0, 0),
    }
    wanted = {term.numbering: own_references[term.numbering] for term in call.terms}
    return {key: renumber(local, references=rotate(own.stop, own.start)) for key, own in wanted.items()}


def _check_range(
    comm: Communicator, bounds: Sequence[IndexBounds], anchors: int, references: int | None
) -> None:
    """Every rank checks the bounds of all ranks, so all raise the same error."""
    for rank, (anchor, reference, _) in zip(comm.ranks, bounds, strict=True):
        for largest, count, what in (anchor, anchors, "anchors"), (reference, references, "references"):
            if count is not None and largest >= count:
                raise InputError(
                    f"{comm.call} failed on rank {rank}, indices_tuple has index {largest}, but there are "
                    f"{count} {what} in all"
                )


def _keep_local_anchors(indices: Indices, bounds: IndexBounds, rows: int) -> Indices:
    """Like `filter_anchors`, but the known counts save it a device sync."""
    kept: list[Tensor] = []
    for group, count in zip(aligned_groups(indices), bounds.local, strict=True):
        if count < len(group[0]):
            positions = torch.nonzero_static(group[0] < rows, size=count)[:, 0]
            group = tuple(part[positions] for part in group)
        kept += group
    return tuple(kept)
