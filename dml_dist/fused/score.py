"""How two rows compare. To a loss, a larger score is closer, so a distance counts negatively.

Tiles hold plain distances all the same. The sign goes into each reduction's gain, which costs no pass.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..base.reading import Reading
from .large_tiles import summable

Rows = Callable[[Tensor], Tensor]  # by index
Places = tuple[Tensor, ...]  # the rows and the columns of some cells, or () for none

MENDED_AT_ONCE = 2**13
DUPLICATE_ULPS = 4  # by so much, normalising can set two multiples of one row apart
SMALLEST_NORM = 1e-12  # torch.nn.functional.normalize's
PRODUCT_ERRORS = {"tf32": 2.0**-8, "bf16": 2.0**-5}  # of a squared distance, over the rows' squared length


@dataclass(frozen=True)
class Score:
    """The dot product, or (`power` 1 or 2) that power of the Euclidean distance."""

    normalized: bool
    power: int | None = None
    unit_refs: bool = False  # the references are normalised already, and need no gradient

    @property
    def euclidean(self) -> bool:
        return self.power is not None

    @property
    def is_cosine(self) -> bool:
        return self.normalized and self.power is None

    @property
    def sign(self) -> int:
        """What turns a tile's cell, or a margin in the user's units, into a score."""
        return -1 if self.euclidean else 1

    def product_weights(self, weights: Tensor, scores: Tensor, zeros: Places | None = None) -> Tensor:
        """Turn weights on scores into weights on dot products, up to `product_factor`: in place, unless they
        are a mask. If `zeros` is given, no other cells are at distance 0.
        """
        if self.power != 1:
            return weights if weights.dtype == scores.dtype else weights.to(scores.dtype)
        weights = weights.div_(scores) if weights.dtype == scores.dtype else weights / scores
        if zeros is None:
            return weights.nan_to_num_(0, 0, 0)  # zero at distance 0, as in cdist
        return weights.index_put_(zeros, weights[zeros].nan_to_num_(0, 0, 0)) if zeros else weights

    @property
    def product_factor(self) -> int:
        return {None: 1, 1: -1, 2: -2}[self.power]


COSINE, DOT = Score(normalized=True), Score(normalized=False)


def close_cells(squared: Tensor, squares: Tensor, reading: Reading | None) -> Places:
    """Where a matrix product gives a squared distance as mostly rounding. On a GPU this is one read."""
    limits = squares * _cancellation(squared)
    if squared.is_cpu and not (squared.amin(1, keepdim=True) <= limits).any():
        return ()
    close = squared <= limits
    count = summable(close).sum()
    size = int(count.item() if reading is None else reading.along_with(count))
    if size == 0:
        return ()
    return torch.where(close) if close.is_mps else torch.nonzero_static(close, size=size).unbind(1)


def exact_distances(places: Places, anchors: Rows, refs: Rows) -> Tensor:
    """Of some cells, from the rows' differences.

    Reducers count the non-zero terms, so a duplicate row must be at distance 0, not at rounding noise.
    """
    if len(places[0]) > MENDED_AT_ONCE:
        parts = zip(*(each.split(MENDED_AT_ONCE) for each in places), strict=True)
        return torch.cat([exact_distances(part, anchors, refs) for part in parts])
    rows = anchors(places[0])
    lengths, distances = vector_norm(rows, dim=1), vector_norm(rows.sub_(refs(places[1])), dim=1)
    return distances.mul_(distances > lengths.mul_(DUPLICATE_ULPS * torch.finfo(rows.dtype).eps))


def _cancellation(like: Tensor) -> float:
    """Over a row's squared length."""
    if like.dtype == torch.float64:
        return 1e-6
    backend = torch.backends.mkldnn if like.is_cpu else torch.backends.cuda
    return PRODUCT_ERRORS.get(backend.matmul.fp32_precision, 128 * torch.finfo(like.dtype).eps)
