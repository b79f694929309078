"""Retrieval metrics over every rank's rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import normalize

from .base.checks import (
    Labels,
    label_type,
    presence,
    read_embeddings,
    read_labels,
    require_matrix,
    require_positive_int,
    tensor_facts,
)
from .comm.agreement import agreement
from .comm.channel import Channel
from .comm.labels import reconciled
from .comm.payload import Shard, gather_rows, own_span
from .errors import InputError, InputTypeError

NEIGHBOUR_BUDGET = 2**21  # queries x neighbours held at once


@dataclass
class _Set:
    """Queries or references, on the CPU."""

    rows: Tensor
    labels: Tensor
    ids: Tensor | None


@torch.compiler.disable
def evaluate_retrieval(
    embeddings: Tensor,
    labels: Labels,
    ref_emb: Tensor | None = None,
    ref_labels: Labels | None = None,
    *,
    ids: Labels | None = None,
    ref_ids: Labels | None = None,
    k: int | Sequence[int] = (1, 5, 10),
    group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> dict[str, float]:
    """Search for every rank's queries by cosine similarity. All ranks get the same dict.

    It holds `precision_at_1`, `r_precision` and `mean_average_precision_at_r`, as pml's AccuracyCalculator
    defines them, and `recall_at_<k>`: the share of queries with a match among their k nearest. Queries that
    no reference matches are left out; if none remains, the values are NaN.

    Args:
        embeddings, labels: this rank's queries, (rows, width) and (rows,).
        ref_emb, ref_labels: this rank's references. Without them, each query searches all the others.
        ids, ref_ids: an integer for each row. Rows that repeat an id, as samplers pad with, count once.
        k: the cut-offs for recall.

    Collectives: two headers, and one gather for the queries and one for the references.
    """
    channel = Channel("evaluate_retrieval", group, timeout, embeddings)
    with agreement(channel) as header:
        cutoffs = list(k) if isinstance(k, Sequence) else [k]
        for cutoff in cutoffs:
            require_positive_int("k", cutoff)
        header.facts |= {"k": [int(cutoff) for cutoff in cutoffs], "ref_emb": presence(ref_emb)}
        sets = [_read(("embeddings", "labels", "ids"), embeddings, labels, ids, header.facts)]
        if ref_emb is not None:
            sets.append(
                _read(("ref_emb", "ref_labels", "ref_ids"), ref_emb, ref_labels, ref_ids, header.facts)
            )
            if ref_emb.shape[1] != embeddings.shape[1]:
                raise InputError(
                    f"ref_emb has width {ref_emb.shape[1]}, but embeddings {embeddings.shape[1]}"
                )
        elif ref_labels is not None or ref_ids is not None:
            raise InputError("ref_labels and ref_ids need ref_emb")
        header.numbers = [number for one in sets for number in (len(one.rows), label_type(one.labels))]
    columns = list(zip(*header.by_rank, strict=True))
    queries, own_rows = _gather(channel, "labels", sets[0], *columns[:2])
    references = queries if ref_emb is None else _gather(channel, "ref_labels", sets[1], *columns[2:])[0]

    with agreement(channel, "(adding up the ranks' scores)") as header:
        header.numbers = _score(queries, own_rows, references, cutoffs)
    names = ["precision_at_1", "r_precision", "mean_average_precision_at_r"]
    names += [f"recall_at_{cutoff}" for cutoff in cutoffs]
    counted, *sums = map(sum, zip(*header.by_rank, strict=True))
    return {name: total / counted if counted else math.nan for name, total in zip(names, sums, strict=True)}


def _read(names: tuple[str, str, str], rows: Any, labels: Any, ids: Any, facts: dict[str, object]) -> _Set:
    require_matrix(names[0], read_embeddings(names[0], rows))
    facts |= tensor_facts(names[0], rows) | {names[2]: presence(ids)}
    rows = rows.detach().cpu()
    if not rows.isfinite().all():
        raise InputError(f"{names[0]} has a non-finite row")
    labels, ids = read_labels(names[1], labels, names[0], rows), read_labels(names[2], ids, names[0], rows)
    if labels is None:
        raise InputError(f"{names[1]} is None, but retrieval needs labels")
    if ids is not None and len(ids) and ids.is_floating_point():
        raise InputTypeError(f"{names[2]} must hold integers, not {ids.dtype}")
    rows = normalize(rows.to(torch.promote_types(rows.dtype, torch.float32))).float()
    return _Set(rows, labels, None if ids is None else ids.long())


def _gather(
    channel: Channel, name: str, own: _Set, sizes: Sequence[float], label_types: Sequence[float]
) -> tuple[_Set, Tensor]:
    """All the distinct rows, and the places among them of those that this rank brought."""
    counts = [int(size) for size in sizes]
    parts = own.rows, reconciled(channel, name, own.labels, label_types), own.ids
    rows, labels, *ids = gather_rows(channel, [Shard(part, counts) for part in parts if part is not None])
    kept = torch.arange(len(rows))
    if ids and len(rows):
        ordered, order = ids[0].sort(stable=True)
        kept = order[torch.cat([torch.tensor([True]), ordered[1:] != ordered[:-1]])].sort().values
        rows, labels = rows[kept], labels[kept]
    span = own_span(counts, channel.rank)
    return _Set(rows, labels, None), torch.where((kept >= span.start) & (kept < span.stop))[0]


def _score(queries: _Set, own_rows: Tensor, references: _Set, cutoffs: Sequence[int]) -> list[float]:
    """The number of this rank's queries that count, and the sum of each metric over them."""
    import faiss

    in_references = int(queries is references)
    labels, ref_labels = queries.labels, references.labels
    if labels.dtype != ref_labels.dtype:
        labels, ref_labels = labels.double(), ref_labels.double()
    ordered = ref_labels.sort().values
    matches = (
        torch.searchsorted(ordered, labels, right=True) - torch.searchsorted(ordered, labels) - in_references
    )
    own_rows = own_rows[matches[own_rows] > 0]
    sums = torch.zeros(3 + len(cutoffs), dtype=torch.float64)
    if len(own_rows) == 0:
        return [0, *sums.tolist()]

    depth = min(max(int(matches[own_rows].max()), *cutoffs, 1), len(ref_labels) - in_references)
    places = torch.arange(1, depth + 1)
    for chunk in own_rows.split(max(1, min(NEIGHBOUR_BUDGET // depth, 8192))):
        rows = queries.rows[chunk].numpy()
        _, found = faiss.knn(rows, references.rows.numpy(), depth + in_references, faiss.METRIC_INNER_PRODUCT)
        neighbours = torch.from_numpy(found)
        if in_references:
            itself = neighbours == chunk[:, None]
            itself[:, -1] |= ~itself.any(1)  # duplicates may have crowded the query out
            neighbours = neighbours[~itself].view(len(chunk), depth)
        hits = ref_labels[neighbours] == labels[chunk, None]
        relevant = (hits & (places <= matches[chunk, None])).double()
        precision = relevant.cumsum(1) / places
        scores = [
            hits[:, 0],
            relevant.sum(1) / matches[chunk],
            (precision * relevant).sum(1) / matches[chunk],
        ]
        scores += [hits[:, :cutoff].any(1) for cutoff in cutoffs]
        sums += torch.stack([score.sum(dtype=torch.float64) for score in scores])
    return [len(own_rows), *sums.tolist()]
