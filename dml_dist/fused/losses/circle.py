import torch

from ..pairs import FusedTerms, Pairs, SubLoss
from ..reductions import SelfWeighted
from ..relations import PairType

FLOAT64_UNDERFLOW = -745.13  # below this, softplus is 0 in float64 too, and the reducer does not count it


def circle(pairs: Pairs, gamma: float, op: float, on: float, delta_p: float, delta_n: float) -> FusedTerms:
    """For each anchor: softplus of the sum of two log-sum-exps, whose cells weigh themselves."""
    positives, negatives = pairs.reduce(
        SelfWeighted(PairType.POSITIVES, -gamma, gamma * delta_p, gap=op - delta_p),
        SelfWeighted(PairType.NEGATIVES, gamma, -gamma * delta_n, gap=delta_n - on),
    )
    exponents = positives.value + negatives.value
    terms = torch.nn.functional.softplus(exponents)  # pml's choice, with its step at 20
    loss = SubLoss(terms, nonzero=exponents > FLOAT64_UNDERFLOW)
    return FusedTerms({"loss": loss}, positives.num_pairs, negatives.num_pairs)
