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


CPU_BLOCKS = Blocks(rows=256, positive_rows=64, columns=2048)  # a tile stays in cache
GPU_BLOCKS = Blocks(rows=1024, positive_rows=1024, columns=8192)  # a tile outweighs its kernel launches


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

    def tiles(self, side: Side) -> Iterator[Tile]:
        """Tiles that hold every cell of `side` once. The caller may overwrite `closeness` and `dropped`."""
        if side is Side.NEGATIVES:
            yield from self.negative_tiles(spans(0, len(self.anchors), self.blocks.rows))
            return
        assert self.classes is not None
        first, end = torch.stack([self.classes.first, self.classes.end]).tolist()
        for rows in spans(0, len(self.anchors), self.blocks.positive_rows):
            yield from self.positive_tiles(rows, first[rows.start], end[rows.stop - 1])

    def negative_tiles(self, row_blocks: list[slice]) -> Iterator[Tile]:
        for columns in spans(0, len(self.refs), self.blocks.columns):
            refs = self._refs(columns)
            for rows in row_blocks:
                yield self._tile(Side.NEGATIVES, rows, columns, refs)

    def positive_tiles(self, rows: slice, first: int, end: int) -> Iterator[Tile]:
        assert self.classes is not None
        for span in spans(first, end, self.blocks.columns):
            columns = self.classes.ref_order[span]
            yield self._tile(Side.POSITIVES, rows, columns, self._refs(columns))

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

    def _tile(self, side: Side, rows: slice, columns: slice | Tensor, refs: Tensor) -> Tile:
        anchors = self.anchors[rows]
        dropped = self._other_side(side, rows, columns, len(refs))
        closeness = self.metric.closeness(anchors, refs, dropped)
        if self.band is not None and dropped is not None:
            judge, judged = self.band.grid, closeness
            if judge.metric != self.metric:
                judged = judge.metric.closeness(judge.anchors[rows], judge._refs(columns), dropped)
            outside = torch.empty_like(dropped)
            if side is Side.POSITIVES:
                torch.ge(judged, self.band.positives_below[rows, None], out=outside)
            else:
                torch.le(judged, self.band.negatives_above[rows, None], out=outside)
            torch.maximum(dropped, outside, out=dropped)
        return Tile(rows, columns, anchors, refs, closeness, dropped)

    def _other_side(self, side: Side, rows: slice, columns: slice | Tensor, width: int) -> Tensor | None:
        if self.classes is None:
            return None
        dropped = self.anchors.new_empty(rows.stop - rows.start, width)
        of_anchors = self.classes.of_anchors[rows, None].to(dropped.dtype)
        of_refs = self.classes.of_refs[columns].to(dropped.dtype)
        if side is Side.NEGATIVES:
            return torch.eq(of_anchors, of_refs, out=dropped)
        torch.ne(of_anchors, of_refs, out=dropped)
        return dropped if self.classes.own is None else dropped.add_(self.classes.own[rows, None] == columns)


def spans(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
