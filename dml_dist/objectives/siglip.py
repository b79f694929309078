"""A logistic loss on every pair of two towers' rows."""

from collections.abc import Hashable, Mapping
from typing import Any

from ..base.autograd import Number
from ..fused.pairs import as_number
from ..fused.reductions import Softplus
from ..fused.relations import Labels, Partners, Side
from ..fused.score import COSINE
from .objective import Batch, Objective, Route, Tally


class SigLIP(Objective):
    """Of "a" and "b", and "labels" if there are any."""

    name, spreads_nan = "SigLIP", True
    gathered, references = ("b", "labels"), ("b",)

    def __init__(self, route: Route, scale: Number, bias: Number) -> None:
        self.route, self.learned = route, {"scale": scale, "bias": bias}

    def tally(self, batch: Batch, learned: Mapping[Hashable, Any]) -> Tally:
        count = max(sum(batch.counts["a"]), 1)
        if len(batch.own["a"]) == 0:
            return Tally({"loss": 0}, local=count)
        scale, bias, labels = as_number(learned["scale"]), as_number(learned["bias"]), batch.own.get("labels")
        relation = Partners(batch.starts["a"]) if labels is None else Labels(labels, batch.all["labels"])
        pairs = self.pairs(batch, batch.own["a"], batch.all["b"], COSINE, relation)
        temperature = 1 / (scale + (scale == 0) * 1e-12)
        positives, negatives = pairs.over(temperature).reduce(
            Softplus(Side.POSITIVES, -1.0, -bias), Softplus(Side.NEGATIVES, 1.0, bias)
        )
        return Tally({"loss": (positives.value + negatives.value).sum()}, local=count)

    def finish(self, tally: Tally) -> Number:
        return tally.sums["loss"] / tally.local
