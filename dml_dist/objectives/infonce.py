"""Cross-entropy of each query's own document against all the other candidates."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..base.tally import Tally
from ..fused.cells import MASKED
from ..fused.grid import Layout
from ..fused.reductions import LogSumExp, Sum, softplus
from ..fused.relations import Side
from ..fused.score import Score
from .batch import Batch
from .candidates import candidate_sets, margin_limits, queries_of
from .objective import Learned, Objective
from .routes import Route
from .stats import infonce_stats


@dataclass
class InfoNCE(Objective):
    """Of "queries", "documents", "negatives", "ids" and "negative_ids", with the flag "has ids"."""

    route: Route
    learned: Learned
    score: Score
    symmetric: bool
    margin: float | None

    name = "InfoNCE"
    references = ("documents", "negatives", "ids", "negative_ids")

    def __post_init__(self) -> None:
        self.constants = ("queries",) if self.symmetric and self.margin is not None else ()

    def tally(self, batch: Batch, learned: Learned) -> Tally:
        gain = 1 / learned["temperature"]
        queries = queries_of(batch, batch.own["queries"], self.score, self._limits(batch))
        first, *others = candidate_sets(batch, apart=self.symmetric)

        # With `symmetric`, the documents are anchors too, after the queries.
        pairs = queries.with_partners(first, Layout.BOTH if self.symmetric else Layout.ROWS).times(gain)
        of_first, right = pairs.reduce(LogSumExp(Side.NEGATIVES), Sum(Side.POSITIVES))
        wrong = of_first.value
        for candidates in others:
            more = queries.logsumexp(candidates, gain)
            wrong = torch.logaddexp(wrong, pad(more, (0, len(wrong) - len(more)), value=MASKED))
        tally = pairs.mean(softplus(wrong - right.value))
        if self.stats:
            tally.stats = infonce_stats(batch, self.score)
        return tally

    def _limits(self, batch: Batch) -> Tensor | None:
        if self.margin is None:
            return None
        limits = margin_limits(self.score, batch.own["queries"], batch.own["documents"], self.margin)
        if not self.symmetric:
            return limits
        of_documents = margin_limits(self.score, batch.all["queries"], batch.all["documents"], self.margin)
        return torch.cat([limits, of_documents])
