"""A call's `indices_tuple`: checking it, and renumbering it from pml's convention to the global batch's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..base.checks import Indices, groups
from ..base.cuts import own_span
from ..comm.channel import Channel
from ..errors import InputError


def survey(indices: Indices, rows: int, alone: bool) -> list[int]:
    """The largest anchor and reference, then each group's tuples of this rank's anchors. One device read."""
    parts = [(place > 0, part) for group in groups(indices) for place, part in enumerate(group) if len(part)]
    found = [bound for _, part in parts for bound in part.aminmax()]
    if not alone:
        found += [(anchors < rows).sum() for anchors, *_ in groups(indices)]
    numbers = torch.stack(found).tolist() if found else []
    bounds, own = numbers[: 2 * len(parts)], numbers[2 * len(parts) :]
    if min(bounds, default=0) < 0:
        raise InputError(f"indices_tuple has index {min(bounds)}, but indices start at 0")
    largest = [
        max((high for (other, _), high in zip(parts, bounds[1::2], strict=True) if other == side), default=-1)
        for side in (False, True)
    ]
    return [*largest, *(own or [len(anchors) for anchors, *_ in groups(indices)])]


def check_range(channel: Channel, surveys: Sequence[Sequence[int]], anchors: int, references: float) -> None:
    for rank, found in zip(channel.ranks, surveys, strict=True):
        for largest, limit, what in zip(
            found, (anchors, references), ("anchors", "references"), strict=False
        ):
            if largest >= limit:
                raise InputError(
                    f"{channel.call} failed on rank {rank}, indices_tuple has index {largest}, but there are "
                    f"{limit} {what} in all"
                )


def own_tuples(
    indices: Indices, found: Sequence[int], rank: int, rows: int, ref_counts: Sequence[int] | None
) -> Indices:
    """Those of this rank's anchors, with references in rank order. Without `ref_counts` they are slots."""
    kept: list[Tensor] = []
    for group, count in zip(groups(indices), found[2:], strict=True):
        if count < len(group[0]):
            places = torch.nonzero_static(group[0] < rows, size=count)[:, 0]
            group = tuple(part[places] for part in group)
        own = slice(0, 0) if ref_counts is None else own_span(ref_counts, rank)
        kept += [group[0], *(_to_rank_order(part, own) if own.start else part for part in group[1:])]
    return tuple(kept)


def _to_rank_order(indices: Tensor, own: slice) -> Tensor:
    """From pml's numbering on the rank whose rows are `own`: these first, then the others."""
    size = own.stop - own.start
    return torch.where(
        indices < size, indices + own.start, torch.where(indices < own.stop, indices - size, indices)
    )
