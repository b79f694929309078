"""The queries or the references of an evaluation: this rank's rows, and every rank's labels and ids."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.checks import presence, read_labels
from ..base.ids import NO_ID, read_ids
from ..comm.communicator import Channel
from ..comm.connections import CPU
from ..comm.labels import reconciled
from ..comm.payload import Shard, gather_rows
from ..errors import InputError
from .arguments import read_rows
from .repeats import are_copies, gather_projections, rows_to_keep

QUERIES = "embeddings", "labels", "ids", "cameras"
REFERENCES = "ref_emb", "ref_labels", "ref_ids", "ref_cameras"


class OwnSide(NamedTuple):
    rows: Tensor
    tags: dict[str, Tensor]  # on the CPU, by the queries' names. With `relevance`, the ids are the labels too


class WholeSide(NamedTuple):
    """Of rows that repeat an id, or that a data loader has repeated, only the first is left."""

    rows: Tensor  # this rank's, as they were given
    kept: Tensor  # the places among them of those that are left
    tags: dict[str, Tensor]  # of every rank's that are left
    own: slice  # where this rank's lie among those
    counts: list[int]  # how many are left on each rank

    @property
    def size(self) -> int:
        return len(self.tags["labels"])


def read_side(names: Sequence[str], given: Sequence[Any], graded: bool, facts: dict[str, object]) -> OwnSide:
    """`given` has the arguments called `names`. What must be equal on all ranks is added to `facts`."""
    value, labels, ids, cameras = given
    rows = read_rows(names[0], value, facts)
    facts |= {names[2]: presence(ids), names[3]: presence(cameras)}
    if graded and (labels is not None or ids is None):
        raise InputError(f"relevance needs {names[2]}, and stands in for {names[1]}")
    if graded and cameras is not None:
        raise InputError(f"{names[3]} needs {names[1]}, not relevance")
    tags = {}
    for role, name, each in zip(QUERIES[2:], names[2:], (ids, cameras), strict=True):
        if each is not None:
            tags[role] = read_ids(name, each, (len(rows),), CPU)
    on_cpu = torch.empty(len(rows), 0, device=CPU)
    checked = tags["ids"] if graded else read_labels(names[1], labels, names[0], on_cpu)
    if checked is None:
        raise InputError(f"{names[1]} is None, but retrieval needs labels or relevance")
    return OwnSide(rows, tags | {"labels": checked})


def gather_side(
    channel: Channel, name: str, own: OwnSide, counts: list[int], types: Sequence[int]
) -> WholeSide:
    """`name` is that of the labels, and `types` are theirs on each rank. Collectives: one gather."""
    sent = own.tags | {"labels": reconciled(channel, name, own.tags["labels"], types)}
    tags = dict(zip(sent, gather_rows(channel, [Shard(each, counts) for each in sent.values()]), strict=True))
    if "ids" in tags:
        kept = _first_of_each(tags["ids"], tags["labels"])
    else:
        kept = rows_to_keep(channel, own.rows, tags["labels"], counts)
    edges = torch.searchsorted(kept, kept.new_tensor([0, *accumulate(counts)]))
    start, stop = edges[channel.rank : channel.rank + 2].tolist()
    if len(kept) < sum(counts):
        tags = {role: each[kept] for role, each in tags.items()}
    local = kept[start:stop] - sum(counts[: channel.rank])
    return WholeSide(own.rows, local, tags, slice(start, stop), edges.diff().tolist())


def are_the_same(channel: Channel, queries: WholeSide, references: WholeSide) -> bool:
    """Whether the references are the queries again. Collectives: two gathers, if their labels are equal."""
    shared = queries.tags.keys() & references.tags.keys()
    if queries.size == 0 or not all(torch.equal(queries.tags[key], references.tags[key]) for key in shared):
        return False
    sides = queries, references
    return are_copies(*(gather_projections(channel, side.rows, side.kept, side.counts) for side in sides))


def _first_of_each(ids: Tensor, labels: Tensor) -> Tensor:
    if (ids == NO_ID).sum() > 1:
        raise InputError("several rows have None as their id, and would count as one: give each row an id")
    ordered, order = ids.sort(stable=True)
    is_first = torch.ones(len(ids), dtype=torch.bool)
    is_repeat = ordered[1:] == ordered[:-1]
    if (labels[order[1:][is_repeat]] != labels[order[:-1][is_repeat]]).any():
        raise InputError(
            "rows with the same id have different labels, and would count as one. Ids are compared across "
            "ranks: use each row's index in the dataset, or dml_dist.global_arange(n)."
        )
    is_first[order[1:]] = ~is_repeat
    return torch.where(is_first)[0]
