"""Chooses the backend for a score matrix. Triton is imported only when it is asked for."""

import importlib.util
import os
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import forbid_double_backward, needs_grad
from ..base.tensors import predates_ampere
from .dense import Dense
from .score_matrix import Backend, ScoreMatrix
from .tiled.autograd import TiledAutograd
from .tiled.backend import TiledBackend
from .tiled.tiles import limits_of

TRITON_MAX_WIDTH = 2048


class RowType(NamedTuple):
    """The properties of the embeddings that decide whether Triton can run."""

    dtype: torch.dtype
    device: torch.device
    width: int


def in_pytorch(matrix: ScoreMatrix) -> Backend:
    """The dense backend for a small matrix, and the tiled backend for any other."""
    limits = limits_of(matrix)
    columns = matrix.shape[1]
    is_small = matrix.size * columns <= limits.dense and columns * matrix.anchors.shape[1] <= limits.numel
    return dense(matrix) if is_small or 0 in matrix.shape else TiledAutograd(TiledBackend(matrix))


def with_whole_rows(matrix: ScoreMatrix) -> Backend:
    """The tiled backend, with `positives()` available however large the classes are.

    Its backward reads the references again, so it must run before a queue is written.
    """
    return TiledAutograd(TiledBackend(matrix, whole_rows=True))


def in_triton(matrix: ScoreMatrix) -> Backend:
    from .triton.backend import TritonBackend

    return dense(matrix) if 0 in matrix.shape else TiledAutograd(TritonBackend(matrix))


def dense(matrix: ScoreMatrix) -> Backend:
    # The tiled backend has no second derivative, and having one must not depend on the batch size.
    return Dense(forbid_double_backward(_matrix(matrix)), matrix.relation, matrix.layout)


def _matrix(matrix: ScoreMatrix) -> Tensor:
    anchors = references = matrix.anchors
    # Avoids reading a large queue, but stays in the graph of every input that requires grad.
    if 0 in matrix.shape:
        column = anchors.new_zeros(matrix.shape[1])
        if needs_grad(matrix.references):
            column = matrix.references[:][:, 0]
        return (anchors[:, :1] + column.to(anchors.dtype)) * matrix.scale
    if needs_grad(matrix.references):
        references = matrix.references.to(anchors.dtype)
    elif not matrix.references_are_anchors:
        references = matrix.references[:].to(anchors.dtype, copy=True)  # a queue changes before backward
    all_scores = matrix.score.matrix(anchors, references, matrix.relation)
    return all_scores * matrix.scale if isinstance(matrix.scale, Tensor) or matrix.scale != 1 else all_scores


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
        return f"the embeddings are on {rows.device.type}, not on CUDA, and TRITON_INTERPRET is not 1"
    if rows.device.type == "cuda" and predates_ampere(rows.device):
        return "the kernels need a GPU of compute capability 8.0 or more"
    return None
