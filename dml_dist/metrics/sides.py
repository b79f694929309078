"""The queries or the references of an evaluation: this rank's rows, and every rank's labels and ids."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.checks import presence, read_labels
from ..base.cuts import own_span
from ..base.ids import NO_ID, read_ids
from ..comm.channel import Channel
from ..comm.labels import reconciled
from ..comm.links import CPU
from ..comm.payload import Shard, gather_rows
from ..errors import InputError
from ..searching.arguments import read_rows

QUERIES = "embeddings", "labels", "ids", "cameras"
REFERENCES = "ref_emb", "ref_labels", "ref_ids", "ref_cameras"


class OwnSide(NamedTuple):
    rows: Tensor
    tags: dict[str, Tensor]  # on the CPU, by the queries' names. With `relevance`, the ids are the labels too


class WholeSide(NamedTuple):
    """Of rows that repeat an id, only the first is left."""

    rows: Tensor  # this rank's, as they were given
    kept: Tensor  # the places among them of those that are left
    tags: dict[str, Tensor]  # of every rank's that are left
    own: slice  # where this rank's lie among those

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
    kept = _first_of_each(tags["ids"]) if "ids" in tags else torch.arange(sum(counts))
    span = own_span(counts, channel.rank)
    start, stop = torch.searchsorted(kept, kept.new_tensor([span.start, span.stop])).tolist()
    if len(kept) < sum(counts):
        tags = {role: each[kept] for role, each in tags.items()}
    return WholeSide(own.rows, kept[start:stop] - span.start, tags, slice(start, stop))


def _first_of_each(ids: Tensor) -> Tensor:
    if (ids == NO_ID).sum() > 1:
        raise InputError("several rows have None as their id, and would count as one: give each row an id")
    ordered, order = ids.sort(stable=True)
    is_first = torch.ones(len(ids), dtype=torch.bool)
    is_first[order[1:]] = ordered[1:] != ordered[:-1]
    return torch.where(is_first)[0]
