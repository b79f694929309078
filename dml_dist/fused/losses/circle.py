import torch

from ..pairs import Outcome, Pairs, Terms
from ..sweep import Kind

FLOAT64_UNDERFLOW = -745.13  # below this, softplus is 0 in float64 too, and the reducer does not count it


def circle(pairs: Pairs, gamma: float, op: float, on: float, delta_p: float, delta_n: float) -> Outcome:
    """For each anchor: softplus of the sum of two log-sum-exps, whose cells weigh themselves."""
    positives = pairs.positives(Kind.CIRCLE, -gamma, gamma * delta_p, gamma=gamma, gap=op - delta_p)
    negatives = pairs.negatives(Kind.CIRCLE, gamma, -gamma * delta_n, gamma=gamma, gap=delta_n - on)
    exponents = positives.value + negatives.value
    terms = torch.nn.functional.softplus(exponents)  # pml's choice, with its step at 20
    return Outcome(
        {"loss": Terms(terms.sum(), len(terms), (exponents > FLOAT64_UNDERFLOW).sum())},
        positives.members.sum(),
        negatives.members.sum(),
    )
