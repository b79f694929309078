from ...base.autograd import Number
from ..pairs import Outcome, Pairs, SubLoss
from ..reductions import LogSumExp, softplus
from ..relations import Side


def multi_similarity(pairs: Pairs, alpha: Number, beta: Number, base: Number) -> Outcome:
    """For each anchor: a soft maximum of how far its positives lie below `base`, and its negatives above."""
    base = pairs.score.sign * base
    positives, negatives = pairs.reduce(LogSumExp(Side.POSITIVES, -alpha), LogSumExp(Side.NEGATIVES, beta))
    terms = softplus(positives.value + alpha * base) / alpha + softplus(negatives.value - beta * base) / beta
    return Outcome({"loss": SubLoss(terms)}, positives.members, negatives.members)
