"""A call's `indices_tuple`: checking it, and renumbering it from pml's convention to the global batch's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.tuples import Indices, groups
from ..comm.communicator import Channel
from ..errors import InputError


class Survey(NamedTuple):
    """What the other ranks must know of one rank's tuples."""

    largest_anchor: int
    largest_reference: int
    own_in_first_group: int  # the tuples whose anchor is that rank's own row
    own_in_second_group: int = 0

    @property
    def own(self) -> tuple[int, int]:
        return self.own_in_first_group, self.own_in_second_group


def survey(indices: Indices, rows: int, alone: bool) -> Survey:
    """`rows` is the number of this rank's own. The device is read once."""
    filled = [group for group in groups(indices) if len(group[0])]
    anchors = [bound for group in filled for bound in group[0].aminmax()]
    references = [bound for group in filled for part in group[1:] for bound in part.aminmax()]
    own = [] if alone else [(group[0] < rows).sum() for group in groups(indices)]
    scalars = anchors + references + own
    numbers = iter(torch.stack(scalars).tolist() if scalars else [])

    anchor_bounds = [next(numbers) for _ in anchors]
    reference_bounds = [next(numbers) for _ in references]
    own_counts = [len(group[0]) for group in groups(indices)] if alone else list(numbers)
    if (lowest := min(anchor_bounds + reference_bounds, default=0)) < 0:
        raise InputError(f"indices_tuple has index {lowest}, but indices start at 0")
    return Survey(max(anchor_bounds, default=-1), max(reference_bounds, default=-1), *own_counts)


def check_range(channel: Channel, surveys: Sequence[Survey], anchors: int, references: int | None) -> None:
    """Every rank checks every rank's survey, and so all raise alike."""
    for rank, found in zip(channel.ranks, surveys, strict=True):
        bounds = [
            (found.largest_anchor, anchors, "anchors"),
            (found.largest_reference, references, "references"),
        ]
        for largest, count, what in bounds:
            if count is not None and largest >= count:
                raise InputError(
                    f"{channel.call} failed on rank {rank}, indices_tuple has index {largest}, but there are "
                    f"{count} {what} in all"
                )


def of_own_anchors(indices: Indices, found: Survey, rows: int) -> Indices:
    kept: list[Tensor] = []
    for group, count in zip(groups(indices), found.own, strict=False):
        if count < len(group[0]):
            places = torch.nonzero_static(group[0] < rows, size=count)[:, 0]
            group = tuple(part[places] for part in group)
        kept += group
    return tuple(kept)


def in_rank_order(indices: Indices, own: slice) -> Indices:
    """Renumber the references, which pml counts from this rank's own and then through the other ranks'."""
    if own.start == 0:
        return indices
    size = own.stop - own.start
    renumbered: list[Tensor] = []
    for anchors, *references in groups(indices):
        renumbered.append(anchors)
        for part in references:
            of_other_ranks = torch.where(part < own.stop, part - size, part)
            renumbered.append(torch.where(part < size, part + own.start, of_other_ranks))
    return tuple(renumbered)
