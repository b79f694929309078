"""Multi-similarity loss (Wang et al., 2019)."""

from ...base.autograd import Number
from ..pairs import FusedTerms, Pairs, SubLoss
from ..reductions import LogSumExp, softplus
from ..relations import PairType


def multi_similarity(pairs: Pairs, alpha: Number, beta: Number, base: Number) -> FusedTerms:
    """For each anchor: a soft maximum of how far its positives lie below `base`, and its negatives above."""
    base = pairs.score.sign * base
    positives, negatives = pairs.reduce(
        LogSumExp(PairType.POSITIVES, -alpha), LogSumExp(PairType.NEGATIVES, beta)
    )
    terms = softplus(positives.value + alpha * base) / alpha + softplus(negatives.value - beta * base) / beta
    return FusedTerms({"loss": SubLoss(terms)}, positives.num_pairs, negatives.num_pairs)
