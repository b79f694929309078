"""Squared distances that stay exact for close rows.

A matrix product gives |a|^2 + |b|^2 - 2 a.b, which for close rows is mostly rounding error. pml's reducers
count the non-zero terms of a loss, so a duplicate row must be at distance exactly 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import threshold

from .operations import row_norms

MatrixIndices = tuple[Tensor, Tensor]  # row indices and column indices

# The squared distance given to an anchor and its own copy: no loss reads it, so skip its recomputation.
FAR = 1e12
RECOMPUTED_AT_ONCE = 2**13
DUPLICATE_ULPS = 4  # normalising can move two multiples of one row this many ULPs apart
PRODUCT_ERRORS = {"tf32": 2.0**-8, "bf16": 2.0**-5}  # relative to the rows' squared norm


class Operands(NamedTuple):
    """The two sets of rows between which distances are computed."""

    left: Tensor
    right: Tensor
    normalized: bool


def exact_distances(left: Tensor, right: Tensor, normalized: bool) -> Tensor:
    """(..., width) twice -> (...), from the rows' differences. Distance 0 has a gradient of 0."""
    return row_norms(left - right, noise=DUPLICATE_ULPS * torch.finfo(left.dtype).eps if normalized else 0)


def safe_root(squared: Tensor) -> Tensor:
    """The square root, whose first and second derivatives are 0 at 0, as torch.cdist's gradient is."""
    tiny = torch.finfo(squared.dtype).tiny
    return threshold(squared.clamp(min=tiny).sqrt(), 2 * tiny**0.5, 0)


def recompute_close_entries(
    squared: Tensor, left_squares: Tensor, operands: Operands
) -> MatrixIndices | None:
    """Recomputes in place, from row differences, the entries of `squared` that are mostly rounding error.

    Returns their indices, or None if there are none. `left_squares` is (rows, 1). Syncs the device once.
    """
    limits = left_squares * _relative_error(squared)
    if squared.is_cpu and not (squared.amin(1, keepdim=True) <= limits).any():
        return None  # amin is ten times as fast as torch.where
    rows, columns = torch.where(squared <= limits)
    if len(rows) == 0:
        return None
    squared[rows, columns] = _exact_at((rows, columns), operands)
    return rows, columns


def recompute_close_pairs(squared: Tensor, indices: Tensor, left_squares: Tensor, operands: Operands) -> bool:
    """Like `recompute_close_entries`, for the entries at `indices` of the flattened matrix.

    Returns whether any were recomputed.
    """
    limit = left_squares.amax() * _relative_error(squared)
    if len(squared) == 0 or (squared.is_cpu and not squared.amin() <= limit):
        return False
    (close,) = torch.where(squared <= limit)
    indices_2d = indices[close] // len(operands.right), indices[close] % len(operands.right)
    squared[close] = _exact_at(indices_2d, operands)
    return len(close) > 0


def _exact_at(indices_2d: MatrixIndices, operands: Operands) -> Tensor:
    parts = zip(indices_2d[0].split(RECOMPUTED_AT_ONCE), indices_2d[1].split(RECOMPUTED_AT_ONCE), strict=True)
    left, right, normalized = operands
    distances = [exact_distances(left[rows], right[columns], normalized) for rows, columns in parts]
    return torch.cat(distances).square_()


def _relative_error(like: Tensor) -> float:
    if like.dtype == torch.float64:
        return 1e-6
    backend = torch.backends.mkldnn if like.is_cpu else torch.backends.cuda
    return PRODUCT_ERRORS.get(backend.matmul.fp32_precision, 128 * torch.finfo(like.dtype).eps)
