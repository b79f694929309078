import math

import torch
from torch import Tensor

from ...base.autograd import Number
from ..pairs import Outcome, Pairs, SubLoss
from ..reductions import LogSumExp, Softplus
from ..relations import Side

# pml adds the smallest float to the softmax, which caps a term. This is the cap in float64.
CAP = -math.log(torch.finfo(torch.float64).tiny)


def ntxent(pairs: Pairs, temperature: Number) -> Outcome:
    """For each positive pair: softplus(log-sum-exp of the anchor's negative logits - the pair's logit)."""
    gain = 1 / temperature
    is_far_from_cap = pairs.score.is_cosine and not isinstance(gain, Tensor) and 4 * gain < CAP
    cap = math.inf if is_far_from_cap else CAP
    pairs = pairs.times(gain)
    (negatives,) = pairs.reduce(LogSumExp(Side.NEGATIVES))
    (positives,) = pairs.reduce(Softplus(Side.POSITIVES, -1.0, negatives.value, cap))
    return Outcome(
        {"loss": SubLoss(positives.value, positives.members)}, positives.members, negatives.members
    )
