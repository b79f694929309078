"""The scores of given index tuples, in ordinary autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..base.tuples import Indices, as_pairs
from .backends import in_pytorch
from .dense import Dense
from .pairs import Pairs
from .relations import GivenMasks
from .score import Score
from .score_matrix import ScoreMatrix

# Costs, in the time for one cell of the whole matrix.
CELLS_PER_LOOKUP = 160  # fetching the two rows of a pair
CELLS_TO_START = 2**15  # the matrix's further kernels


class ListedScores(NamedTuple):
    """One entry for each positive pair, and one for each negative pair."""

    positives: Tensor
    negatives: Tensor
    positive_anchors: Tensor
    negative_anchors: Tensor
    anchors: int  # how many there are, with or without pairs
    sign: int  # the Score's


def listed_scores(score: Score, anchors: Tensor, references: Tensor, indices: Indices) -> ListedScores:
    """Memory follows the number of pairs, since the whole matrix is made only for many."""
    a1, p, a2, n = as_pairs(indices)
    if (len(p) + len(n)) * CELLS_PER_LOOKUP < len(anchors) * len(references) + CELLS_TO_START:
        scores = score.looked_up(anchors, references, torch.cat([a1, a2]), torch.cat([p, n]))
    else:
        scores = score.picked(
            anchors, references, torch.cat([_flat(a1, p, references), _flat(a2, n, references)])
        )
    positives, negatives = scores.split_with_sizes([len(p), len(n)])
    return ListedScores(positives, negatives, a1, a2, len(anchors), score.sign)


def listed_pairs(score: Score, anchors: Tensor, references: Tensor, indices: Indices) -> Pairs:
    """The given pairs as masks on the dense backend, so that a repeated one counts once."""
    a1, p, a2, n = as_pairs(indices)
    all_scores = score.matrix(anchors, references)
    positive_places = _flat(a1, p, references)
    not_positive = all_scores.new_ones(all_scores.numel()).scatter_(0, positive_places, 0)
    not_negative = all_scores.new_ones(all_scores.numel()).scatter_(0, _flat(a2, n, references), 0)
    if not not_negative.index_select(0, positive_places).all():
        raise AssertionError("indices_tuple has a pair on both sides, but each must be positive or negative")
    masks = GivenMasks(not_positive.view_as(all_scores), not_negative.view_as(all_scores))
    matrix = ScoreMatrix(anchors, references, score, masks)
    return Pairs(
        matrix, in_pytorch, given=Dense(all_scores, masks), largest_scores=all_scores.detach().amax(1)
    )


def _flat(rows: Tensor, columns: Tensor, references: Tensor) -> Tensor:
    return torch.add(columns, rows, alpha=len(references))
