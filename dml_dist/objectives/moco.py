"""The InfoNCE of Momentum Contrast: a query's own key against the queue."""

from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from ..base.autograd import Number
from ..fused.pairs import as_number
from ..fused.reductions import LogSumExp, softplus
from ..fused.relations import Relation, Side
from ..fused.score import Score
from .objective import Batch, Objective, Placement, Route, Tally

TO_UNIT_ROWS = Score(normalized=True, unit_refs=True)


class MoCo(Objective):
    """Of "queries", and "keys" that are normalised already."""

    name = "InfoNCE"

    def __init__(self, route: Route, temperature: Number) -> None:
        self.route, self.learned = route, {"temperature": temperature}
        self.sharded = route.placement is Placement.OWN_REFERENCES
        self.gathered, self.references = (None, ("queries",)) if self.sharded else (("keys",), ())

    def entries(self, batch: Batch) -> tuple[Tensor, None]:
        return batch.all["keys"], None

    def tally(self, batch: Batch, learned: Mapping[Hashable, Any]) -> Tally:
        assert batch.queue is not None
        queries, temperature = batch.own["queries"], as_number(learned["temperature"])
        pairs = self.pairs(batch, queries, batch.queue.rows, TO_UNIT_ROWS, Relation())
        if self.sharded:
            pairs.peers, pairs.shared = batch.peers, len(queries)
        (negatives,) = pairs.over(temperature).reduce(LogSumExp(Side.NEGATIVES))
        terms = softplus(negatives.value - pairs.aligned(batch.own["keys"]))
        return Tally({"loss": pairs.total(terms)}, local=sum(batch.counts["queries"]))

    def finish(self, tally: Tally) -> Number:
        return tally.sums["loss"] / max(tally.local, 1)
