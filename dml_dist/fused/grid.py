"""The anchors x references matrix, and a walk over its tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from .classes import Classes
from .metric import Metric

# Masks are floats, added or multiplied in: on a CPU that is many times faster than masked_fill.
MASKED = -1e35
NOTHING = -1e30  # the log-sum-exp of no cells: finite, so that gradients are 0 and not NaN


class Side(Enum):
    POSITIVES = 0
    NEGATIVES = 1


@dataclass(frozen=True)
class Blocks:
    """Tile sizes. Few anchors share a tile of positives, so that it spans few classes."""

    rows: int
    positive_rows: int
    columns: int
    kept_cells: int  # up to this many cells, tiles are kept for backward instead of being computed again


# On a CPU a tile stays in cache; on a GPU it outweighs its kernel launches.
CPU_BLOCKS = Blocks(rows=256, positive_rows=64, columns=2048, kept_cells=2**21)
GPU_BLOCKS = Blocks(rows=1024, positive_rows=1024, columns=8192, kept_cells=2**24)


@dataclass
class Band:
    """A miner's choice: the positives farther, and the negatives closer, than each anchor's limit."""

    grid: "Grid"  # the same rows under the miner's metric
    positives_below: Tensor
    negatives_above: Tensor


@dataclass
class Tile:
    rows: slice
    columns: slice | Tensor
    anchors: Tensor
    refs: Tensor
    closeness: Tensor
    dropped: Tensor | None  # 1 in the cells that are not on the side being walked

    def masked(self, cells: Tensor) -> Tensor:
        """`cells`, with the dropped ones pushed far below all others, in place."""
        return cells if self.dropped is None else cells.add_(self.dropped, alpha=MASKED)

    def members(self) -> Tensor | int:
        return len(self.refs) - (0 if self.dropped is None else self.dropped.sum(1).long())


@dataclass
class Grid:
    """`anchors` are prepared for the metric. So are `refs`, unless `raw_refs`: a queue is prepared tile by
    tile. Without `classes`, every reference is a negative. `unnormalized` holds the anchors and references
    that were normalised, as given: a kernel can multiply those in half precision without rounding them.
    """

    anchors: Tensor
    refs: Tensor
    metric: Metric
    raw_refs: bool
    classes: Classes | None = None
    band: Band | None = None
    unnormalized: tuple[Tensor | None, Tensor | None] = None, None

    @property
    def blocks(self) -> Blocks:
        return CPU_BLOCKS if self.anchors.device.type == "cpu" else GPU_BLOCKS

    @property
    def kept_rows(self) -> int:
        return self.blocks.kept_cells // len(self.refs)

    def part(self, rows: slice) -> "Grid":
        """Some of the anchors, for the blockwise backend."""
        classes, band = self.classes and self.classes.part(rows), self.band
        if band is not None:
            band = Band(band.grid.part(rows), band.positives_below[rows], band.negatives_above[rows])
        return Grid(self.anchors[rows], self.refs, self.metric, self.raw_refs, classes, band)

    def tiles(self, side: Side) -> Iterator[Tile]:
        """Tiles that hold every cell of `side` once. The caller may overwrite their `closeness`."""
        if side is Side.NEGATIVES:
            yield from self.negative_tiles(spans(0, len(self.anchors), self.blocks.rows))
        else:
            assert self.classes is not None
            first, end = torch.stack([self.classes.first, self.classes.end]).tolist()
            for rows in spans(0, len(self.anchors), self.blocks.positive_rows):
                yield from self.positive_tiles(rows, first[rows.start], end[rows.stop - 1])

    def negative_tiles(self, row_blocks: list[slice]) -> Iterator[Tile]:
        for columns in spans(0, len(self.refs), self.blocks.columns):
            refs, masked = self._refs(columns), self._may_hold_positives(columns)
            for rows in row_blocks:
                dropped = self._other_side(Side.NEGATIVES, rows, columns) if masked else None
                yield self._tile(Side.NEGATIVES, rows, columns, refs, dropped)

    def positive_tiles(self, rows: slice, first: int, end: int) -> Iterator[Tile]:
        assert self.classes is not None
        for span in spans(first, end, self.blocks.columns):
            columns = self.classes.ref_order[span]
            dropped = self._other_side(Side.POSITIVES, rows, columns)
            yield self._tile(Side.POSITIVES, rows, columns, self._refs(columns), dropped)

    def push(self, tile: Tile, weights: Tensor, to_anchors: Tensor | None, to_refs: Tensor | None) -> None:
        """Add the gradients of sum(weights * closeness). `weights` is overwritten."""
        weights = self.metric.product_weights(weights, tile.closeness)
        if to_anchors is not None:
            self.metric.pull(to_anchors[tile.rows], weights, tile.anchors, tile.refs)
        if to_refs is not None and isinstance(tile.columns, slice):
            self.metric.pull(to_refs[tile.columns], weights.T, tile.refs, tile.anchors)
        elif to_refs is not None and isinstance(tile.columns, Tensor):
            gradient = self.metric.pull(torch.zeros_like(tile.refs), weights.T, tile.refs, tile.anchors)
            to_refs.index_add_(0, tile.columns, gradient)

    def _refs(self, columns: slice | Tensor) -> Tensor:
        refs = self.refs[columns] if isinstance(columns, slice) else self.refs.index_select(0, columns)
        return self.metric.prepare(refs.to(self.anchors.dtype)) if self.raw_refs else refs

    def _may_hold_positives(self, columns: slice) -> bool:
        if self.classes is None:
            return False
        # Asking would make a GPU wait.
        return not self.refs.is_cpu or bool(self.classes.of_refs[columns].min() < self.classes.unmatched)

    def _tile(
        self, side: Side, rows: slice, columns: slice | Tensor, refs: Tensor, dropped: Tensor | None
    ) -> Tile:
        anchors = self.anchors[rows]
        closeness = self.metric.closeness(anchors, refs, dropped)
        return self._within_band(side, Tile(rows, columns, anchors, refs, closeness, dropped))

    def _within_band(self, side: Side, tile: Tile) -> Tile:
        if self.band is None:
            return tile
        judge, judged, outside = self.band.grid, tile.closeness, torch.empty_like(tile.closeness)
        if judge.metric != self.metric:
            judged = judge.metric.closeness(judge.anchors[tile.rows], judge._refs(tile.columns), tile.dropped)
        if side is Side.POSITIVES:
            torch.ge(judged, self.band.positives_below[tile.rows, None], out=outside)
        else:
            torch.le(judged, self.band.negatives_above[tile.rows, None], out=outside)
        tile.dropped = outside if tile.dropped is None else outside.clamp_(min=tile.dropped)
        return tile

    def _other_side(self, side: Side, rows: slice, columns: slice | Tensor) -> Tensor:
        assert self.classes is not None
        of_anchors = self.classes.of_anchors[rows, None].to(self.anchors.dtype)
        of_refs = self.classes.of_refs[columns].to(self.anchors.dtype)
        dropped = self.anchors.new_empty(len(of_anchors), len(of_refs))
        if side is Side.NEGATIVES:
            return torch.eq(of_anchors, of_refs, out=dropped)
        torch.ne(of_anchors, of_refs, out=dropped)
        return dropped if self.classes.own is None else dropped.add_(self.classes.own[rows, None] == columns)


def spans(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
