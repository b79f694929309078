"""Retrieval metrics over every rank's rows."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ..base.checks import LabelsLike, describe_presence, require_positive_int
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..errors import InputError
from .arguments import Rows
from .evaluation import COUNTED, FOUND_THEMSELVES, Evaluation
from .exact_scores import read_metric
from .metrics import metric_names
from .relevance import Grades, read_grades
from .sets import GlobalSet, LocalSet, gather_sets, read_sets

Ids = LabelsLike | Sequence[str]


@torch.compiler.disable
@torch.no_grad()
def evaluate_retrieval(
    embeddings: Rows,
    labels: LabelsLike | None = None,
    ref_emb: Rows | None = None,
    ref_labels: LabelsLike | None = None,
    *,
    ids: Ids | None = None,
    ref_ids: Ids | None = None,
    relevance: Mapping[Any, Mapping[Any, float] | Collection[Any]] | None = None,
    k: int | Sequence[int] = (1, 5, 10),
    normalize: bool = True,
    metric: str = "dot",
    skip_own_id: bool = False,
    cameras: Ids | None = None,
    ref_cameras: Ids | None = None,
    full_ranking: bool = False,
    progress: bool = False,
    group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> dict[str, float]:
    """Rank every rank's references for every rank's queries, as `search` does. All ranks get the same dict.

    It holds `precision_at_1`, `r_precision` and `mean_average_precision_at_r`, as pml's AccuracyCalculator
    defines them; `recall_at_<k>`, the share of queries with a match among their k nearest; and
    `precision_at_<k>`, `map_at_<k>`, `ndcg_at_<k>`, `mrr_at_<k>` and `trec_recall_at_<k>`, as trec_eval has
    them. Queries without a match are left out; if none remains, the values are NaN.

    Args:
        embeddings, labels: this rank's queries, (rows, width) and (rows,).
        ref_emb, ref_labels: this rank's references. Without them, or if they are the queries, each query
            searches all the others.
        ids, ref_ids: an integer or a string for each row. Rows that repeat one count once. Without ids, so do
            a data loader's padding, and ranks that hold the same rows.
        relevance: {query id: {reference id: grade}}, in place of labels, for at least this rank's queries.
            A grade above 0 is a match. A set or list of ids stands for grades of 1.
        k: the cut-offs.
        normalize, metric, progress: as in `search`.
        skip_own_id: leave out a reference with the query's id, as BEIR does.
        cameras, ref_cameras: leave out a reference with both the query's label and its camera.
        full_ranking: add `mean_average_precision`, over the whole ranking.

    Collectives: three handshakes, up to four small gathers for each side, and those of `search` for each
    round of queries. `full_ranking` adds a gather, two handshakes and two all-reduces to a round.
    """
    with Communicator("evaluate_retrieval", group, timeout, embeddings) as comm, torch.device("cpu"):
        comm.wait_for_device()
        with handshake(comm) as header:
            cutoffs = _read_cutoffs(k)
            grades = None if relevance is None else read_grades(relevance)
            header.must_match |= {
                "k": cutoffs,
                "relevance": describe_presence(relevance),
                "normalize": bool(normalize),
                "metric": metric,
                "skip_own_id": bool(skip_own_id),
                "full_ranking": bool(full_ranking),
            }
            given = (embeddings, labels, ids, cameras), (ref_emb, ref_labels, ref_ids, ref_cameras)
            sets = read_sets(header, *given, graded=grades is not None)
            scoring = read_metric(metric, normalize, sets[0].rows, sets[-1].rows)
            if ref_emb is not None:
                _check_pair(*sets, skip_own_id=skip_own_id)
        queries, references = gather_sets(comm, header, sets)
        evaluation = Evaluation(
            comm, queries, references, grades, cutoffs, scoring, skip_own_id, full_ranking
        )
        sums = evaluation.sums(progress)
        names = metric_names(cutoffs, full_ranking)
        with handshake(comm, "(adding up the ranks' scores)") as header:
            header.summands = {name: sums[name] for name in (FOUND_THEMSELVES, COUNTED, *names)}
            header.summands |= _count_known(grades or {}, queries, references)
        totals = header.sums()

    for side in ("query", "reference"):
        if totals["relevant"] and queries.size and references.size and not totals[side]:
            raise InputError(
                f"no {side} in relevance is among the rows' ids. Are they integers here, and strings there?"
            )
    if totals[FOUND_THEMSELVES]:
        warnings.warn(
            "Some queries are also in ref_emb, under the same ids, and find themselves. Pass "
            "skip_own_id=True to leave those references out.",
            stacklevel=4,  # past the two decorators
        )
    return {name: totals[name] / totals[COUNTED] if totals[COUNTED] else math.nan for name in names}


def _read_cutoffs(k: int | Sequence[int]) -> list[int]:
    cutoffs = list(k) if isinstance(k, Sequence) else [k]
    for cutoff in cutoffs:
        require_positive_int("k", cutoff)
    return [int(cutoff) for cutoff in cutoffs]


def _check_pair(queries: LocalSet, references: LocalSet, *, skip_own_id: bool) -> None:
    if skip_own_id and not ("ids" in queries.metadata and "ids" in references.metadata):
        raise InputError("skip_own_id needs ids and ref_ids")
    if ("cameras" in queries.metadata) != ("cameras" in references.metadata):
        raise InputError("with ref_emb, pass both cameras and ref_cameras, or neither")


def _count_known(grades: Grades, queries: GlobalSet, references: GlobalSet) -> dict[str, int]:
    """How many references in `grades` are relevant, and how many ids of each side are among the rows."""
    relevant = {reference for of_query in grades.values() for reference in of_query}
    counts = {"relevant": len(relevant)}
    for side, ids, rows in ("query", grades, queries), ("reference", relevant, references):
        counts[side] = int(torch.isin(rows.metadata["ids"], torch.tensor(list(ids))).sum()) if relevant else 0
    return counts
