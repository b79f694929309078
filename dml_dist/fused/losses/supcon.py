import torch
from torch import Tensor

from ...base.autograd import Number
from ..pairs import Outcome, Pairs, Terms
from ..reductions import LogSumExp, Sum, softplus
from ..relations import Side


def supcon(pairs: Pairs, temperature: Number) -> Outcome:
    """For each anchor: log-sum-exp of all its logits - the mean of its positive logits.

    It is summed from two parts that cannot be negative, so a well-separated anchor keeps a tiny positive
    term in float32 too, and the reducer counts it as it would in float64.
    """
    negatives, positives, summed = pairs.over(temperature).reduce(
        LogSumExp(Side.NEGATIVES), LogSumExp(Side.POSITIVES), Sum(Side.POSITIVES)
    )
    count = positives.members
    terms = softplus(negatives.value - positives.value)
    if isinstance(count, Tensor):  # or else each anchor has just its partner
        spread = torch.where(count > 1, positives.value - summed.value / count.clamp(min=1), 0)
        terms = torch.where(count > 0, terms + spread, 0)
    with torch.no_grad():
        nonzero = terms > _lost_in_float64(pairs, positives.value, temperature)
    return Outcome({"loss": Terms(terms, 1, nonzero)}, positives.members, negatives.members)


def _lost_in_float64(pairs: Pairs, logits: Tensor, temperature: Number) -> Number:
    """The size below which pml's term rounds to exactly 0, and so leaves AvgNonZeroReducer's count.

    pml adds the term to 1, and then to the logit less the row's largest, which may be the anchor's own.
    """
    if pairs.own is None:
        return 2.0**-53
    own: Number = 0 if pairs.score.euclidean else 1
    if not pairs.score.euclidean and not pairs.score.normalized:
        own = pairs.anchors.to(logits.dtype).square().sum(1)
    power = (own / temperature - logits).clamp_(min=1).log2_().floor_().exp2_()
    # The first addition has already rounded the term to a multiple of 2^-52.
    return power.add_(power > 1).mul_(2.0**-53)
