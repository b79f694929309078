"""Splits the score matrix into tiles."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.tensors import split_range
from ..score_matrix import Layout, ScoreMatrix


class Limits(NamedTuple):
    """The size limits for one kind of device."""

    rows: int  # the most rows of a tile
    columns: int
    numel: int
    saved_weights: int  # up to this many pair weights are saved for backward instead of being recomputed
    dense: int  # up to this many scores, the dense backend is as fast as the tiled one


# On a CPU a tile should fit in cache. On a GPU its work should outweigh its kernel launches.
CPU_LIMITS = Limits(rows=1024, columns=4096, numel=2**19, saved_weights=2**25, dense=2**15)
GPU_LIMITS = Limits(rows=4096, columns=2**18, numel=2**24, saved_weights=2**27, dense=2**20)


def limits_of(matrix: ScoreMatrix) -> Limits:
    return CPU_LIMITS if matrix.anchors.is_cpu else GPU_LIMITS


class Tile(NamedTuple):
    number: int  # its index among all blocks of the matrix, in column-major order
    rows: slice
    columns: slice
    mirror: slice | None  # if the transposed tile counts too: the anchors that its columns stand for

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start


class Tiling:
    """`tiles` is in column-major order, so that each block of references is fetched once."""

    def __init__(self, matrix: ScoreMatrix) -> None:
        limits = limits_of(matrix)
        if matrix.layout is Layout.SYMMETRIC:
            self.height = self.width = min(limits.rows, math.isqrt(limits.numel))
        else:
            self.height = max(1, min(matrix.shape[0], limits.rows))
            self.width = min(limits.columns, max(1, limits.numel // self.height))
        self.row_spans = split_range(matrix.shape[0], self.height)
        self.column_spans = split_range(matrix.shape[1], self.width)
        blocks = [(rows, columns) for columns in self.column_spans for rows in self.row_spans]
        self.tiles = [
            Tile(number, rows, columns, _mirror(matrix, rows, columns))
            for number, (rows, columns) in enumerate(blocks)
            if matrix.layout is not Layout.SYMMETRIC or rows.start <= columns.start
        ]

    def locate(self, rows: Tensor, columns: Tensor) -> tuple[Tensor | None, Tensor]:
        """Maps entries of the matrix to tile numbers (None if there is one tile) and flat indices in them."""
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
