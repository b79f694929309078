"""Miners that need no list of pairs."""

import torch
from torch import Tensor

from .grid import NOTHING, Band, Grid, Side


def multi_similarity(grid: Grid, epsilon: float) -> Band:
    """The pairs within `epsilon` of the hardest pair of the other side."""
    hardest_positive, _ = _hardest(grid, Side.POSITIVES)
    hardest_negative, _ = _hardest(grid, Side.NEGATIVES)
    return Band(grid, hardest_negative + epsilon, -hardest_positive - epsilon)


def pair_margin(grid: Grid, pos_margin: float, neg_margin: float) -> Band:
    unit = grid.anchors.new_full((len(grid.anchors),), grid.metric.sign)
    return Band(grid, unit * pos_margin, unit * neg_margin)


def batch_hard(grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Each anchor that has both, with its farthest positive and its closest negative."""
    positive_hardness, positives = _hardest(grid, Side.POSITIVES, locate=True)
    negative_hardness, negatives = _hardest(grid, Side.NEGATIVES, locate=True)
    (anchors,) = torch.where((positive_hardness > NOTHING) & (negative_hardness > NOTHING))
    return anchors, positives[anchors], negatives[anchors]


@torch.no_grad()
def _hardest(grid: Grid, side: Side, locate: bool = False) -> tuple[Tensor, Tensor]:
    """The largest hardness (closeness for negatives, its negation for positives), and the first such slot."""
    best = grid.anchors.new_full((len(grid.anchors),), NOTHING)
    slots = torch.zeros_like(best, dtype=torch.int64)
    for tile in grid.tiles(side):
        hardness = tile.masked(tile.closeness.neg_() if side is Side.POSITIVES else tile.closeness)
        if locate:
            values, places = hardness.max(1)
            found = tile.columns[places] if isinstance(tile.columns, Tensor) else places + tile.columns.start
            slots[tile.rows] = torch.where(values > best[tile.rows], found, slots[tile.rows])
        else:
            values = hardness.amax(1)
        best[tile.rows] = torch.maximum(best[tile.rows], values)
    return best, slots
