from ...base.autograd import Number
from ..pairs import Outcome, Pairs, Terms
from ..reductions import Hinge
from ..relations import Side


def contrastive(pairs: Pairs, pos_margin: Number, neg_margin: Number) -> Outcome:
    """A hinge on every pair, reduced separately for positives and negatives."""
    sign = pairs.score.sign
    positives, negatives = pairs.reduce(
        Hinge(Side.POSITIVES, -1.0, sign * pos_margin), Hinge(Side.NEGATIVES, 1.0, -sign * neg_margin)
    )
    sides = {"pos_loss": positives, "neg_loss": negatives}
    terms = {name: Terms(side.value, side.members, side.counts["active"]) for name, side in sides.items()}
    return Outcome(terms, positives.members, negatives.members)
