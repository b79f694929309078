"""Supervised contrastive loss (Khosla et al., 2020)."""

from torch import Tensor

from ...base.autograd import Number, detach_number
from ..pairs import FusedTerms, Pairs, SubLoss
from ..reductions import LogSumExp, Sum, softplus
from ..relations import PairType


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
