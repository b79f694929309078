"""Merging the results of ranks that each saw a part of the same anchors' cells."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .reductions import Partial
from .walk import Sweep, Walk


class Peers(NamedTuple):
    """Those ranks. `gather` stacks a tensor of each."""

    rank: int
    size: int
    gather: Callable[[Tensor], Tensor]


def merge_across(
    peers: Peers, walk: Walk, sweeps: Sequence[Sweep], results: Sequence[Partial], shared: int
) -> list[Partial]:
    """`results`, with those of the last `shared` anchors over every rank's cells. One gather for all."""
    some: Any = results[0].sums.get("total", results[0].peak)
    first, fields = len(some) - shared, []
    for sweep, result in zip(sweeps, results, strict=True):
        if "members" not in result.counts:
            members = walk.members(sweep.reduction.side)
            result.counts |= {"members": members} if isinstance(members, Tensor) else {}
        # Sorted, because a rank without cells makes its dicts in another order.
        fields += [part[name] for part in (result.sums, result.counts) for name in sorted(part)]
        fields += [] if result.peak is None else [result.peak]
    stacked = iter(peers.gather(torch.stack([field[first:].double() for field in fields])).unbind(1))

    def joined(own: Tensor, merged: Tensor) -> Tensor:
        return torch.cat([own[:first], merged]) if first else merged

    found = []
    for sweep, result in zip(sweeps, results, strict=True):
        sums, counts = (
            {name: next(stacked) for name in sorted(part)} for part in (result.sums, result.counts)
        )
        whole = sweep.reduction.merge(Partial(sums, None if result.peak is None else next(stacked), counts))
        dtype = walk.grid.dtype
        found.append(
            Partial(
                {name: joined(result.sums[name], values).to(dtype) for name, values in whole.sums.items()},
                None
                if result.peak is None or whole.peak is None
                else joined(result.peak, whole.peak).to(dtype),
                {name: joined(result.counts[name], values) for name, values in whole.counts.items()},
            )
        )
    return found
