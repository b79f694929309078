import torch
from torch import Tensor

from ...base.autograd import Number
from ..pairs import Outcome, Pairs, Terms
from ..reductions import LogSumExp, Sum, softplus
from ..relations import Side

NEVER_LOST = 2.0**-8  # unless logits differ by 10^13


def supcon(pairs: Pairs, temperature: Number) -> Outcome:
    """For each anchor: log-sum-exp of all its logits - the mean of its positive logits.

    It is summed from two parts that cannot be negative, so a well-separated anchor keeps a tiny positive
    term in float32 too, and the reducer counts it as it would in float64.
    """
    negatives, positives, summed = pairs.over(temperature).reduce(
        LogSumExp(Side.NEGATIVES), LogSumExp(Side.POSITIVES), Sum(Side.POSITIVES)
    )
    count = positives.members()
    terms = softplus(negatives.value - positives.value)
    if isinstance(count, Tensor) and count.is_cpu and len(count) > 0 and count.amin().item() > 1:
        # Every anchor has several positives, so nothing needs a mask.
        terms = torch.addcdiv(terms + positives.value, summed.value, count.to(terms.dtype), value=-1)
    elif isinstance(count, Tensor):  # or else each anchor has just its partner
        some = count.clamp(min=1)
        terms = torch.addcmul(terms * (count > 0), positives.value - summed.value / some, some > 1)
    with torch.no_grad():
        all_count = terms.is_cpu and len(terms) > 0 and terms.amin().item() > NEVER_LOST
        nonzero = 1 if all_count else terms > _lost_in_float64(pairs, positives.value, temperature)
    return Outcome({"loss": Terms(terms, 1, nonzero)}, positives.members, negatives.members)


def _lost_in_float64(pairs: Pairs, logits: Tensor, temperature: Number) -> Number:
    """The size below which pml's term rounds to exactly 0, and so leaves AvgNonZeroReducer's count.

    pml adds the term to 1, and then to the logit less the row's largest, which may be of no pair.
    """
    if (closest := pairs.closest()) is None:
        return 2.0**-53
    power = (closest / temperature - logits).clamp_(min=1).log2_().floor_().exp2_()
    # The first addition has already rounded the term to a multiple of 2^-52.
    return power.add_(power > 1).mul_(2.0**-53)
