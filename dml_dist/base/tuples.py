"""Index tuples in pml's two forms: triplets (a, p, n), or positive and negative pairs (a1, p, a2, n)."""

from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import Tensor

Indices = tuple[Tensor, ...]
Map = Callable[[Tensor], Tensor]


def no_tuples(device: torch.device) -> Indices:
    return tuple(torch.empty(0, dtype=torch.int64, device=device) for _ in range(4))


def aligned_groups(indices: Indices) -> list[Indices]:
    """The vectors that are aligned with each other: one group of three, or two of two. Anchors come first."""
    return [indices] if len(indices) == 3 else [indices[:2], indices[2:]]


def as_pairs(indices: Indices) -> Indices:
    if len(indices) == 4:
        return indices
    anchors, positives, negatives = indices
    return anchors, positives, anchors, negatives


def as_triplets(indices: Indices) -> Indices:
    """Each positive pair with each negative of its anchor, without a positives x negatives mask."""
    if len(indices) == 3:
        return indices
    a1, p, a2, n = indices
    a2, order = a2.sort(stable=True)
    first_negative = torch.searchsorted(a2, a1.contiguous())
    counts = torch.searchsorted(a2, a1.contiguous(), right=True) - first_negative
    first_triplet = counts.cumsum(0) - counts
    pair = torch.repeat_interleave(counts)
    negative = torch.arange(len(pair), device=pair.device) + (first_negative - first_triplet)[pair]
    return a1[pair], p[pair], n[order][negative]


def renumber(indices: Indices, anchors: Map | None = None, references: Map | None = None) -> Indices:
    """The same tuples, with one function applied to their anchors, and one to their other members."""
    result: list[Tensor] = []
    for first, *others in aligned_groups(indices):
        result.append(first if anchors is None else anchors(first))
        result += others if references is None else map(references, others)
    return tuple(result)


def shift_anchors(indices: Indices, by: int) -> Indices:
    return indices if by == 0 else renumber(indices, lambda anchors: anchors + by)


def filter_anchors(indices: Indices, keep: Map) -> Indices:
    """The tuples for whose anchors `keep` is true."""
    result: list[Tensor] = []
    for group in aligned_groups(indices):
        (positions,) = torch.where(keep(group[0]))
        result += [part[positions] for part in group]
    return tuple(result)


def rotate(length: int, by: int) -> Map:
    """Rotates the indices below `length`, which converts between rank order and pml's order.

    pml numbers this rank's rows first. If they are `start:stop` in rank order, `rotate(stop, start)` converts
    to rank order, and `rotate(stop, -start)` back.
    """
    return lambda indices: indices.where(indices >= length, (indices + by) % length) if by else indices


def concatenate_tuples(parts: list[Indices]) -> Indices:
    if len(parts) == 1:
        return parts[0]
    return tuple(torch.cat(vectors) for vectors in zip(*parts, strict=True))


def anchors_within(indices: Indices, start: int, stop: int) -> Indices:
    """The tuples whose anchor is in [start, stop)."""
    return filter_anchors(indices, lambda anchors: (anchors >= start) & (anchors < stop))


def select_anchors(indices: Indices, start: int, stop: int) -> Indices:
    """The same, with anchors counted from `start`."""
    return shift_anchors(anchors_within(indices, start, stop), -start)


def split_by_anchor(indices: Indices, step: int, anchors: int) -> Iterator[Indices]:
    """`select_anchors` for each block of `step` anchors, in one pass over the tuples."""
    blocks_of_groups = []
    for group in aligned_groups(indices):
        is_unsorted = (group[0][1:] < group[0][:-1]).any()  # most miners list their tuples by anchor
        if is_unsorted:
            order = group[0].argsort(stable=True)
            group = tuple(part[order] for part in group)
        edges = torch.arange(step, anchors, step, device=group[0].device)
        ends = torch.searchsorted(group[0].contiguous(), edges).tolist()
        blocks_of_groups.append(zip(*(part.tensor_split(ends) for part in group), strict=True))
    for start, *blocks in zip(range(0, anchors, step), *blocks_of_groups, strict=True):
        yield shift_anchors(tuple(chain(*blocks)), -start)
