"""A call's `indices_tuple`: checking it, and renumbering it from pml's convention to the global batch's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.tuples import Indices, aligned_groups
from ..comm.communicator import Communicator
from ..errors import InputError


class IndexBounds(NamedTuple):
    """A summary of one rank's tuples, which the handshake shares."""

    largest_anchor: int
    largest_reference: int
    local_in_first_group: int  # the number of triplets or positive pairs whose anchor is on that rank
    local_in_second_group: int = 0

    @property
    def local(self) -> tuple[int, int]:
        return self.local_in_first_group, self.local_in_second_group


def find_index_bounds(indices: Indices, rows: int, alone: bool) -> IndexBounds:
    """`rows` is this rank's number of anchors. Syncs the device once."""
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
    return IndexBounds(max(anchor_bounds, default=-1), max(reference_bounds, default=-1), *local_counts)


def check_range(
    comm: Communicator, index_bounds: Sequence[IndexBounds], anchors: int, references: int | None
) -> None:
    """Every rank checks the bounds of all ranks, so all raise the same error."""
    for rank, rank_bounds in zip(comm.ranks, index_bounds, strict=True):
        bounds = [
            (rank_bounds.largest_anchor, anchors, "anchors"),
            (rank_bounds.largest_reference, references, "references"),
        ]
        for largest, count, what in bounds:
            if count is not None and largest >= count:
                raise InputError(
                    f"{comm.call} failed on rank {rank}, indices_tuple has index {largest}, but there are "
                    f"{count} {what} in all"
                )


def keep_local_anchors(indices: Indices, rank_bounds: IndexBounds, rows: int) -> Indices:
    kept: list[Tensor] = []
    for group, count in zip(aligned_groups(indices), rank_bounds.local, strict=False):
        if count < len(group[0]):
            positions = torch.nonzero_static(group[0] < rows, size=count)[:, 0]
            group = tuple(part[positions] for part in group)
        kept += group
    return tuple(kept)


def in_rank_order(indices: Indices, local: slice) -> Indices:
    """Renumbers the references from pml's order, in which this rank's rows come first, to rank order."""
    if local.start == 0:
        return indices
    size = local.stop - local.start
    renumbered: list[Tensor] = []
    for anchors, *references in aligned_groups(indices):
        renumbered.append(anchors)
        for part in references:
            of_other_ranks = torch.where(part < local.stop, part - size, part)
            renumbered.append(torch.where(part < size, part + local.start, of_other_ranks))
    return tuple(renumbered)
