import math

import torch

from ...base.autograd import Number
from ..pairs import Outcome, Pairs, Terms
from ..reductions import LogSumExp, Softplus
from ..relations import Side

# pml adds the smallest float to the softmax, which caps a term. This is the cap in float64.
CAP = -math.log(torch.finfo(torch.float64).tiny)


def ntxent(pairs: Pairs, temperature: Number) -> Outcome:
    """For each positive pair: softplus(log-sum-exp of the anchor's negative logits - the pair's logit)."""
    pairs = pairs.over(temperature)
    (negatives,) = pairs.reduce(LogSumExp(Side.NEGATIVES))
    (positives,) = pairs.reduce(
        Softplus(Side.POSITIVES, -1.0, negatives.value, CAP, is_bounded=pairs.score.normalized)
    )
    return Outcome({"loss": Terms(positives.value, positives.members)}, positives.members, negatives.members)
