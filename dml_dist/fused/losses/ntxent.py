import math

import torch
from torch import Tensor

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
    is_far_from_cap = pairs.score.is_cosine and not isinstance(temperature, Tensor) and 4 / temperature < CAP
    cap = math.inf if is_far_from_cap else CAP
    (positives,) = pairs.reduce(
        Softplus(Side.POSITIVES, -1.0, negatives.value, cap, is_bounded=pairs.score.normalized)
    )
    return Outcome({"loss": Terms(positives.value, positives.members)}, positives.members, negatives.members)
