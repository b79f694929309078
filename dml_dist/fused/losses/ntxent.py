"""NT-Xent loss (Chen et al., 2020), with one term per positive pair."""

import math

import torch
from torch import Tensor

from ...base.autograd import Number
from ..pairs import FusedTerms, Pairs, SubLoss
from ..reductions import LogSumExp, Softplus
from ..relations import PairType

# pml adds the smallest float to the softmax, which caps a term. This is the cap in float64.
CAP = -math.log(torch.finfo(torch.float64).tiny)


def ntxent(pairs: Pairs, temperature: Number) -> FusedTerms:
    """For each positive pair: softplus(log-sum-exp of the anchor's negative logits - the pair's logit)."""
    scale = 1 / temperature
    is_far_from_cap = pairs.score.is_cosine and not isinstance(scale, Tensor) and 4 * scale < CAP
    cap = math.inf if is_far_from_cap else CAP
    pairs = pairs.times(scale)
    (negatives,) = pairs.reduce(LogSumExp(PairType.NEGATIVES))
    (positives,) = pairs.reduce(Softplus(PairType.POSITIVES, -1.0, negatives.value, cap))
    loss = SubLoss(positives.value, positives.num_pairs)
    return FusedTerms({"loss": loss}, positives.num_pairs, negatives.num_pairs)
