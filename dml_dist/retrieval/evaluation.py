"""Searches for this rank's queries, and sums each metric over them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..comm.communicator import Communicator
from ..comm.connections import CPU
from ..comm.handshake import handshake
from .arguments import same_id_rule, stacked_rules
from .corpus import QueryBlock, is_excluded
from .exact_scores import Metric
from .metrics import OVER_THE_WHOLE_RANKING, average_precision, metrics_of
from .nearest import Neighbours
from .relevance import GradedRelevance, Grades, LabelRelevance
from .rounds import Round, plan_rounds, progress_bar
from .sets import GlobalSet, class_numbers

COUNTED = "the queries with a match"
FOUND_THEMSELVES = "the queries that found their own row under their own id"


@dataclass
class Evaluation:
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
        keys, self.ref_keys = stacked_rules(self._rules(), queries.size, references.size, CPU)
        self.keys = keys[queries.local]
        labels = queries.metadata["labels"][queries.local], references.metadata["labels"]
        self.relevance: LabelRelevance | GradedRelevance
        if self.grades is None:
            self.relevance = LabelRelevance(*labels, self.keys, self.ref_keys)
        else:
            self.relevance = GradedRelevance(self.grades, *labels, in_references=queries is references)
        self.corpus = references.corpus(self.ref_keys[references.local], self.metric)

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

    def _rules(self) -> list[tuple[Tensor, Tensor]]:
        metadata, ref_metadata, rules = self.queries.metadata, self.references.metadata, []
        if self.queries is self.references:
            rules.append(same_id_rule(*[torch.arange(self.queries.size)] * 2))
        elif self.skip_own_id:
            rules.append(same_id_rule(metadata["ids"], ref_metadata["ids"]))
        if "cameras" in metadata:
            classes = class_numbers(self.queries, self.references)
            keys = torch.stack([classes, torch.cat([metadata["cameras"], ref_metadata["cameras"]])], 1)
            rules.append((keys[: self.queries.size], keys[self.queries.size :]))
        return rules

    def _group_by_depth(self) -> Iterator[tuple[Tensor, list[int], int]]:
        """Groups queries by how many neighbours they need, so that one large class slows only its own
        queries.

        Yields, for each group: this rank's queries, every rank's number of queries, and the number of
        neighbours.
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
        rows = self.queries.take(chosen)
        gathered = each.gather(QueryBlock(rows, self.keys[chosen]), self.corpus)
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
        return sums | {
            COUNTED: int(counts.sum()),
            FOUND_THEMSELVES: self._count_own_rows(chosen, rows, result),
        }

    def _count_own_rows(self, chosen: Tensor, rows: Tensor, result: Neighbours) -> int:
        """Counts the queries that found themselves. Equal ids are not enough: both sets may count from 0."""
        if "ids" not in self.queries.metadata or "ids" not in self.references.metadata:
            return 0
        ids = self.queries.metadata["ids"][self.queries.local][chosen]
        has_own_id = self.references.metadata["ids"][result.indices] == ids[:, None]
        with_itself = self.metric.per_query(self.metric.prepare(rows), self.metric.prepare(rows[:, None]))
        is_own_row = torch.isclose(result.scores, with_itself.cpu(), rtol=1e-4)
        return int((has_own_id & is_own_row).sum())
