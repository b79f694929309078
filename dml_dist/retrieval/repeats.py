"""Finds the rows that count once: those that share an id, and without ids those that a data loader repeated.

Equal rows may also be data, as binary codes are. So without ids, a row is dropped only if it fits a loader's
pattern among rows that are otherwise distinct. If the pattern fits and the rows are not, the call is refused.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.checks import to_common_dtype
from ..base.ids import NO_ID
from ..base.tensors import local_slice
from ..comm.communicator import Communicator
from ..comm.payload import LocalRows, gather_rows
from ..errors import InputError
from .projections import FLOAT32_TOLERANCE, HALF_PRECISION_TOLERANCE, project, spread_of

LARGEST_BATCH = 8192  # per rank; padding is looked for among this many first and last rows
CLEARLY_DIFFERENT = 0.2  # a distance, relative to the rows' spread
DUPLICATE_SHARE = 0.02  # real datasets have a few duplicates, too few to form a pattern by chance


class GivenSet(NamedTuple):
    """The queries or the references, with any repeats."""

    ids_argument: str
    rows: Tensor  # this rank's
    metadata: dict[str, Tensor]  # of all ranks' rows
    counts: list[int]


Table = Sequence[GivenSet]  # sets whose rows belong together, one by one, as captions and their images do


def rows_to_keep(comm: Communicator, sets: Sequence[GivenSet]) -> list[Tensor]:
    """Each set's global indices of the rows that are no repeats. Collectives: up to two gathers a set."""
    kept = {each.ids_argument: _first_of_each_id(comm, each) for each in sets if "ids" in each.metadata}
    if len(kept) < len(sets):
        tables = [sets] if _are_paired(sets[0], sets[-1]) else [[each] for each in sets]
        originals = [_original_ranks(comm, table) for table in tables]
        for number, table in enumerate(tables):
            names = [each.ids_argument for each in table if each.ids_argument not in kept]
            if names:
                _require_whole_copies(names, table[0].counts, originals[number], originals[number - 1])
                kept |= dict.fromkeys(names, _without_repeats(comm, names, table, originals[number]))
        labels = sets[0].metadata["labels"]
        if len(sets) == 1 and len(labels) > len(kept["ids"]) == len(labels[kept["ids"]].unique()):
            raise _ambiguous(["ids"], "The rows of each class are all equal")  # as a class's code would be
    return [kept[each.ids_argument] for each in sets]


def _first_of_each_id(comm: Communicator, given: GivenSet) -> Tensor:
    ids, labels = given.metadata["ids"], given.metadata["labels"]
    if (ids == NO_ID).sum() > 1:
        raise InputError("several rows have None as their id, and would count as one: give each row an id")
    ordered, order = ids.sort(stable=True)
    is_repeat = ordered[1:] == ordered[:-1]
    repeats, earlier = order[1:][is_repeat], order[:-1][is_repeat]
    differ_in = "labels" if (labels[repeats] != labels[earlier]).any() else None
    if len(repeats) and not differ_in and _clearly_differ(comm, given, repeats, earlier):
        differ_in = "embeddings"
    if differ_in:
        raise InputError(
            f"rows with the same id in {given.ids_argument} have different {differ_in}, and would count as "
            "one. Ids are compared across ranks: use each row's index in the dataset, or "
            "dml_dist.global_arange(n)."
        )
    return torch.where(torch.ones(len(ids), dtype=torch.bool).index_fill_(0, repeats, False))[0]


