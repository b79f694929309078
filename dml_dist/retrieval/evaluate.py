"""Retrieval metrics over every rank's rows."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from ..base.checks import LabelsLike, describe_presence, require_positive_int
from ..base.ids import Ids
from ..comm.communicator import Communicator
from ..comm.connections import CPU
from ..comm.handshake import handshake
from ..errors import InputError
from .corpus import QueryBlock, Rows, is_excluded, no_keys, query_id_keys
from .exact_scores import Metric, read_metric
from .metrics import OVER_THE_WHOLE_RANKING, average_precision, metric_names, metrics_of
from .nearest import Neighbours
from .overlap import check_overlap
from .relevance import GradedRelevance, Grades, LabelRelevance, read_grades
from .search import Round, plan_rounds, progress_bar
from .sets import GlobalSet, LocalSet, class_numbers, gather_sets, read_sets

COUNTED = "the queries with a match"
LEAVE_OUT_OWN_ROWS = "To leave each query's own row out, pass ids, ref_ids and skip_own_id=True."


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
        embeddings, labels: this rank's queries, (rows, width) and (rows,). Labels may be strings.
        ref_emb, ref_labels: this rank's references. Without them, or if `ref_emb` is the very tensor
            `embeddings`, each query searches all the others.
        ids, ref_ids: an integer or a string for each row. Rows that share one count once, and equal
            scores go to the lower id. Without ids, a data loader's padding and ranks with the same inputs
            count once, or are refused where they could be data.
        relevance: {query id: {reference id: grade}}, in place of labels, for at least this rank's queries.
            A grade above 0 is a match. A set or list of ids stands for grades of 1.
        k: the cut-offs.
        normalize, metric, progress: as in `search`.
        skip_own_id: leave out a reference with the query's id, as BEIR does.
        cameras, ref_cameras: leave out a reference with both the query's label and its camera.
        full_ranking: add `mean_average_precision`, over the whole ranking.

    Collectives: four handshakes, up to four small gathers for each side, and those of `search` for each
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
        if not skip_own_id and cameras is None:  # either leaves a query's own row out
            check_overlap(comm, queries, references, LEAVE_OUT_OWN_ROWS)
        evaluation = Evaluation(
            comm, queries, references, grades, cutoffs, scoring, skip_own_id, full_ranking
        )
        sums = evaluation.sums(progress)
        names = metric_names(cutoffs, full_ranking)
        with handshake(comm, "(adding up the ranks' scores)") as header:
            header.summands = {name: sums[name] for name in (COUNTED, *names)}
            header.summands |= _count_known(grades or {}, queries, references)
        totals = header.sums()

    for side in ("query", "reference"):
        if totals["relevant"] and queries.size and references.size and not totals[side]:
            raise InputError(
                f"no {side} in relevance is among the rows' ids. Are they integers here, and strings there?"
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


@dataclass
class Evaluation:
    """Searches for this rank's queries, and sums each metric over them."""

    comm: Communicator
    queries: GlobalSet
    references: GlobalSet  # the same object as `queries`, if each query searches the other queries
    grades: Grades | None
    cutoffs: Sequence[int]
    metric: Metric
    skip_own_id: bool
    full_ranking: bool

    def __post_init__(self) -> None:
        queries, references = self.queries, self.references
        order = references.tie_order()  # from here on, the references are numbered in this order
        keys, ref_keys = self._exclusion_keys().split([queries.size, references.size])
        self.keys, self.ref_keys = keys[queries.local], ref_keys[order]
        labels = queries.metadata["labels"][queries.local], references.metadata["labels"][order]
        self.relevance: LabelRelevance | GradedRelevance
        if self.grades is None:
            self.relevance = LabelRelevance(*labels, self.keys, self.ref_keys)
        else:
            self.relevance = GradedRelevance(self.grades, *labels, in_references=queries is references)
        self.corpus = references.corpus(self.ref_keys, self.metric, order)

    def sums(self, progress: bool) -> Counter[str]:
        """The sum of each metric over this rank's queries. Collectives: one handshake, and the search's."""
        sums: Counter[str] = Counter()
        groups = list(self._group_by_depth())
        with progress_bar(self.comm, sum(sum(counts) for _, counts, _ in groups), progress) as bar:
            for chosen, counts, depth in groups:
                for each in plan_rounds(self.comm, counts, depth):
                    sums.update(self._evaluate_round(each, chosen[each.local]))
                    bar.update(sum(each.counts))
        return sums

    def _exclusion_keys(self) -> Tensor:
        """(queries + references, rules): see `is_excluded`."""
        metadata, ref_metadata = self.queries.metadata, self.references.metadata
        rules = [no_keys(self.queries.size + self.references.size, CPU)]
        if self.queries is self.references:
            rules.append(torch.arange(self.queries.size).repeat(2))
        elif self.skip_own_id:
            rules.append(torch.cat([query_id_keys(metadata["ids"]), ref_metadata["ids"]]))
        if "cameras" in metadata:
            cameras, numbers = torch.cat([metadata["cameras"], ref_metadata["cameras"]]).unique(
                return_inverse=True
            )
            rules.append(class_numbers(self.queries, self.references) * len(cameras) + numbers)
        return torch.column_stack(rules)

    def _group_by_depth(self) -> Iterator[tuple[Tensor, list[int], int]]:
        """Groups queries by how many neighbours they need, so that a large class slows only its own.

        Yields, for each group: this rank's queries, every rank's number of queries, and that depth.
        """
        size, matches = self.references.size, self.relevance.max_matches
        depths = matches.clamp(min=min(size, max(self.cutoffs, default=1)), max=size) * (matches > 0)
        levels = depths.double().log2().ceil()  # -inf without a match
        by_level = [torch.where(levels == level)[0] for level in range(size.bit_length() + 1)]
        with handshake(self.comm, "(counting the queries)") as header:
            for level, chosen in enumerate(by_level):
                header.per_rank["queries", level] = len(chosen)
                header.per_rank["depth", level] = max(depths[chosen].tolist(), default=0)
        by_rank = header.gathered()
        for level, chosen in enumerate(by_level):
            yield chosen, by_rank["queries", level], max(by_rank["depth", level])

    def _evaluate_round(self, each: Round, chosen: Tensor) -> dict[str, float]:
        gathered = each.gather(QueryBlock(self.queries.take(chosen), self.keys[chosen]), self.corpus)
        result = Neighbours(*(part.cpu() for part in each.nearest(gathered, self.corpus)))
        if len(chosen) == 0:
            if self.full_ranking:
                each.positions_in_ranking(gathered, self.corpus, result.indices)
            return {}
        indices, grades = self.relevance.relevant(chosen)
        gains = self.relevance.gains(chosen, result.indices) * (result.indices >= 0)
        metrics = metrics_of(gains, grades, self.cutoffs)
        if self.full_ranking:
            ranked = indices.masked_fill(is_excluded(self.keys[chosen], self.ref_keys[indices]), -1)
            ranked = pad(ranked.sort(1, descending=True).values, (0, each.depth), value=-1)[:, : each.depth]
            positions = each.positions_in_ranking(gathered, self.corpus, ranked).cpu()
            metrics[OVER_THE_WHOLE_RANKING] = average_precision(positions, (ranked >= 0).sum(1), grades)
        counts = (grades > 0).any(1)
        sums = {name: values[counts].sum(dtype=torch.float64).item() for name, values in metrics.items()}
        return sums | {COUNTED: int(counts.sum())}
