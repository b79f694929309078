"""The queries or the references of an evaluation: this rank's rows, and every rank's labels and ids."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.checks import describe_presence, label_type, read_labels, to_common_dtype
from ..base.ids import id_bytes, read_ids
from ..base.tensors import pad_to
from ..comm.communicator import Communicator
from ..comm.connections import CPU
from ..comm.handshake import Header
from ..comm.payload import LocalRows, gather_rows, unify_label_dtype
from ..errors import InputError
from .corpus import Corpus, read_rows, require_same_width
from .exact_scores import Metric
from .repeats import GivenSet, rows_to_keep

ONE_SET = "the references are the queries themselves"
QUERIES = "embeddings", "labels", "ids", "cameras"
REFERENCES = "ref_emb", "ref_labels", "ref_ids", "ref_cameras"


class LocalSet(NamedTuple):
    rows: Tensor
    # "labels", "cameras", "ids" and "id bytes", on the CPU. With `relevance`, the labels are the ids.
    metadata: dict[str, Tensor]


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

    def tie_order(self) -> Tensor | slice:
        """The order of all the rows among equal scores: by id if there are ids, with strings last."""
        if "ids" not in self.metadata:
            return slice(None)
        order, text = self.metadata["ids"].argsort(), self.metadata["id bytes"]
        if text.shape[1]:
            strings = text[order].numpy().view(f"S{text.shape[1]}")[:, 0]
            order = order[torch.from_numpy(np.argsort(strings, kind="stable"))]
        return order

    def corpus(self, keys: Tensor, metric: Metric, order: Tensor | slice = slice(None)) -> Corpus:
        """This rank's kept rows as references, numbered in `order`. `keys` are all ranks', in that order."""
        device = self.rows.device
        if isinstance(order, slice):
            kept = None if len(self.kept) == len(self.rows) else self.kept.to(device)
            return Corpus(self.rows, keys[self.local].to(device), self.local.start, metric, kept)
        (indices,) = torch.where((order >= self.local.start) & (order < self.local.stop))
        kept = self.kept[order[indices] - self.local.start].to(device)
        return Corpus(self.rows, keys[indices].to(device), indices.to(device), metric, kept)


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
        if "ids" in local.metadata:
            header.per_rank[name, "id bytes"] = local.metadata["id bytes"].shape[1]
    first, last = sets[0].metadata, sets[-1].metadata
    has_same_rows = ref_emb is None or ref_emb is queries[0] or len(sets[0].rows) == len(sets[-1].rows) == 0
    header.per_rank[ONE_SET] = has_same_rows and all(
        torch.equal(*to_common_dtype(first[role], last[role])) for role in first.keys() & last.keys()
    )
    return sets


def gather_sets(comm: Communicator, header: Header, sets: Sequence[LocalSet]) -> tuple[GlobalSet, GlobalSet]:
    """The queries and the references, after the handshake of `read_sets`. One object, if they are one set."""
    given = [_gather_metadata(comm, header, *each) for each in zip((QUERIES, REFERENCES), sets, strict=False)]
    if all(header.gathered()[ONE_SET]):
        given = [given[0]._replace(metadata=given[-1].metadata | given[0].metadata)]
    result = [_select(comm, *each) for each in zip(given, rows_to_keep(comm, given), strict=True)]
    return result[0], result[-1]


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
    if ids is not None:
        metadata["id bytes"] = id_bytes(ids, len(rows))
    checked = metadata["ids"] if graded else _read_classes(names, labels, len(rows))
    return LocalSet(rows, metadata | {"labels": checked})


def _read_classes(names: Sequence[str], labels: Any, rows: int) -> Tensor:
    is_listed = isinstance(labels, Iterable) and not isinstance(labels, Tensor)
    if is_listed and isinstance(next(iter(labels), None), str):
        return read_ids(names[1], labels, (rows,), CPU)
    checked = read_labels(names[1], labels, names[0], torch.empty(rows, 0, device=CPU))
    if checked is None:
        raise InputError(f"{names[1]} is None, but the metrics need labels, or for retrieval `relevance`")
    return checked


def _gather_metadata(comm: Communicator, header: Header, names: Sequence[str], local: LocalSet) -> GivenSet:
    name, by_rank = names[1], header.gathered()
    counts, sent = by_rank[name, "rows"], dict(local.metadata)
    sent["labels"] = unify_label_dtype(comm, name, sent["labels"], by_rank[name, "type"])
    if "ids" in sent:
        sent["id bytes"] = pad_to(sent["id bytes"], max(by_rank[name, "id bytes"]))
    gathered = gather_rows(comm, [LocalRows(each, counts) for each in sent.values()])
    return GivenSet(names[2], local.rows, dict(zip(sent, gathered, strict=True)), counts)


def _select(comm: Communicator, given: GivenSet, kept: Tensor) -> GlobalSet:
    counts, metadata = given.counts, given.metadata
    edges = torch.searchsorted(kept, kept.new_tensor([0, *accumulate(counts)]))
    start, stop = edges[comm.rank : comm.rank + 2].tolist()
    if len(kept) < sum(counts):
        metadata = {role: each[kept] for role, each in metadata.items()}
    local = kept[start:stop] - sum(counts[: comm.rank])
    return GlobalSet(given.rows, local, metadata, slice(start, stop), edges.diff().tolist())
