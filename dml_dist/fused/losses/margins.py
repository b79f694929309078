"""Losses that compare each pair's score with a margin: contrastive, multi-similarity and circle."""

import torch
from torch import Tensor

from ...base.autograd import Number
from ..listed import ListedScores
from ..masks import PairType
from ..pairs import FusedTerms, Pairs, SubLoss
from ..reductions import Hinge, LogSumExp, SelfWeighted, softplus

FLOAT64_UNDERFLOW = -745.13  # below this, softplus is 0 in float64 too, and the reducer does not count it


def contrastive(pairs: Pairs, pos_margin: Number, neg_margin: Number) -> FusedTerms:
    """Hadsell et al., 2006. A hinge on every pair, reduced separately for positives and negatives."""
    sign = pairs.score.sign
    positives, negatives = pairs.reduce(
        Hinge(PairType.POSITIVES, -1.0, sign * pos_margin), Hinge(PairType.NEGATIVES, 1.0, -sign * neg_margin)
    )
    sub_losses = {
        "pos_loss": SubLoss(positives.value, positives.num_pairs, nonzero=positives.counts),
        "neg_loss": SubLoss(negatives.value, negatives.num_pairs, nonzero=negatives.counts),
    }
    return FusedTerms(sub_losses, positives.num_pairs, negatives.num_pairs)


def listed_contrastive(listed: ListedScores, pos_margin: Number, neg_margin: Number) -> dict[str, Tensor]:
    """The same, with one term for each given pair."""
    return {
        "pos_loss": (listed.sign * pos_margin - listed.positives).relu_(),
        "neg_loss": (listed.negatives - listed.sign * neg_margin).relu_(),
    }


def multi_similarity(pairs: Pairs, alpha: Number, beta: Number, base: Number) -> FusedTerms:
    """Wang et al., 2019. A soft maximum of how far positives lie below `base`, and negatives above it."""
    base = pairs.score.sign * base
    positives, negatives = pairs.reduce(
        LogSumExp(PairType.POSITIVES, -alpha), LogSumExp(PairType.NEGATIVES, beta)
    )
    terms = softplus(positives.value + alpha * base) / alpha + softplus(negatives.value - beta * base) / beta
    return FusedTerms({"loss": SubLoss(terms)}, positives.num_pairs, negatives.num_pairs)


def circle(pairs: Pairs, gamma: float, op: float, on: float, delta_p: float, delta_n: float) -> FusedTerms:
    """Sun et al., 2020. Softplus of the sum of two log-sum-exps, with each logit weighted by its margin."""
    positives, negatives = pairs.reduce(
        SelfWeighted(PairType.POSITIVES, -gamma, gamma * delta_p, gap=op - delta_p),
        SelfWeighted(PairType.NEGATIVES, gamma, -gamma * delta_n, gap=delta_n - on),
    )
    exponents = positives.value + negatives.value
    # As in pml, including the jump at the default threshold of 20.
    terms = torch.nn.functional.softplus(exponents)
    loss = SubLoss(terms, nonzero=exponents > FLOAT64_UNDERFLOW)
    return FusedTerms({"loss": loss}, positives.num_pairs, negatives.num_pairs)
