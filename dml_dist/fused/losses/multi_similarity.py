from ..pairs import Number, Outcome, Pairs, Terms, softplus
from ..sweep import Kind


def multi_similarity(pairs: Pairs, alpha: Number, beta: Number, base: Number) -> Outcome:
    """For each anchor: a soft maximum of how far its positives lie below `base`, and its negatives above."""
    base = pairs.grid.metric.sign * base
    positives = pairs.positives(Kind.LOGSUMEXP, -alpha)
    negatives = pairs.negatives(Kind.LOGSUMEXP, beta)
    terms = softplus(positives.value + alpha * base) / alpha + softplus(negatives.value - beta * base) / beta
    return Outcome({"loss": Terms(terms.sum(), len(terms))}, positives.members.sum(), negatives.members.sum())
