"""Fused miners, which filter pairs by their scores instead of listing indices.

Each takes all pairs and the miner's own Score, and returns the chosen pairs.
"""

from dataclasses import replace

import torch

from .dense import Dense
from .masks import GivenMasks, PairType
from .pairs import Pairs
from .reductions import Largest
from .score import Score
from .score_matrix import Backend, Layout, ScoreFilter


def multi_similarity(pairs: Pairs, score: Score, epsilon: float) -> Pairs:
    """The positives and negatives within `epsilon` of the anchor's hardest pair of the other type."""
    miner_pairs = pairs.under(score)
    positive, negative = miner_pairs.reduce(Largest(PairType.POSITIVES, -1.0), Largest(PairType.NEGATIVES))
    hardest_positive = -positive.value.detach()
    hardest_negative = negative.value.detach()
    scored_by = _miner_backend(pairs, miner_pairs)
    score_filter = ScoreFilter(hardest_negative + epsilon, hardest_positive - epsilon, scored_by=scored_by)
    return pairs.within(score_filter)


def pair_margin(pairs: Pairs, score: Score, pos_margin: float, neg_margin: float) -> Pairs:
    """The positives farther than `pos_margin`, and the negatives closer than `neg_margin`."""
    signs = pairs.matrix.anchors.new_full((pairs.matrix.size,), score.sign)
    scored_by = _miner_backend(pairs, pairs.under(score))
    score_filter = ScoreFilter(signs * pos_margin, signs * neg_margin, scored_by=scored_by)
    return pairs.within(score_filter)


def batch_hard(pairs: Pairs, score: Score) -> Pairs:
    """For each anchor that has both: its farthest positive and its closest negative."""
    matrix = pairs.matrix
    backend = pairs.under(score).backend
    negatives = backend.hardest(PairType.NEGATIVES)
    positives = backend.hardest(PairType.POSITIVES)
    chosen = torch.stack([positives, negatives], 1)
    references = matrix.references[chosen.clamp(min=0)].to(matrix.anchors.dtype)
    scores = matrix.score.aligned(matrix.anchors[:, None], references)

    has_both = (chosen >= 0).all(1, keepdim=True)
    first_column = torch.arange(2, device=chosen.device) == 0
    not_positive = ~(has_both & first_column)
    not_negative = ~(has_both & ~first_column)
    masks = GivenMasks(not_positive.to(scores.dtype), not_negative.to(scores.dtype))
    return replace(pairs, matrix=replace(matrix, layout=Layout.ROWS), given=Dense(scores, masks))


def _miner_backend(pairs: Pairs, miner_pairs: Pairs) -> Backend | None:
    return None if miner_pairs is pairs else miner_pairs.backend
