from ...base.autograd import Number
from ..pairs import Outcome, Pairs, SubLoss
from ..reductions import Hinge
from ..relations import Side


def contrastive(pairs: Pairs, pos_margin: Number, neg_margin: Number) -> Outcome:
    """A hinge on every pair, reduced separately for positives and negatives."""
    sign = pairs.score.sign
    positives, negatives = pairs.reduce(
        Hinge(Side.POSITIVES, -1.0, sign * pos_margin), Hinge(Side.NEGATIVES, 1.0, -sign * neg_margin)
    )
    sub_losses = {
        "pos_loss": SubLoss(positives.value, positives.members, nonzero=positives.counts),
        "neg_loss": SubLoss(negatives.value, negatives.members, nonzero=negatives.counts),
    }
    return Outcome(sub_losses, positives.members, negatives.members)
