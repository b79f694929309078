"""Miners that list no pairs. Each takes all the pairs and its own score, and returns the chosen pairs."""

from dataclasses import replace

import torch

from .dense import Dense
from .pairs import Pairs
from .reductions import Largest
from .relations import GivenMasks, PairType
from .score import Score
from .score_matrix import Backend, Layout, ScoreFilter


def multi_similarity(pairs: Pairs, score: Score, epsilon: float) -> Pairs:
    """The pairs within `epsilon` of the anchor's hardest pair on the other side."""
    judged = pairs.under(score)
    positive, negative = judged.reduce(Largest(PairType.POSITIVES, -1.0), Largest(PairType.NEGATIVES))
    hardest_positive = -positive.value.detach()
    hardest_negative = negative.value.detach()
    score_filter = ScoreFilter(
        hardest_negative + epsilon, hardest_positive - epsilon, scored_by=_judge(pairs, judged)
    )
    return pairs.within(score_filter)


def pair_margin(pairs: Pairs, score: Score, pos_margin: float, neg_margin: float) -> Pairs:
    """The positives farther than `pos_margin`, and the negatives closer than `neg_margin`."""
    signs = pairs.matrix.anchors.new_full((pairs.matrix.size,), score.sign)
    score_filter = ScoreFilter(
        signs * pos_margin, signs * neg_margin, scored_by=_judge(pairs, pairs.under(score))
    )
    return pairs.within(score_filter)


def batch_hard(pairs: Pairs, score: Score) -> Pairs:
    """For each anchor that has both: its farthest positive and its closest negative."""
    matrix = pairs.matrix
    judge = pairs.under(score).backend
    negatives = judge.hardest(PairType.NEGATIVES)
    positives = judge.hardest(PairType.POSITIVES)
    chosen = torch.stack([positives, negatives], 1)
    references = matrix.references[chosen.clamp(min=0)].to(matrix.anchors.dtype)
    scores = matrix.score.aligned(matrix.anchors[:, None], references)

    has_both = (chosen >= 0).all(1, keepdim=True)
    first_column = torch.arange(2, device=chosen.device) == 0
    not_positive = ~(has_both & first_column)
    not_negative = ~(has_both & ~first_column)
    masks = GivenMasks(not_positive.to(scores.dtype), not_negative.to(scores.dtype))
    return replace(pairs, matrix=replace(matrix, layout=Layout.ROWS), given=Dense(scores, masks))


def _judge(pairs: Pairs, judged: Pairs) -> Backend | None:
    return None if judged is pairs else judged.backend
