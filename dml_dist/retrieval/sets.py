"""The queries or the references of an evaluation: this rank's rows, and every rank's labels and ids."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.checks import describe_presence, label_type, read_labels, to_common_dtype
from ..base.ids import NO_ID, read_ids
from ..comm.communicator import Communicator
from ..comm.connections import CPU
from ..comm.handshake import Header
from ..comm.payload import LocalRows, gather_rows, unify_label_dtype
from ..errors import InputError
from .corpus import Corpus, read_rows, require_same_width
from .exact_scores import Metric
from .repeats import are_copies, gather_projections, rows_to_keep

QUERIES = "embeddings", "labels", "ids", "cameras"
REFERENCES = "ref_emb", "ref_labels", "ref_ids", "ref_cameras"


class LocalSet(NamedTuple):
    rows: Tensor
    metadata: dict[str, Tensor]  # "labels", "ids" and "cameras", on the CPU. With `relevance`, labels are ids


class GlobalSet(NamedTuple):
    """Of rows with the same id, or that a data loader has repeated, only the first is kept."""

    rows: Tensor  # this rank's, as they were given
    kept: Tensor  # the indices into `rows` of the kept ones
    metadata: dict[str, Tensor]  # of all ranks' kept rows
    local: slice  # this rank's position in `metadata`
    counts: list[int]  # the number of kept rows on each rank

    @property
    def size(self) -> int:
        return len(self.metadata["labels"])

    def take(self, chosen: slice | Tensor) -> Tensor:
        """Some of this rank's kept rows."""
        return self.rows[self.kept[chosen].to(self.rows.device)]

    def corpus(self, keys: Tensor, metric: Metric) -> Corpus:
        """This rank's kept rows as references, with their exclusion `keys`."""
        kept = None if len(self.kept) == len(self.rows) else self.kept.to(self.rows.device)
        return Corpus(self.rows, keys.to(self.rows.device), self.local.start, metric, kept)


def read_sets(
    header: Header, queries: Sequence[Any], references: Sequence[Any], graded: bool = False
) -> list[LocalSet]:
    """Validates the arguments called QUERIES and REFERENCES. Returns the queries, and any references."""
    ref_emb, ref_labels, *others = references
    header.must_match["ref_emb"] = describe_presence(ref_emb)
    sets = [_read_set(QUERIES, queries, graded, header.must_match)]
    if ref_emb is queries[0] and ref_labels is None:
        ref_labels = queries[1]
    if ref_emb is not None:
        sets.append(_read_set(REFERENCES, (ref_emb, ref_labels, *others), graded, header.must_match))
        require_same_width(("embeddings", "ref_emb"), sets[0].rows, sets[1].rows)
    elif given := [name for name, each in zip(REFERENCES, references, strict=True) if each is not None]:
        raise InputError(f"{given[0]} was given without ref_emb")
    for name, local in zip(("labels", "ref_labels"), sets, strict=False):
        header.per_rank[name, "rows"] = len(local.rows)
        header.per_rank[name, "type"] = label_type(local.metadata["labels"])
    return sets


def gather_sets(comm: Communicator, header: Header, sets: Sequence[LocalSet]) -> tuple[GlobalSet, GlobalSet]:
    """The queries and the references, after the handshake of `read_sets`. Equal sets become one object."""
    queries = _gather_set(comm, header, "labels", sets[0])
    if len(sets) == 1:
        return queries, queries
    references = _gather_set(comm, header, "ref_labels", sets[1])
    return queries, queries if _are_the_same(comm, queries, references) else references


def class_numbers(queries: GlobalSet, references: GlobalSet) -> Tensor:
    """The labels of all queries and then of all references, as integers counted from 0."""
    labels = torch.cat(to_common_dtype(queries.metadata["labels"], references.metadata["labels"]))
    return labels.unique(return_inverse=True)[1]


def _read_set(
    names: Sequence[str], given: Sequence[Any], graded: bool, must_match: dict[str, object]
) -> LocalSet:
    """`given` has the arguments called `names`. What must be equal on all ranks is added to `must_match`."""
    value, labels, ids, cameras = given
    rows = read_rows(names[0], value, must_match)
    must_match |= {names[2]: describe_presence(ids), names[3]: describe_presence(cameras)}
    if graded and (labels is not None or ids is None):
        raise InputError(f"relevance needs {names[2]}, and stands in for {names[1]}")
    if graded and cameras is not None:
        raise InputError(f"{names[3]} needs {names[1]}, not relevance")
    metadata = {}
    for role, name, each in zip(QUERIES[2:], names[2:], (ids, cameras), strict=True):
        if each is not None:
            metadata[role] = read_ids(name, each, (len(rows),), CPU)
    on_cpu = torch.empty(len(rows), 0, device=CPU)
    checked = metadata["ids"] if graded else read_labels(names[1], labels, names[0], on_cpu)
    if checked is None:
        raise InputError(f"{names[1]} is None, but the metrics need labels, or for retrieval `relevance`")
    return LocalSet(rows, metadata | {"labels": checked})


def _gather_set(comm: Communicator, header: Header, name: str, local_set: LocalSet) -> GlobalSet:
    """Gathers the metadata and drops repeats. `name` is that of the labels."""
    counts, types = header.gathered()[name, "rows"], header.gathered()[name, "type"]
    sent = local_set.metadata | {"labels": unify_label_dtype(comm, name, local_set.metadata["labels"], types)}
    gathered = gather_rows(comm, [LocalRows(each, counts) for each in sent.values()])
    metadata = dict(zip(sent, gathered, strict=True))
    if "ids" in metadata:
        kept = _first_of_each(metadata["ids"], metadata["labels"])
    else:
        kept = rows_to_keep(comm, local_set.rows, metadata["labels"], counts)
    edges = torch.searchsorted(kept, kept.new_tensor([0, *accumulate(counts)]))
    start, stop = edges[comm.rank : comm.rank + 2].tolist()
    if len(kept) < sum(counts):
        metadata = {role: each[kept] for role, each in metadata.items()}
    local = kept[start:stop] - sum(counts[: comm.rank])
    return GlobalSet(local_set.rows, local, metadata, slice(start, stop), edges.diff().tolist())


def _are_the_same(comm: Communicator, queries: GlobalSet, references: GlobalSet) -> bool:
    """Whether the references are the queries again. Collectives: two gathers, if their labels are equal."""
    shared = queries.metadata.keys() & references.metadata.keys()
    has_same_metadata = all(torch.equal(queries.metadata[key], references.metadata[key]) for key in shared)
    if queries.size == 0 or not has_same_metadata:
        return False
    projections = [gather_projections(comm, s.rows, s.kept, s.counts) for s in (queries, references)]
    return are_copies(*projections)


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
