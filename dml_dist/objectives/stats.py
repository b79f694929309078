"""What people log of a contrastive loss: whether, and by how much, the right answer wins."""

import torch
from torch import Tensor

from ..base.autograd import Number
from ..fused.cells import MASKED
from ..fused.pairs import Direction
from ..fused.reductions import Largest
from ..fused.relations import Side
from ..fused.score import Score
from .batch import Batch
from .candidates import candidate_sets, margin_limits, queries_of

STATS = ("accuracy", "positive_score", "hardest_negative_score")
NO_CANDIDATE = MASKED / 1e10  # a masked score is below this, whatever temperature has scaled it


@torch.no_grad()
def summed_stats(
    score: Score, queries: Tensor, answers: Tensor, hardest: Tensor, direction: Direction
) -> dict[str, Number]:
    """`hardest` is each query's highest wrong score. A tie, up to rounding, counts as a miss."""
    right = score.aligned(queries, answers)
    rounding = margin_limits(score, queries, answers, 0) - right
    hardest = hardest.masked_fill(hardest < NO_CANDIDATE, -torch.inf)
    wins = (right > hardest + rounding).to(right.dtype)
    return {name: direction.total(values) for name, values in zip(STATS, (wins, right, hardest), strict=True)}


@torch.no_grad()
def infonce_stats(batch: Batch, score: Score, width: int | None = None) -> dict[str, Number]:
    """From a pass of their own over the leading `width` columns, since the margin does not apply to them."""
    rows, answers = (batch.own[name][:, :width].detach() for name in ("queries", "documents"))
    queries, by_set = queries_of(batch, rows, score, None), []
    for number, whole in enumerate(candidate_sets(batch, apart=True)):
        candidates = whole._replace(rows=whole.rows[:][:, :width].detach())
        pairs = queries.with_partners(candidates) if number == 0 else queries.with_wrong(candidates)
        by_set.append(pairs.reduce(Largest(Side.NEGATIVES))[0].value)
    return summed_stats(
        score, rows, answers, torch.stack(by_set).amax(0), Direction(slice(0, len(rows)), None)
    )
