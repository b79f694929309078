from ..pairs import Number, Outcome, Pairs, Reduced, Terms
from ..sweep import Kind


def contrastive(pairs: Pairs, pos_margin: Number, neg_margin: Number) -> Outcome:
    """A hinge on every pair, reduced separately for positives and negatives."""
    sign = pairs.grid.metric.sign
    positives = _terms(pairs.positives(Kind.HINGE, -1.0, sign * pos_margin))
    negatives = _terms(pairs.negatives(Kind.HINGE, 1.0, -sign * neg_margin))
    return Outcome({"pos_loss": positives, "neg_loss": negatives}, positives.count, negatives.count)


def _terms(hinges: Reduced) -> Terms:
    assert hinges.active is not None
    return Terms(hinges.value.sum(), hinges.members.sum(), hinges.active.sum())
