"""A logistic loss on every pair of two towers' rows."""

from ..base.autograd import Number
from ..base.tally import Tally
from ..fused.reductions import Softplus
from ..fused.relations import Partners, Relation, SameLabel, Side
from ..fused.score import Score
from .batch import Batch
from .objective import Learned, Objective
from .routes import Route
from .row_numbers import refuse_row_numbers


class SigLIP(Objective):
    """Of "a" and "b", and "labels" if there are any."""

    name = "SigLIP"
    references = ("b", "labels")

    def __init__(self, route: Route, score: Score, scale: Number, bias: Number) -> None:
        self.route = route
        self.score = score
        self.learned = {"scale": scale, "bias": bias}

    def check_labels(self, batch: Batch) -> None:
        refuse_row_numbers(batch, fewest_views=1)

    def tally(self, batch: Batch, learned: Learned) -> Tally:
        scale, bias = learned["scale"], learned["bias"]
        relation: Relation = Partners(batch.starts["a"])
        if "labels" in batch.own:
            relation = SameLabel(batch.own["labels"], batch.all["labels"])
        pairs = batch.pairs(batch.own["a"], batch.all["b"], self.score, relation)
        positives, negatives = pairs.times(scale).reduce(
            Softplus(Side.POSITIVES, -1.0, -bias), Softplus(Side.NEGATIVES, 1.0, bias)
        )
        return pairs.mean(positives.value + negatives.value)
