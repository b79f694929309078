"""Contrastive loss (Hadsell et al., 2006)."""

from ...base.autograd import Number
from ..pairs import FusedTerms, Pairs, SubLoss
from ..reductions import Hinge
from ..relations import PairType


def contrastive(pairs: Pairs, pos_margin: Number, neg_margin: Number) -> FusedTerms:
    """A hinge on every pair, reduced separately for positives and negatives."""
    sign = pairs.score.sign
    positives, negatives = pairs.reduce(
        Hinge(PairType.POSITIVES, -1.0, sign * pos_margin), Hinge(PairType.NEGATIVES, 1.0, -sign * neg_margin)
    )
    sub_losses = {
        "pos_loss": SubLoss(positives.value, positives.num_pairs, nonzero=positives.counts),
        "neg_loss": SubLoss(negatives.value, negatives.num_pairs, nonzero=negatives.counts),
    }
    return FusedTerms(sub_losses, positives.num_pairs, negatives.num_pairs)
