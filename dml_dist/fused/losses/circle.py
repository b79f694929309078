"""Circle loss (Sun et al., 2020)."""

import torch

from ..pairs import FusedTerms, Pairs, SubLoss
from ..reductions import SelfWeighted
from ..relations import PairType

FLOAT64_UNDERFLOW = -745.13  # below this, softplus is 0 in float64 too, and the reducer does not count it


def circle(pairs: Pairs, gamma: float, op: float, on: float, delta_p: float, delta_n: float) -> FusedTerms:
    """Per anchor: softplus of the sum of two log-sum-exps, in which each logit is weighted by its margin."""
    positives, negatives = pairs.reduce(
        SelfWeighted(PairType.POSITIVES, -gamma, gamma * delta_p, gap=op - delta_p),
        SelfWeighted(PairType.NEGATIVES, gamma, -gamma * delta_n, gap=delta_n - on),
    )
    exponents = positives.value + negatives.value
    # As in pml, including the jump at the default threshold of 20.
    terms = torch.nn.functional.softplus(exponents)
    loss = SubLoss(terms, nonzero=exponents > FLOAT64_UNDERFLOW)
    return FusedTerms({"loss": loss}, positives.num_pairs, negatives.num_pairs)
