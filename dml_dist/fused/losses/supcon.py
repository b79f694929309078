import torch
from torch import Tensor

from ..grid import Grid
from ..pairs import Number, Outcome, Pairs, Terms, softplus
from ..sweep import Kind


def supcon(pairs: Pairs, temperature: Number) -> Outcome:
    """For each anchor: log-sum-exp of all its logits - the mean of its positive logits.

    It is summed from two parts that cannot be negative, so a well-separated anchor keeps a tiny positive
    term in float32 too, and the reducer counts it as it would in float64.
    """
    negatives = pairs.negatives(Kind.LOGSUMEXP, 1 / temperature)
    positives = pairs.positives(Kind.LOGSUMEXP, 1 / temperature)
    count = positives.members
    mean = pairs.positives(Kind.SUM, 1 / temperature).value / count.clamp(min=1)
    spread = torch.where(count > 1, positives.value - mean, 0)
    terms = torch.where(count > 0, softplus(negatives.value - positives.value) + spread, 0)
    with torch.no_grad():
        nonzero = (terms > _lost_in_float64(pairs.grid, positives.value, temperature)).sum()
    return Outcome({"loss": Terms(terms.sum(), len(terms), nonzero)}, count.sum(), negatives.members.sum())


def _lost_in_float64(grid: Grid, logits: Tensor, temperature: Number) -> Tensor:
    """The size below which pml's term rounds to exactly 0, and so leaves AvgNonZeroReducer's count.

    pml adds the term to 1, and then to the logit less the row's largest, which may be the anchor's own.
    """
    below_largest = torch.zeros_like(logits)
    if grid.classes is not None and grid.classes.own is not None:
        own = 0 if grid.metric.euclidean else torch.linalg.vecdot(grid.anchors, grid.anchors) / temperature
        below_largest = own - logits
    half_step = below_largest.clamp(min=1).log2().floor().exp2() * 2.0**-53
    # The first addition has already rounded the term to a multiple of 2^-52.
    return torch.where(half_step > 2.0**-53, half_step + 2.0**-53, half_step)
