"""The InfoNCE of Momentum Contrast: a query's own key against the queue."""

from ..base.autograd import Number
from ..base.tally import Tally
from ..fused.reductions import Largest, LogSumExp, softplus
from ..fused.relations import AllNegative, Side
from ..fused.score import Score
from .batch import Batch
from .objective import Learned, Objective
from .routes import Route
from .stats import summed_stats

COSINE_WITH_KEYS = Score(normalized=True, unit_references=True)


class MoCo(Objective):
    """Of "queries", and "keys" that are normalised already."""

    name = "InfoNCE"

    def __init__(self, route: Route, temperature: Number) -> None:
        self.route = route
        self.learned = {"temperature": temperature}

    def tally(self, batch: Batch, learned: Learned) -> Tally:
        assert batch.queue is not None
        queries, keys = batch.own["queries"], batch.own["keys"]
        gain = 1 / learned["temperature"]
        pairs = batch.pairs(queries, batch.queue.rows, COSINE_WITH_KEYS, AllNegative(), stored=True)
        for_stats = [Largest(Side.NEGATIVES)] if self.stats else []
        wrong, *largest = pairs.times(gain).reduce(LogSumExp(Side.NEGATIVES), *for_stats)
        right = gain * COSINE_WITH_KEYS.aligned(queries, keys)
        tally = pairs.mean(softplus(wrong.value - right))
        if self.stats:
            hardest = (largest[0].value / gain).detach()
            tally.stats = summed_stats(COSINE_WITH_KEYS, queries, keys, hardest, pairs.directions[0])
        return tally
