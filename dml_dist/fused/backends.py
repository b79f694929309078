"""Choosing the backend for a grid. Triton is imported only when it is asked for."""

import importlib.util
import os
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import first_order, needs_grad
from ..base.devices import predates_ampere
from .dense import Dense
from .score_matrix import Backend, Grid
from .tiled.autograd import Taped
from .tiled.backend import Walk
from .tiled.tiles import limits_of

TRITON_MAX_WIDTH = 2048


class RowType(NamedTuple):
    """What a backend may have to know of a call's rows."""

    dtype: torch.dtype
    device: torch.device
    width: int


def in_pytorch(grid: Grid) -> Backend:
    """The dense backend for a small grid, and the walk for any other."""
    limits = limits_of(grid)
    columns = grid.shape[1]
    is_small = grid.size * columns <= limits.dense and columns * grid.anchors.shape[1] <= limits.cells
    return dense(grid) if is_small or 0 in grid.shape else Taped(Walk(grid))


def with_whole_rows(grid: Grid) -> Backend:
    """A walk that indexes all the positives. Its gradient must be taken before the references change."""
    return Taped(Walk(grid, whole_rows=True))


def in_triton(grid: Grid) -> Backend:
    from .triton.backend import TritonWalk

    return dense(grid) if 0 in grid.shape else Taped(TritonWalk(grid))


def dense(grid: Grid) -> Backend:
    # The walk has no second derivative, and whether a loss has one must not depend on the batch size.
    return Dense(first_order(_matrix(grid)), grid.relation, grid.layout)


def _matrix(grid: Grid) -> Tensor:
    anchors = references = grid.anchors
    if 0 in grid.shape:  # a large queue is not read, yet the result needs a gradient if any side does
        column = grid.references[:][:, 0] if needs_grad(grid.references) else anchors.new_zeros(grid.shape[1])
        return (anchors[:, :1] + column.to(anchors.dtype)) * grid.gain
    if needs_grad(grid.references):
        references = grid.references.to(anchors.dtype)
    elif grid.references is not anchors:
        references = grid.references[:].to(anchors.dtype, copy=True)  # a queue changes before backward
    matrix = grid.score.matrix(anchors, references, grid.relation)
    return matrix * grid.gain if isinstance(grid.gain, Tensor) or grid.gain != 1 else matrix


def why_triton_cannot_run(rows: RowType | None) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if rows is None:
        return None
    if rows.dtype == torch.float64:
        return "the kernels take float32, bfloat16 and float16, not float64"
    if rows.width > TRITON_MAX_WIDTH:
        return f"the kernels take a width up to {TRITON_MAX_WIDTH}, not {rows.width}"
    if rows.device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return (
            f"the embeddings are on {rows.device.type}, not on a CUDA device (and TRITON_INTERPRET is not 1)"
        )
    if rows.device.type == "cuda" and predates_ampere(rows.device):
        return "the kernels need a GPU of compute capability 8.0 or more"
    return None
