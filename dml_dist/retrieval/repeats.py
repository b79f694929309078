"""Finds the rows that a data loader has repeated, for inputs without ids.

Rows are compared through a few random projections, so the embeddings stay on their ranks. Only the patterns
that loaders produce count as repeats: any other equal rows are data.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..comm.communicator import Communicator
from ..comm.payload import LocalRows, gather_rows

LARGEST_BATCH = 8192  # per rank; padding is looked for among this many first and last rows
PROJECTIONS = 8  # of each of those rows
# A repeat may be embedded in a different batch from its original, and so be rounded differently. The
# tolerances are relative to the rows' standard deviation.
FLOAT32_TOLERANCE = 2e-5
HALF_PRECISION_TOLERANCE = 0.02


def rows_to_keep(comm: Communicator, rows: Tensor, labels: Tensor, counts: Sequence[int]) -> Tensor:
    """Returns the global indices of the rows that are no repeats. `labels` are those of all the ranks.

    Collectives: one gather, and one more if two ranks have the same labels.
    """
    kept = list(counts)
    if comm.size > 1:
        labels_by_rank = labels.split(kept)
        copies = _copied_ranks(comm, rows, labels_by_rank)
        ends = _gather_ends(comm, rows, counts)
        originals = [rank for rank in range(comm.size) if rank not in copies]
        padding = _padded_rows([ends[r] for r in originals], [labels_by_rank[r] for r in originals])
        kept = [0] * comm.size
        for rank, padded in zip(originals, padding, strict=True):
            kept[rank] = counts[rank] - padded
    indices = torch.arange(sum(counts)).split(list(counts))
    return torch.cat([of_rank[:count] for of_rank, count in zip(indices, kept, strict=True)])


def gather_projections(comm: Communicator, rows: Tensor, kept: Tensor, counts: Sequence[int]) -> Tensor:
    """One number for each of the ranks' `kept` rows, in rank order. Collectives: one gather."""
    return gather_rows(comm, [LocalRows(_project(rows, 1)[kept, 0], counts)])[0]


def are_copies(first: Tensor, second: Tensor) -> bool:
    """Whether two vectors of projections come from the same rows."""
    return bool(((first - second).abs() <= FLOAT32_TOLERANCE * first.std(correction=0)).all())


def _project(rows: Tensor, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(rows.shape[1], count, dtype=torch.float64, generator=generator).to(rows.device)
    # One output for all blocks: small results between the large copies would fragment the heap.
    projections = directions.new_empty(len(rows), count)
    for block, out in zip(rows.split(1024), projections.split(1024), strict=True):
        torch.mm(block.double(), directions, out=out)
    return projections.cpu()


def _copied_ranks(comm: Communicator, rows: Tensor, labels_by_rank: Sequence[Tensor]) -> set[int]:
    """The ranks that hold the same rows as an earlier one, in any order."""
    counts = [len(labels) for labels in labels_by_rank]
    ranks_by_labels: dict[tuple[float, ...], list[int]] = {}
    for rank, labels in enumerate(labels_by_rank):
        if len(labels):
            summary = len(labels), labels.min().item(), labels.max().item(), labels.long().sum().item()
            ranks_by_labels.setdefault(summary, []).append(rank)
    if all(len(ranks) == 1 for ranks in ranks_by_labels.values()):
        return set()
    projections = gather_projections(comm, rows, torch.arange(len(rows)), counts).split(counts)
    copies = set()
    for ranks in ranks_by_labels.values():
        originals: list[Tensor] = []
        for rank in ranks:
            ordered = projections[rank].sort().values
            if any(are_copies(original, ordered) for original in originals):
                copies.add(rank)
            else:
                originals.append(ordered)
    return copies


def _gather_ends(comm: Communicator, rows: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
    """For each rank, the projections of its first rows and then of its last rows."""
    if len(rows) > 2 * LARGEST_BATCH:
        rows = torch.cat([rows[:LARGEST_BATCH], rows[-LARGEST_BATCH:]])
    local = _project(rows, PROJECTIONS)
    sizes = [min(count, 2 * LARGEST_BATCH) for count in counts]
    return gather_rows(comm, [LocalRows(local, sizes)])[0].split(sizes)


def _padded_rows(ends: Sequence[Tensor], labels: Sequence[Tensor]) -> list[int]:
    """The number of padded rows at the end of each rank.

    A loader hands batches to the ranks in turn, and fills the last global batch with the first rows of the
    first one. DistributedSampler does so with batches of one row. The batch size is unknown, so we try each.
    """
    shortest = min(map(len, labels))
    if shortest == 0:
        return [0] * len(ends)
    projections = torch.cat(list(ends))
    spread = projections.std(0, correction=0).norm()
    # Among near-duplicates, a row that is merely close to another says nothing.
    near_the_last = (projections - projections[-1]).norm(dim=1) < 3 * HALF_PRECISION_TOLERANCE * spread
    is_distinct = near_the_last.sum() <= 2
    padding = [0] * len(ends)
    for size in (size for size in range(1, min(shortest, LARGEST_BATCH) + 1) if shortest % size == 0):
        first = torch.cat([part[:size] for part in ends]), torch.cat([part[:size] for part in labels])
        last = torch.cat([part[-size:] for part in ends]), torch.cat([part[-size:] for part in labels])
        is_lenient = is_distinct and shortest >= 4 * size  # or two close views could pass for padding
        tolerance = HALF_PRECISION_TOLERANCE if is_lenient else FLOAT32_TOLERANCE
        count = _longest_overlap(first, last, tolerance * spread)
        if count > sum(padding):
            padding = [min(size, max(0, count - size * later)) for later in reversed(range(len(ends)))]
    return padding


def _longest_overlap(first: tuple[Tensor, Tensor], last: tuple[Tensor, Tensor], tolerance: Tensor) -> int:
    """The largest n below their length for which `last` ends with the first n rows and labels of `first`."""

    def match(in_first: slice, in_last: slice) -> Tensor:
        is_close = (first[0][in_first] - last[0][in_last]).norm(dim=1) <= tolerance
        return is_close & (first[1][in_first] == last[1][in_last])

    ends_match = match(slice(None, -1), slice(-1, None))
    starts_match = match(slice(1), slice(1, None)).flip(0)
    candidates = torch.where(ends_match & starts_match)[0] + 1
    return next((n for n in reversed(candidates.tolist()) if match(slice(n), slice(-n, None)).all()), 0)
