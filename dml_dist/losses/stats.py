"""The statistics of a contrastive loss: whether, and by how much, the right answer wins."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..base.autograd import Number
from ..fused.masks import MASKED
from ..fused.pairs import Direction
from ..fused.score import Score

STATS = ("accuracy", "positive_score", "hardest_negative_score")
NO_CANDIDATE = MASKED / 1e10  # a masked score is below this, whatever temperature has scaled it
ROUNDING_ULPS = 8


def rounding_error(score: Score, queries: Tensor, answers: Tensor) -> Number:
    """By how much a matrix product may put a copy of the right answer above the right answer itself."""
    error = ROUNDING_ULPS * torch.finfo(queries.dtype).eps
    return error if score.normalized else error * vector_norm(queries, dim=1) * vector_norm(answers, dim=1)


@torch.no_grad()
def summed_stats(
    score: Score, queries: Tensor, answers: Tensor, hardest: Tensor, direction: Direction
) -> dict[str, Number]:
    """`hardest` is each query's highest wrong score. A tie, up to rounding, counts as a miss."""
    right = score.aligned(queries, answers)
    rounding = rounding_error(score, queries, answers)
    hardest = hardest.masked_fill(hardest < NO_CANDIDATE, -torch.inf)
    wins = (right > hardest + rounding).to(right.dtype)
    return {name: direction.total(values) for name, values in zip(STATS, (wins, right, hardest), strict=True)}
