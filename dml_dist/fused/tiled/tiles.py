"""Cutting the score matrix into tiles."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.slices import split_range
from ..score_matrix import Layout, ScoreMatrix


class Limits(NamedTuple):
    """The sizes that suit a device."""

    rows: int  # of a tile, at most; and likewise the next two
    columns: int
    cells: int
    kept: int  # up to this many derivatives are kept for backward, instead of being computed again
    dense: int  # up to this many cells, the dense backend is as fast as the walk


# On a CPU a tile stays in cache. On a GPU it outweighs its kernel launches.
CPU_LIMITS = Limits(rows=1024, columns=4096, cells=2**19, kept=2**25, dense=2**15)
GPU_LIMITS = Limits(rows=4096, columns=2**18, cells=2**24, kept=2**27, dense=2**20)


def limits_of(matrix: ScoreMatrix) -> Limits:
    return CPU_LIMITS if matrix.anchors.is_cpu else GPU_LIMITS


class Tile(NamedTuple):
    number: int  # its place among all the blocks of the matrix, column by column
    rows: slice
    columns: slice
    mirror: slice | None  # the anchors that its columns are, if its transpose counts for them

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start


class Tiling:
    """`tiles` goes column by column, so that each block of references is fetched once."""

    def __init__(self, matrix: ScoreMatrix) -> None:
        limits = limits_of(matrix)
        if matrix.layout is Layout.SYMMETRIC:
            self.height = self.width = min(limits.rows, math.isqrt(limits.cells))
        else:
            self.height = max(1, min(matrix.shape[0], limits.rows))
            self.width = min(limits.columns, max(1, limits.cells // self.height))
        self.row_spans = split_range(matrix.shape[0], self.height)
        self.column_spans = split_range(matrix.shape[1], self.width)
        blocks = [(rows, columns) for columns in self.column_spans for rows in self.row_spans]
        self.tiles = [
            Tile(number, rows, columns, _mirror(matrix, rows, columns))
            for number, (rows, columns) in enumerate(blocks)
            if matrix.layout is not Layout.SYMMETRIC or rows.start <= columns.start
        ]

    def locate(self, rows: Tensor, columns: Tensor) -> tuple[Tensor | None, Tensor]:
        """For cells of the matrix: their tiles' numbers, unless there is one tile; and their flat places."""
        length = self.column_spans[-1].stop
        if len(self.tiles) == 1:
            return None, torch.add(columns, rows, alpha=length)
        numbers = columns // self.width * len(self.row_spans) + rows // self.height
        inner_columns = columns % self.width
        widths = (length - columns + inner_columns).clamp_(max=self.width)
        return numbers, rows % self.height * widths + inner_columns


def _mirror(matrix: ScoreMatrix, rows: slice, columns: slice) -> slice | None:
    if matrix.layout is Layout.BOTH:
        return slice(matrix.shape[0] + columns.start, matrix.shape[0] + columns.stop)
    if matrix.layout is Layout.SYMMETRIC and rows != columns:
        return columns
    return None
