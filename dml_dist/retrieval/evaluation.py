"""Searching for this rank's queries, and summing each metric over them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..base.checks import to_common_dtype
from ..comm.communicator import Communicator
from ..comm.connections import CPU
from ..comm.handshake import handshake
from .arguments import same_id_rule, score_dtype, stacked_rules
from .corpus import Corpus, QueryBlock, is_excluded
from .metrics import OVER_THE_WHOLE_RANKING, average_precision, metrics_of
from .nearest import Neighbours
from .relevance import GradedRelevance, Grades, LabelRelevance
from .rounds import Round, plan_rounds
from .sets import GlobalSet

COUNTED = "the queries with a match"
FOUND_THEMSELVES = "the queries that found their own row under their own id"


@dataclass
class Evaluation:
    comm: Communicator
    queries: GlobalSet
    references: GlobalSet  # the very same object, if each query searches the other queries
    grades: Grades | None
    cutoffs: Sequence[int]
    normalize: bool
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
        rows = references.rows
        kept = None if len(references.kept) == len(rows) else references.kept.to(rows.device)
        local_keys = self.ref_keys[references.local].to(rows.device)
        dtype = score_dtype(queries.rows, rows)
        self.corpus = Corpus(rows, local_keys, references.local.start, self.normalize, dtype, kept)

    def sums(self) -> Counter[str]:
        """Over this rank's queries. Collectives: one header, and those of each round of the search."""
        sums: Counter[str] = Counter()
        for chosen, counts, depth in self._levels():
            for each in plan_rounds(self.comm, counts, depth):
                sums.update(self._of_round(each, chosen[each.local]))
        return sums

    def _rules(self) -> list[tuple[Tensor, Tensor]]:
        metadata, ref_metadata, rules = self.queries.metadata, self.references.metadata, []
        if self.queries is self.references:
            rules.append(same_id_rule(*[torch.arange(self.queries.size)] * 2))
        elif self.skip_own_id:
            rules.append(same_id_rule(metadata["ids"], ref_metadata["ids"]))
        if "cameras" in metadata:
            _, classes = torch.cat(to_common_dtype(metadata["labels"], ref_metadata["labels"])).unique(
                return_inverse=True
            )
            keys = torch.stack([classes, torch.cat([metadata["cameras"], ref_metadata["cameras"]])], 1)
            rules.append((keys[: self.queries.size], keys[self.queries.size :]))
        return rules

    def _levels(self) -> Iterator[tuple[Tensor, list[int], int]]:
        """Queries of about the same depth go together, so that one large class slows only its own.

        Yields this rank's queries of a level, every rank's number of them, and their depth.
        """
        size, matches = self.references.size, self.relevance.max_matches
        depths = matches.clamp(min=min(size, max(self.cutoffs, default=1)), max=size) * (matches > 0)
        levels = depths.double().log2().ceil()  # -inf without a match
        by_level = [torch.where(levels == level)[0] for level in range(size.bit_length() + 1)]
        with handshake(self.comm, "(counting the queries)") as header:
            header.per_rank = [
                *map(len, by_level),
                *(max(depths[each].tolist(), default=0) for each in by_level),
            ]
        columns = header.integer_columns()
        return zip(by_level, columns, map(max, columns[len(by_level) :]), strict=False)

    def _of_round(self, each: Round, chosen: Tensor) -> dict[str, float]:
        rows = self.queries.rows[self.queries.kept[chosen].to(self.queries.rows.device)]
        gathered = each.gather(QueryBlock(rows, self.keys[chosen]), self.corpus)
        result = Neighbours(*(part.cpu() for part in each.nearest(gathered, self.corpus)))
        if len(chosen) == 0:
            if self.full_ranking:
                each.places(gathered, self.corpus, result.indices)
            return {}
        indices, grades = self.relevance.relevant(chosen)
        metrics = metrics_of(
            self.relevance.gains(chosen, result.indices) * (result.indices >= 0), grades, self.cutoffs
        )
        if self.full_ranking:
            ranked = indices.masked_fill(is_excluded(self.keys[chosen], self.ref_keys[indices]), -1)
            ranked = pad(ranked.sort(1, descending=True).values, (0, each.depth), value=-1)[:, : each.depth]
            positions = each.places(gathered, self.corpus, ranked).cpu()
            metrics[OVER_THE_WHOLE_RANKING] = average_precision(positions, (ranked >= 0).sum(1), grades)
        counts = (grades > 0).any(1)
        sums = {name: values[counts].sum(dtype=torch.float64).item() for name, values in metrics.items()}
        return sums | {
            COUNTED: int(counts.sum()),
            FOUND_THEMSELVES: self._count_own_rows(chosen, rows, result),
        }

    def _count_own_rows(self, chosen: Tensor, rows: Tensor, result: Neighbours) -> int:
        """Equal ids alone say nothing, since queries and references may both be numbered from 0."""
        if "ids" not in self.queries.metadata or "ids" not in self.references.metadata:
            return 0
        ids = self.queries.metadata["ids"][self.queries.local][chosen]
        has_own_id = self.references.metadata["ids"][result.indices] == ids[:, None]
        with_itself = torch.ones(len(rows)) if self.normalize else rows.cpu().double().square().sum(1)
        is_own_row = torch.isclose(result.scores.double(), with_itself.double()[:, None], rtol=1e-4)
        return int((has_own_id & is_own_row).sum())
