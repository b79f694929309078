"""The scores of given index tuples, in ordinary autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..base.tuples import Indices, as_pairs
from .backends import in_pytorch
from .dense import Dense
from .masks import GivenMasks
from .pairs import Pairs
from .score import Score
from .score_matrix import ScoreMatrix

# Costs, in units of the time that one entry of the full score matrix takes.
LOOKUP_COST = 160  # fetching the two rows of a pair
MATRIX_START_COST = 2**15  # the launch of the additional kernels that the full matrix needs


class ListedScores(NamedTuple):
    """One entry for each positive pair, and one for each negative pair."""

    positives: Tensor
    negatives: Tensor
    positive_anchors: Tensor
    negative_anchors: Tensor
    anchors: int  # the number of anchors, including those without pairs
    sign: int  # Score.sign


def listed_scores(score: Score, anchors: Tensor, references: Tensor, indices: Indices) -> ListedScores:
    """Scores of the given pairs. The full matrix is computed only if that is cheaper than looking them up."""
    a1, p, a2, n = as_pairs(indices)
    if (len(p) + len(n)) * LOOKUP_COST < len(anchors) * len(references) + MATRIX_START_COST:
        scores = score.looked_up(anchors, references, torch.cat([a1, a2]), torch.cat([p, n]))
    else:
        flat = torch.cat([_flat(a1, p, references), _flat(a2, n, references)])
        scores = score.picked(anchors, references, flat)
    positives, negatives = scores.split_with_sizes([len(p), len(n)])
    return ListedScores(positives, negatives, a1, a2, len(anchors), score.sign)


def listed_pairs(score: Score, anchors: Tensor, references: Tensor, indices: Indices) -> Pairs:
    """The given pairs as masks on the dense backend. A repeated pair counts once, as in pml's masks."""
    a1, p, a2, n = as_pairs(indices)
    all_scores = score.matrix(anchors, references)
    positive_indices = _flat(a1, p, references)
    not_positive = all_scores.new_ones(all_scores.numel()).scatter_(0, positive_indices, 0)
    not_negative = all_scores.new_ones(all_scores.numel()).scatter_(0, _flat(a2, n, references), 0)
    if not not_negative.index_select(0, positive_indices).all():
        raise AssertionError(
            "indices_tuple lists a pair as both positive and negative. Remove it from one of the two."
        )
    masks = GivenMasks(not_positive.view_as(all_scores), not_negative.view_as(all_scores))
    matrix = ScoreMatrix(anchors, references, score, masks)
    largest = all_scores.detach().amax(1)
    return Pairs(matrix, in_pytorch, given=Dense(all_scores, masks), largest_scores=largest)


def _flat(rows: Tensor, columns: Tensor, references: Tensor) -> Tensor:
    return torch.add(columns, rows, alpha=len(references))
