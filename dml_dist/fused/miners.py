"""Miners that need no list of pairs."""

from dataclasses import replace

import torch
from torch import Tensor

from .grid import Layout
from .pairs import Pairs
from .reductions import Largest
from .relations import MASKED, Band, Side


@torch.no_grad()
def multi_similarity(pairs: Pairs, epsilon: float) -> Band:
    """The pairs within `epsilon` of the hardest pair of the other side."""
    positive, negative = pairs.reduce(Largest(Side.POSITIVES, -1.0), Largest(Side.NEGATIVES))
    if pairs.score.euclidean:
        return Band(pairs.walk, -epsilon - negative.value, positive.value + epsilon)
    return Band(pairs.walk, negative.value + epsilon, -epsilon - positive.value)


def pair_margin(pairs: Pairs, pos_margin: float, neg_margin: float) -> Band:
    ones = pairs.anchors.new_ones(pairs.walk.grid.size, dtype=pairs.dtype)
    return Band(pairs.walk, ones * pos_margin, ones * neg_margin)


@torch.no_grad()
def batch_hard(pairs: Pairs) -> tuple[Tensor, Tensor, Tensor]:
    """Each anchor that has both, with its farthest positive and its closest negative: the first of equals."""
    walk, found = replace(pairs, layout=Layout.ROWS).walk, {}
    for side, gain in ((Side.NEGATIVES, 1.0), (Side.POSITIVES, -1.0)):
        best = pairs.anchors.new_full((len(pairs.anchors),), MASKED / 2, dtype=pairs.dtype)
        found[side] = torch.full_like(best, -1, dtype=torch.int64)
        for place, cells in walk.cells(side, None):
            values, places = Largest(side, gain * pairs.score.sign).logits(cells)[0].max(1)
            if place is None:
                slots = walk.relation.slots(walk.grid).gather(1, places[:, None])[:, 0]
            else:
                slots = places + place[1].start
            rows = cells.anchors
            found[side][rows] = torch.where(values > best[rows], slots, found[side][rows])
            best[rows] = torch.maximum(best[rows], values)
    positives, negatives = found[Side.POSITIVES], found[Side.NEGATIVES]
    (anchors,) = torch.where((positives >= 0) & (negatives >= 0))
    return anchors, positives[anchors], negatives[anchors]
