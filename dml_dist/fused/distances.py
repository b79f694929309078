"""Squared distances that are exact where rows are close.

A matrix product gives |a|^2 + |b|^2 - 2 a.b, which for close rows is mostly rounding. Reducers count the
non-zero terms of a loss, so a duplicate row has to be at distance 0 exactly.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import threshold

from .operations import row_norms

Places = tuple[Tensor, Tensor]  # the rows and the columns of some cells of a matrix

FAR = 1e12  # the squared distance given to an own copy, which no loss reads, so that it needs no mending
RECOMPUTED_AT_ONCE = 2**13
DUPLICATE_ULPS = 4  # normalising can set two multiples of one row apart by so many units in the last place
PRODUCT_ERRORS = {"tf32": 2.0**-8, "bf16": 2.0**-5}  # of a squared distance, over the rows' squared length


class Operands(NamedTuple):
    """The rows behind a matrix of distances."""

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


def recompute_close_cells(squared: Tensor, left_squares: Tensor, sides: Operands) -> Places | None:
    """Compute again, in place, the cells of the matrix `squared` that are mostly rounding.

    Returns them, if there are any. `left_squares` is (rows, 1). On a GPU the host waits once.
    """
    limits = left_squares * _relative_error(squared)
    if squared.is_cpu and not (squared.amin(1, keepdim=True) <= limits).any():
        return None  # a minimum takes a tenth of the time of a search
    rows, columns = torch.where(squared <= limits)
    if len(rows) == 0:
        return None
    squared[rows, columns] = _exact_at((rows, columns), sides)
    return rows, columns


def recompute_close_pairs(squared: Tensor, indices: Tensor, left_squares: Tensor, sides: Operands) -> bool:
    """The same for the cells at some `indices` of the flattened matrix. Returns whether there were any."""
    limit = left_squares.amax() * _relative_error(squared)
    if len(squared) == 0 or (squared.is_cpu and not squared.amin() <= limit):
        return False
    (close,) = torch.where(squared <= limit)
    cells = indices[close] // len(sides.right), indices[close] % len(sides.right)
    squared[close] = _exact_at(cells, sides)
    return len(close) > 0


def _exact_at(cells: Places, sides: Operands) -> Tensor:
    parts = zip(cells[0].split(RECOMPUTED_AT_ONCE), cells[1].split(RECOMPUTED_AT_ONCE), strict=True)
    left, right, normalized = sides
    distances = [exact_distances(left[rows], right[columns], normalized) for rows, columns in parts]
    return torch.cat(distances).square_()


def _relative_error(like: Tensor) -> float:
    if like.dtype == torch.float64:
        return 1e-6
    backend = torch.backends.mkldnn if like.is_cpu else torch.backends.cuda
    return PRODUCT_ERRORS.get(backend.matmul.fp32_precision, 128 * torch.finfo(like.dtype).eps)
