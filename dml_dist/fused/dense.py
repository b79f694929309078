"""The dense backend: the whole score matrix, masks, and ordinary autograd. It defines the fused losses."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .masked_scores import MASKED, Cells
from .reductions import Reduction
from .relations import Relation, Side
from .score_matrix import Backend, Band, Layout, Reduced


class Dense(Backend):
    has_whole_rows = True

    def __init__(self, matrix: Tensor, relation: Relation, layout: Layout = Layout.ROWS) -> None:
        self.matrix = matrix
        self.relation = relation
        self.layout = layout
        self.rows = slice(0, matrix.shape[0])
        self.columns = slice(0, matrix.shape[1])
        self._scores = self._by_anchor(matrix, padding=0)
        self._by_side: dict[Side, Cells] = {}

    def reduce(self, reductions: Sequence[Reduction], band: Band | None, with_slope: bool) -> list[Reduced]:
        by_side = {side: self._cells(side, band) for side in {reduction.side for reduction in reductions}}
        return [reduce_cells(reduction, by_side[reduction.side], with_slope) for reduction in reductions]

    def positives(self, band: Band | None) -> Cells:
        return self._cells(Side.POSITIVES, band)

    def hardest(self, side: Side) -> Tensor:
        hardness, columns = hardest_of(side, self._cells(side, None))
        return columns.masked_fill_(hardness < MASKED / 2, -1)

    def scores(self, rows: slice, columns: slice) -> Tensor:
        return self.matrix.detach()[rows, columns]

    def _cells(self, side: Side, band: Band | None) -> Cells:
        if side not in self._by_side:
            dropped = self.relation.dropped(side, self.rows, self.columns, self.matrix)
            if dropped is None:
                dropped = torch.zeros_like(self.matrix)
            self._by_side[side] = Cells(self._scores, self._by_anchor(dropped, padding=1))
        cells = self._by_side[side]
        if band is None:
            return cells
        judged = cells.scores if band.judge is None else band.judge.positives(None).scores
        return band.narrowed(side, cells, judged, slice(None))

    def _by_anchor(self, matrix: Tensor, padding: float) -> Tensor:
        """One row for each anchor. If the columns are anchors too, they follow, padded to the same length."""
        rows, columns = matrix.shape
        if self.layout is not Layout.BOTH:
            return matrix
        if rows in (0, columns):
            return torch.cat([matrix, matrix.T]) if rows else matrix.T
        return torch.cat([matrix, pad(matrix.T, (0, columns - rows), value=padding)])


def reduce_cells(reduction: Reduction, cells: Cells, with_slope: bool = False) -> Reduced:
    """The reduction's definition, on cells that hold all that counts of each anchor."""
    if cells.scores.shape[1] == 0:
        cells = _with_a_masked_column(cells)
    value, counts = reduction.with_counts(cells.logits(reduction.gain, reduction.offset))
    slope = _slope(reduction, cells) if with_slope else None
    return Reduced(value, cells.members, counts, slope)


def hardest_of(side: Side, cells: Cells) -> tuple[Tensor, Tensor]:
    """For each row: how hard its hardest cell is, or about MASKED without one; and that cell's column."""
    if cells.scores.shape[1] == 0:
        cells = _with_a_masked_column(cells)
    with torch.no_grad():
        return cells.logits(-1.0 if side is Side.POSITIVES else 1.0).max(1)


@torch.no_grad()
def _slope(reduction: Reduction, cells: Cells) -> Tensor:
    total, slopes, peak, _ = reduction.of_tile(cells)
    if total is None or slopes is None:
        return cells.scores.new_zeros(len(cells.scores))
    return slopes.sum(1) if peak is None else slopes.sum(1) / total


def _with_a_masked_column(cells: Cells) -> Cells:
    """A maximum over no columns is an error in torch."""
    scores = pad(cells.scores, (0, 1))
    return Cells(scores, torch.ones_like(scores))
