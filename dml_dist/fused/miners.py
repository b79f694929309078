"""Miners that list no pairs. Each takes all the pairs and its own score, and returns the chosen pairs."""

from dataclasses import replace

import torch

from .dense import Dense
from .pairs import Pairs
from .reductions import Largest
from .relations import GivenMasks, Side
from .score import Score
from .score_matrix import Backend, Band, Layout


def multi_similarity(pairs: Pairs, score: Score, epsilon: float) -> Pairs:
    """The pairs within `epsilon` of the anchor's hardest pair on the other side."""
    judged = pairs.under(score)
    positive, negative = judged.reduce(Largest(Side.POSITIVES, -1.0), Largest(Side.NEGATIVES))
    hardest_positive = -positive.value.detach()
    hardest_negative = negative.value.detach()
    band = Band(hardest_negative + epsilon, hardest_positive - epsilon, judge=_judge(pairs, judged))
    return pairs.within(band)


def pair_margin(pairs: Pairs, score: Score, pos_margin: float, neg_margin: float) -> Pairs:
    """The positives farther than `pos_margin`, and the negatives closer than `neg_margin`."""
    signs = pairs.grid.anchors.new_full((pairs.grid.size,), score.sign)
    band = Band(signs * pos_margin, signs * neg_margin, judge=_judge(pairs, pairs.under(score)))
    return pairs.within(band)


def batch_hard(pairs: Pairs, score: Score) -> Pairs:
    """For each anchor that has both: its farthest positive and its closest negative."""
    grid = pairs.grid
    judge = pairs.under(score).backend
    negatives = judge.hardest(Side.NEGATIVES)
    positives = judge.hardest(Side.POSITIVES)
    chosen = torch.stack([positives, negatives], 1)
    references = grid.references[chosen.clamp(min=0)].to(grid.anchors.dtype)
    scores = grid.score.aligned(grid.anchors[:, None], references)

    has_both = (chosen >= 0).all(1, keepdim=True)
    first_column = torch.arange(2, device=chosen.device) == 0
    not_positive = ~(has_both & first_column)
    not_negative = ~(has_both & ~first_column)
    masks = GivenMasks(not_positive.to(scores.dtype), not_negative.to(scores.dtype))
    return replace(pairs, grid=replace(grid, layout=Layout.ROWS), given=Dense(scores, masks))


def _judge(pairs: Pairs, judged: Pairs) -> Backend | None:
    return None if judged is pairs else judged.backend
