from ..pairs import Number, Outcome, Pairs, Terms
from ..sweep import Kind


def ntxent(pairs: Pairs, temperature: Number) -> Outcome:
    """For each positive pair: softplus(log-sum-exp of the anchor's negative logits - the pair's logit)."""
    negatives = pairs.negatives(Kind.LOGSUMEXP, 1 / temperature)
    positives = pairs.positives(Kind.SOFTPLUS, -1 / temperature, negatives.value)
    count = positives.members.sum()
    return Outcome({"loss": Terms(positives.value.sum(), count)}, count, negatives.members.sum())
