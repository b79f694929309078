"""Retrieval metrics over every rank's rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import normalize

from .base.checks import (
    LabelsLike,
    label_type,
    presence,
    read_labels,
    read_matrix,
    require_positive_int,
    tensor_facts,
)
from .base.cuts import own_span
from .base.ids import NO_ID, read_ids
from .comm.agreement import agreement
from .comm.channel import Channel
from .comm.labels import reconciled
from .comm.payload import Shard, gather_rows
from .errors import InputError
from .metrics.judges import ByGrades, ByLabels, Grades, read_grades
from .metrics.ranking import metric_names, summed_metrics

Ids = LabelsLike | Sequence[str]


class _Set(NamedTuple):
    """Queries or references, on the CPU. With `relevance`, the ids stand in for the labels."""

    rows: Tensor
    labels: Tensor
    ids: Tensor | None


@torch.compiler.disable
def evaluate_retrieval(
    embeddings: Tensor,
    labels: LabelsLike | None = None,
    ref_emb: Tensor | None = None,
    ref_labels: LabelsLike | None = None,
    *,
    ids: Ids | None = None,
    ref_ids: Ids | None = None,
    relevance: Mapping[Any, Mapping[Any, float]] | None = None,
    k: int | Sequence[int] = (1, 5, 10),
    group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> dict[str, float]:
    """Search for every rank's queries by cosine similarity. All ranks get the same dict.

    It holds `precision_at_1`, `r_precision` and `mean_average_precision_at_r`, as pml's AccuracyCalculator
    defines them; `recall_at_<k>`, the share of queries with a match among their k nearest; and `ndcg_at_<k>`
    and `mrr_at_<k>`, as trec_eval has them. Queries without a match are left out; if none remains, the
    values are NaN.

    Args:
        embeddings, labels: this rank's queries, (rows, width) and (rows,).
        ref_emb, ref_labels: this rank's references. Without them, each query searches all the others.
        ids, ref_ids: an integer or a string for each row. Rows that repeat one, as samplers pad, count once.
        relevance: {query id: {reference id: grade}}, in place of labels, for at least this rank's queries.
            A grade above 0 is a match.
        k: the cut-offs.

    Collectives: two headers, and one gather for the queries and one for the references.
    """
    with Channel("evaluate_retrieval", group, timeout, embeddings) as channel, torch.device("cpu"):
        channel.await_device()
        with agreement(channel) as header:
            cutoffs, graded = list(k) if isinstance(k, Sequence) else [k], relevance is not None
            for cutoff in cutoffs:
                require_positive_int("k", cutoff)
            facts, grades = header.facts, read_grades(relevance) if graded else {}
            facts |= {
                "k": [*map(int, cutoffs)],
                "ref_emb": presence(ref_emb),
                "relevance": presence(relevance),
            }
            sets = [_read(("embeddings", "labels", "ids"), embeddings, labels, ids, graded, facts)]
            if ref_emb is not None:
                sets.append(
                    _read(("ref_emb", "ref_labels", "ref_ids"), ref_emb, ref_labels, ref_ids, graded, facts)
                )
                if ref_emb.shape[1] != embeddings.shape[1]:
                    raise InputError(
                        f"ref_emb has width {ref_emb.shape[1]}, but embeddings {embeddings.shape[1]}"
                    )
            elif ref_labels is not None or ref_ids is not None:
                raise InputError("ref_labels and ref_ids need ref_emb")
            header.numbers = [number for one in sets for number in (len(one.rows), label_type(one.labels))]
        columns = list(zip(*header.by_rank, strict=True))
        queries, own = _gather(channel, "labels", sets[0], *columns[:2])
        references = queries if ref_emb is None else _gather(channel, "ref_labels", sets[1], *columns[2:])[0]
        with agreement(channel, "(adding up the ranks' scores)") as header:
            sides = queries.labels, references.labels, ref_emb is None
            judge = ByGrades(grades, *sides) if graded else ByLabels(*sides)
            known = _count_known(grades, queries.labels, references.labels)
            header.numbers = [*known, *summed_metrics(queries.rows, own, references.rows, judge, cutoffs)]
    judged, known_queries, known_references, counted, *sums = map(sum, zip(*header.by_rank, strict=True))
    has_rows = len(queries.rows) > 0 and len(references.rows) > 0
    if judged and has_rows and not (known_queries and known_references):
        side = "reference" if known_queries else "query"
        raise InputError(
            f"no {side} in relevance is among the rows' ids. Are they integers here, and strings there?"
        )
    return {
        name: x / counted if counted else math.nan
        for name, x in zip(metric_names(cutoffs), sums, strict=True)
    }


def _count_known(grades: Grades, ids: Tensor, ref_ids: Tensor) -> tuple[int, int, int]:
    """The relevant references in `grades`; then its queries, and those references, that are rows."""
    relevant = {reference for of_query in grades.values() for reference in of_query}
    if not relevant:
        return 0, 0, 0
    return len(relevant), len(grades.keys() & ids.tolist()), len(relevant.intersection(ref_ids.tolist()))


def _read(
    names: tuple[str, ...], rows: Any, labels: Any, ids: Any, graded: bool, facts: dict[str, object]
) -> _Set:
    facts |= tensor_facts(names[0], read_matrix(names[0], rows)) | {names[2]: presence(ids)}
    rows = rows.detach().cpu()
    if not rows.isfinite().all():
        raise InputError(f"{names[0]} has a non-finite row")
    ids = None if ids is None else read_ids(names[2], ids, (len(rows),), rows.device)
    if graded and (labels is not None or ids is None):
        raise InputError(f"relevance needs {names[2]}, and stands in for {names[1]}")
    if (labels := ids if graded else read_labels(names[1], labels, names[0], rows)) is None:
        raise InputError(f"{names[1]} is None, but retrieval needs labels or relevance")
    return _Set(normalize(rows.to(torch.promote_types(rows.dtype, torch.float32))).float(), labels, ids)


def _gather(
    channel: Channel, name: str, own: _Set, sizes: Sequence[float], label_types: Sequence[float]
) -> tuple[_Set, Tensor]:
    """All the distinct rows, and the places among them of those that this rank brought."""
    counts = [int(size) for size in sizes]
    parts = own.rows, reconciled(channel, name, own.labels, label_types), own.ids
    rows, labels, *ids = gather_rows(channel, [Shard(part, counts) for part in parts if part is not None])
    kept = torch.arange(len(rows))
    if ids and (ids[0] == NO_ID).sum() > 1:
        raise InputError("several rows have None as their id, and would count as one: give each row an id")
    if ids and len(rows):
        ordered, order = ids[0].sort(stable=True)
        kept = order[torch.cat([torch.ones(1, dtype=torch.bool), ordered[1:] != ordered[:-1]])].sort().values
        rows, labels = rows[kept], labels[kept]
    span = own_span(counts, channel.rank)
    return _Set(rows, labels, None), torch.where((kept >= span.start) & (kept < span.stop))[0]
