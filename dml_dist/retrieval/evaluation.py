"""Searching for this rank's queries, and summing each metric over them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..base.checks import comparable
from ..comm.communicator import Channel
from ..comm.connections import CPU
from ..comm.handshake import agreement
from .arguments import same_id_rule, score_dtype, stacked_rules
from .corpus import Corpus, QueryBlock, is_left_out
from .metrics import OVER_THE_WHOLE_RANKING, average_precision, metrics_of
from .nearest import Neighbours
from .relevance import ByGrades, ByLabels, Grades
from .rounds import Round, rounds
from .sets import WholeSide

COUNTED = "the queries with a match"
FOUND_THEMSELVES = "the queries that found their own row under their own id"


@dataclass
class Evaluation:
    channel: Channel
    queries: WholeSide
    references: WholeSide  # the very same object, if each query searches the other queries
    grades: Grades | None
    cutoffs: Sequence[int]
    normalize: bool
    skip_own_id: bool
    full_ranking: bool

    def __post_init__(self) -> None:
        queries, references = self.queries, self.references
        keys, self.ref_keys = stacked_rules(self._rules(), queries.size, references.size, CPU)
        self.keys = keys[queries.own]
        labels = queries.tags["labels"][queries.own], references.tags["labels"]
        self.judge: ByLabels | ByGrades
        if self.grades is None:
            self.judge = ByLabels(*labels, self.keys, self.ref_keys)
        else:
            self.judge = ByGrades(self.grades, *labels, in_references=queries is references)
        rows = references.rows
        kept = None if len(references.kept) == len(rows) else references.kept.to(rows.device)
        own_keys = self.ref_keys[references.own].to(rows.device)
        dtype = score_dtype(queries.rows, rows)
        self.corpus = Corpus(rows, own_keys, references.own.start, self.normalize, dtype, kept)

    def sums(self) -> Counter[str]:
        """Over this rank's queries. Collectives: one header, and those of each round of the search."""
        sums: Counter[str] = Counter()
        for chosen, counts, depth in self._levels():
            for each in rounds(self.channel, counts, depth):
                sums.update(self._of_round(each, chosen[each.own]))
        return sums

    def _rules(self) -> list[tuple[Tensor, Tensor]]:
        tags, ref_tags, rules = self.queries.tags, self.references.tags, []
        if self.queries is self.references:
            rules.append(same_id_rule(*[torch.arange(self.queries.size)] * 2))
        elif self.skip_own_id:
            rules.append(same_id_rule(tags["ids"], ref_tags["ids"]))
        if "cameras" in tags:
            _, classes = torch.cat(comparable(tags["labels"], ref_tags["labels"])).unique(return_inverse=True)
            keys = torch.stack([classes, torch.cat([tags["cameras"], ref_tags["cameras"]])], 1)
            rules.append((keys[: self.queries.size], keys[self.queries.size :]))
        return rules

    def _levels(self) -> Iterator[tuple[Tensor, list[int], int]]:
        """Queries of about the same depth go together, so that one large class slows only its own.

        Yields this rank's queries of a level, every rank's number of them, and their depth.
        """
        size, matches = self.references.size, self.judge.most_matches
        depths = matches.clamp(min=min(size, max(self.cutoffs, default=1)), max=size) * (matches > 0)
        levels = depths.double().log2().ceil()  # -inf without a match
        by_level = [torch.where(levels == level)[0] for level in range(size.bit_length() + 1)]
        with agreement(self.channel, "(counting the queries)") as header:
            header.numbers = [
                *map(len, by_level),
                *(max(depths[each].tolist(), default=0) for each in by_level),
            ]
        columns = header.integer_columns()
        return zip(by_level, columns, map(max, columns[len(by_level) :]), strict=False)

    def _of_round(self, each: Round, chosen: Tensor) -> dict[str, float]:
        rows = self.queries.rows[self.queries.kept[chosen].to(self.queries.rows.device)]
        gathered = each.gather(QueryBlock(rows, self.keys[chosen]), self.corpus)
        found = Neighbours(*(part.cpu() for part in each.nearest(gathered, self.corpus)))
        if len(chosen) == 0:
            if self.full_ranking:
                each.places(gathered, self.corpus, found.indices)
            return {}
        indices, grades = self.judge.relevant(chosen)
        metrics = metrics_of(
            self.judge.gains(chosen, found.indices) * (found.indices >= 0), grades, self.cutoffs
        )
        if self.full_ranking:
            ranked = indices.masked_fill(is_left_out(self.keys[chosen], self.ref_keys[indices]), -1)
            ranked = pad(ranked.sort(1, descending=True).values, (0, each.depth), value=-1)[:, : each.depth]
            places = each.places(gathered, self.corpus, ranked).cpu()
            metrics[OVER_THE_WHOLE_RANKING] = average_precision(places, (ranked >= 0).sum(1), grades)
        counts = (grades > 0).any(1)
        sums = {name: values[counts].sum(dtype=torch.float64).item() for name, values in metrics.items()}
        return sums | {
            COUNTED: int(counts.sum()),
            FOUND_THEMSELVES: self._count_own_rows(chosen, rows, found),
        }

    def _count_own_rows(self, chosen: Tensor, rows: Tensor, found: Neighbours) -> int:
        """Equal ids alone say nothing, since queries and references may both be numbered from 0."""
        if "ids" not in self.queries.tags or "ids" not in self.references.tags:
            return 0
        ids = self.queries.tags["ids"][self.queries.own][chosen]
        has_own_id = self.references.tags["ids"][found.indices] == ids[:, None]
        with_itself = torch.ones(len(rows)) if self.normalize else rows.cpu().double().square().sum(1)
        is_own_row = torch.isclose(found.scores.double(), with_itself.double()[:, None], rtol=1e-4)
        return int((has_own_id & is_own_row).sum())
