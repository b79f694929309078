"""Losses with a softmax over an anchor's pairs: NT-Xent (Chen et al., 2020), SupCon (Khosla et al., 2020)."""

import math

import torch
from torch import Tensor

from ...base.autograd import Number, detach_number
from ..listed import ListedScores
from ..masks import MASKED, PairType, Partners
from ..pairs import FusedTerms, Pairs, SubLoss
from ..reductions import LogSumExp, Softplus, Sum, capped_softplus, softplus

# pml adds the smallest float to the softmax, which caps a term. This is the cap in float64.
CAP = -math.log(torch.finfo(torch.float64).tiny)


def ntxent(pairs: Pairs, temperature: Number) -> FusedTerms:
    """For each positive pair: softplus(log-sum-exp of the anchor's negative logits - the pair's logit)."""
    scale = 1 / temperature
    is_far_from_cap = pairs.score.is_cosine and not isinstance(scale, Tensor) and 4 * scale < CAP
    cap = math.inf if is_far_from_cap else CAP
    pairs = pairs.times(scale)
    if pairs.cross_rank is not None and isinstance(pairs.matrix.relation, Partners):
        # With one positive for each anchor, the ranks need to merge only one pass.
        negatives, positives = pairs.reduce(LogSumExp(PairType.NEGATIVES), Sum(PairType.POSITIVES))
        total = capped_softplus(negatives.value - positives.value, cap) * positives.num_pairs
    else:
        (negatives,) = pairs.reduce(LogSumExp(PairType.NEGATIVES))
        (positives,) = pairs.reduce(Softplus(PairType.POSITIVES, -1.0, negatives.value, cap))
        total = positives.value
    loss = SubLoss(total, positives.num_pairs)
    return FusedTerms({"loss": loss}, positives.num_pairs, negatives.num_pairs)


def listed_ntxent(listed: ListedScores, temperature: Number) -> dict[str, Tensor]:
    """The same, with one term for each given positive pair."""
    owners = listed.negative_anchors
    logits = listed.negatives / temperature
    maxima = logits.new_full((listed.anchors,), MASKED).scatter_reduce_(0, owners, logits.detach(), "amax")
    totals = torch.zeros_like(maxima).scatter_add(0, owners, (logits - maxima.gather(0, owners)).exp_())
    wrong = (totals + (totals == 0)).log() + maxima  # a clamp at 1 would cut the gradient of a lone negative
    excess = wrong.gather(0, listed.positive_anchors) - listed.positives / temperature
    return {"loss": capped_softplus(excess, CAP)}


def supcon(pairs: Pairs, temperature: Number) -> FusedTerms:
    """For each anchor: log-sum-exp of all its logits - the mean of its positive logits.

    It is summed from two parts that cannot be negative, so a well-separated anchor keeps a tiny positive
    term in float32 too, and the reducer counts it as it would in float64.
    """
    scale = 1 / temperature
    negatives, positives, summed = pairs.times(scale).reduce(
        LogSumExp(PairType.NEGATIVES), LogSumExp(PairType.POSITIVES), Sum(PairType.POSITIVES)
    )
    count = positives.num_pairs
    against_negatives = softplus(negatives.value - positives.value) * (count > 0)
    among_positives = (positives.value - summed.value / count.clamp(min=1)) * (count > 1)
    terms = against_negatives + among_positives
    nonzero = terms > _lost_in_float64(pairs.closest(), positives.value.detach(), detach_number(scale))
    return FusedTerms({"loss": SubLoss(terms, nonzero=nonzero)}, positives.num_pairs, negatives.num_pairs)


def _lost_in_float64(closest: Number | None, logits: Tensor, scale: Number) -> Number:
    """The value below which pml's float64 term rounds to exactly 0, so that AvgNonZeroReducer skips it.

    pml adds the term to 1, and then to the logit minus the row's maximum, which may be the anchor's own copy.
    """
    if closest is None:
        return 2.0**-53
    power = (closest * scale - logits).clamp_(min=1).log2_().floor_().exp2_()
    # The first addition has already rounded the term to a multiple of 2^-52.
    return power.add_(power > 1).mul_(2.0**-53)