def _clearly_differ(comm: Communicator, given: GivenSet, first: Tensor, second: Tensor) -> bool:
    """Whether any of the rows at the global indices `first` is far from its counterpart in `second`."""
    total = sum(given.counts)
    is_chosen = torch.zeros(total, dtype=torch.bool).index_fill_(0, torch.cat([first, second]), True)
    is_chosen[:: max(1, total // 256)] = True  # a sample of the others, for the spread
    (local,) = torch.where(is_chosen[local_slice(given.counts, comm.rank)])
    counts = [int(part.sum()) for part in is_chosen.split(given.counts)]
    (projections,) = gather_rows(comm, [LocalRows(project([given.rows], local), counts)])
    positions = is_chosen.cumsum(0) - 1
    distances = (projections[positions[first]] - projections[positions[second]]).norm(dim=1)
    rounding = FLOAT32_TOLERANCE * projections.norm(dim=1).max()  # a collapsed model has no spread
    return bool(distances.max() > CLEARLY_DIFFERENT * spread_of(projections) + rounding)


def _are_paired(queries: GivenSet, references: GivenSet) -> bool:
    labels = to_common_dtype(queries.metadata["labels"], references.metadata["labels"])
    return queries.counts == references.counts and torch.equal(*labels)


def _original_ranks(comm: Communicator, table: Table) -> list[int]:
    """For each rank, the first rank that holds the same rows, in any order."""
    counts = table[0].counts
    if comm.size == 1 or not any(counts):
        return [0] * comm.size
    labels = [part.sort().values for part in table[0].metadata["labels"].split(counts)]
    ranks_by_labels: dict[bytes, list[int]] = {}
    for rank, ordered in enumerate(labels):
        ranks_by_labels.setdefault(ordered.view(torch.uint8).numpy().tobytes(), []).append(rank)
    originals = list(range(comm.size))
    if len(ranks_by_labels) == comm.size:
        return originals
    local = project([each.rows for each in table], torch.arange(counts[comm.rank]), count=1)
    (gathered,) = gather_rows(comm, [LocalRows(local, counts)])
    tolerance = FLOAT32_TOLERANCE * spread_of(gathered)
    projections = [part.sort(0).values for part in gathered.split(counts)]
    for ranks in ranks_by_labels.values():
        for rank in ranks:
            originals[rank] = next(
                other
                for other in ranks
                if ((projections[other] - projections[rank]).abs() <= tolerance).all()
            )
    return originals


def _require_whole_copies(
    names: list[str], counts: list[int], originals: list[int], of_other: list[int]
) -> None:
    """Raises if ranks hold the same rows of one set, but different rows of the other."""
    with_rows = {original for original, count in zip(originals, counts, strict=True) if count}
    if names == ["ids"] and len(with_rows) == 1:
        return  # repeating all the queries changes no metric
    for rank, original in enumerate(originals):
        if counts[rank] and of_other[rank] != of_other[original]:
            raise _ambiguous(names, "Several ranks hold the same rows on one side, but not on the other")


def _without_repeats(comm: Communicator, names: list[str], table: Table, originals: list[int]) -> Tensor:
    counts = table[0].counts
    if comm.size == 1 or not any(counts):
        return torch.arange(counts[0])
    ranks = [rank for rank, original in enumerate(originals) if rank == original]
    kept = [count * (rank in ranks) for rank, count in enumerate(counts)]
    all_ends, all_labels = _gather_ends(comm, table), table[0].metadata["labels"].split(counts)
    ends, labels = [all_ends[rank] for rank in ranks], [all_labels[rank] for rank in ranks]
    spread, shortest = spread_of(torch.cat(ends)), min(map(len, labels))

    def are_distinct_without(padding: list[int], tolerance: Tensor) -> bool:
        rest = [part[: len(part) - count] for part, count in zip(ends, padding, strict=True)]
        return _are_distinct(torch.cat(rest), tolerance)

    tolerance = FLOAT32_TOLERANCE * spread
    padding = _padded_rows(ends, labels, tolerance, largest_batch=shortest)
    if (any(padding) or kept != counts) and not are_distinct_without(padding, tolerance):
        what = (
            "The last rows repeat the first, as padding does" if any(padding) else "Ranks hold the same rows"
        )
        raise _ambiguous(names, f"{what}, but other rows are equal too")
    if not any(padding):
        # In half precision a repeat is only close. So are two views of a dataset, which are no small batch.
        tolerance = HALF_PRECISION_TOLERANCE * spread
        close = _padded_rows(ends, labels, tolerance, largest_batch=shortest // 4)
        padding = close if any(close) and are_distinct_without(close, tolerance) else padding
    for rank, count in zip(ranks, padding, strict=True):
        kept[rank] -= count
    indices = torch.arange(sum(counts)).split(counts)
    return torch.cat([of_rank[:count] for of_rank, count in zip(indices, kept, strict=True)])


def _ambiguous(names: list[str], facts: str) -> InputError:
    return InputError(
        f"{facts}. They may be repeats, which count once, or data. Say which by passing "
        f"{' and '.join(names)}: each row's index in its dataset, or dml_dist.global_arange(n) if no row is "
        "a repeat."
    )


def _gather_ends(comm: Communicator, table: Table) -> Sequence[Tensor]:
    """For each rank, the projections of its first rows and then of its last rows."""
    chosen = torch.arange(len(table[0].rows))
    if len(chosen) > 2 * LARGEST_BATCH:
        chosen = torch.cat([chosen[:LARGEST_BATCH], chosen[-LARGEST_BATCH:]])
    local = project([each.rows for each in table], chosen)
    sizes = [min(count, 2 * LARGEST_BATCH) for count in table[0].counts]
    return gather_rows(comm, [LocalRows(local, sizes)])[0].split(sizes)


def _are_distinct(projections: Tensor, tolerance: Tensor) -> bool:
    """Whether almost none of a sample of the rows has another within `tolerance`."""
    sample = projections[:: max(1, len(projections) // 256)]
    neighbours = torch.zeros(len(sample), dtype=torch.int64)
    for block in projections.split(4096):
        distances = torch.cdist(sample, block, compute_mode="donot_use_mm_for_euclid_dist")
        neighbours += (distances <= tolerance).sum(1)
    return int((neighbours > 1).sum()) <= DUPLICATE_SHARE * len(sample)


def _padded_rows(
    ends: Sequence[Tensor], labels: Sequence[Tensor], tolerance: Tensor, largest_batch: int
) -> list[int]:
    """The number of rows at the end of each rank that look like padding.

    A loader hands batches to the ranks in turn, and fills the last global batch with the first rows of the
    first one. DistributedSampler does so with batches of one row. The batch size is unknown, so we try each.
    """
    rows, padding = len(labels[0]), [0] * len(ends)
    if any(len(part) != rows for part in labels):  # padding makes the ranks equally long
        return padding
    for size in (size for size in range(1, min(largest_batch, LARGEST_BATCH) + 1) if rows % size == 0):
        first = torch.cat([part[:size] for part in ends]), torch.cat([part[:size] for part in labels])
        last = torch.cat([part[-size:] for part in ends]), torch.cat([part[-size:] for part in labels])
        count = _longest_overlap(first, last, tolerance)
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
