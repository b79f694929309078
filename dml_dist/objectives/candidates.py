"""InfoNCE's candidates, and its two filters for wrong answers that may be right: by id, and by a margin."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..base.autograd import Number
from ..base.ids import NO_ID
from ..fused.grid import Band, Layout, References
from ..fused.pairs import Pairs
from ..fused.reductions import LogSumExp
from ..fused.relations import AllNegative, Partners, Relation, SameLabel, Side
from ..fused.score import Score
from .batch import Batch

ROUNDING_ULPS = 8


class Candidates(NamedTuple):
    rows: References
    ids: Tensor | None  # None if no rank has given ids
    is_queue: bool = False


def document_ids(batch: Batch) -> Tensor | None:
    """Of all the documents. One without an id gets its own, so that it matches its query and nothing else."""
    if not batch.flags["has ids"]:
        return None
    given = batch.all["ids"]
    return given.where(given != NO_ID, torch.arange(1, len(given) + 1, device=given.device) + NO_ID)


def candidate_sets(batch: Batch, apart: bool) -> list[Candidates]:
    """The documents, then the negatives, then the queue. The first two are one set, unless `apart`."""
    ids = document_ids(batch)
    documents, negatives = batch.all["documents"], batch.all["negatives"]
    negative_ids = batch.all["negative_ids"]
    if len(negatives) == 0:
        sets = [Candidates(documents, ids)]
    elif apart:
        sets = [Candidates(documents, ids), Candidates(negatives, negative_ids)]
    else:
        both_ids = None if ids is None else torch.cat([ids, negative_ids])
        sets = [Candidates(torch.cat([documents, negatives]), both_ids)]
    if batch.queue is not None and len(batch.queue.rows):
        sets.append(Candidates(batch.queue.rows, batch.queue.labels, is_queue=True))
    return sets


@torch.no_grad()
def margin_limits(score: Score, queries: Tensor, documents: Tensor, margin: float) -> Tensor:
    """For each query, the highest score that a wrong answer may have.

    A copy of the right answer is not above it, though a matrix product rounds it differently.
    """
    rounding: Number = ROUNDING_ULPS * torch.finfo(queries.dtype).eps
    if not score.normalized:  # a product's error follows the rows' lengths, however small the product is
        rounding = rounding * vector_norm(queries, dim=1) * vector_norm(documents, dim=1)
    return score.aligned(queries, documents) + (rounding + margin)


@dataclass
class Queries:
    """The queries of `batch.own`, with what decides which wrong answers count for them."""

    batch: Batch
    rows: Tensor
    score: Score
    ids: Tensor | None  # of their documents
    limits: Tensor | None  # from `margin_limits`. The documents' follow, if they are anchors too

    def same_id(self, candidates: Candidates) -> SameLabel | None:
        return None if self.ids is None or candidates.ids is None else SameLabel(self.ids, candidates.ids)

    def partners(self, candidates: Candidates) -> Partners:
        """The relation to candidates that begin with all the documents."""
        return Partners(self.batch.starts["queries"], self.same_id(candidates))

    def with_partners(self, candidates: Candidates, layout: Layout = Layout.ROWS) -> Pairs:
        return self._pairs(candidates, self.partners(candidates), layout)

    def with_wrong(self, wrong: Candidates) -> Pairs:
        return self._pairs(wrong, self.same_id(wrong) or AllNegative(), Layout.ROWS)

    def logsumexp(self, wrong: Candidates, gain: Number) -> Tensor:
        """For each query, the log-sum-exp of its logits with those of `wrong` that count."""
        return self.with_wrong(wrong).times(gain).reduce(LogSumExp(Side.NEGATIVES))[0].value

    def _pairs(self, candidates: Candidates, relation: Relation, layout: Layout) -> Pairs:
        pairs = self.batch.pairs(
            self.rows, candidates.rows, self.score, relation, layout, stored=candidates.is_queue
        )
        if self.limits is None:
            return pairs
        return pairs.within(Band(negatives_up_to=self.limits[: pairs.grid.size]))


def queries_of(batch: Batch, rows: Tensor, score: Score, limits: Tensor | None) -> Queries:
    ids, start = document_ids(batch), batch.starts["queries"]
    return Queries(batch, rows, score, None if ids is None else ids[start : start + len(rows)], limits)
