"""How two rows are compared, in ordinary autograd. A larger score is closer, so distances are negated.

A matrix product gives a squared distance as |a|^2 + |b|^2 - 2 a.b, which for close rows is mostly rounding
error. pml's reducers count the non-zero terms of a loss, so a duplicate row must be at distance exactly 0.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import threshold

from .masks import Relation
from .operations import dot_products, row_norms, unit_rows

Positions = tuple[Tensor, ...]  # of some entries of a tensor: one vector for each axis

# The squared distance given to an anchor and its own copy: no loss reads it, so skip its recomputation.
FAR = 1e12
RECOMPUTED_AT_ONCE = 2**13
DUPLICATE_ULPS = 4  # normalising can move two multiples of one row this many ULPs apart
PRODUCT_ERRORS = {"tf32": 2.0**-8, "bf16": 2.0**-5}  # relative to the rows' squared norm


@dataclass(frozen=True)
class Score:
    """The dot product; or, with `power` 1 or 2, minus that power of the Euclidean distance."""

    normalized: bool
    power: int | None = None
    unit_references: bool = False  # True if the references are normalised already

    @property
    def euclidean(self) -> bool:
        return self.power is not None

    @property
    def is_cosine(self) -> bool:
        return self.normalized and self.power is None

    @property
    def normalizes_references(self) -> bool:
        return self.normalized and not self.unit_references

    @property
    def sign(self) -> int:
        """The factor that turns a margin, given as a distance or as a similarity, into a score."""
        return -1 if self.euclidean else 1

    def matrix(self, anchors: Tensor, references: Tensor, relation: Relation | None = None) -> Tensor:
        """(n, width), (m, width) -> (n, m). Scores of the own copies in `relation` are arbitrary."""
        left, right = self._compared(anchors, references)
        if not self.euclidean:
            return dot_products(left, right)
        squared, left_squares = self._squared_distances(left, right)
        with torch.no_grad():
            if relation is not None:
                relation.add_to_self_pairs(squared, slice(0, len(left)), slice(0, len(right)), FAR)
            close = self.recompute_close_entries(squared, left_squares, left, right)
        return self._of_squared(squared, may_be_zero=close is not None)

    def aligned(self, anchors: Tensor, references: Tensor) -> Tensor:
        """(..., width) twice -> (...): the score of each anchor with the reference at the same index."""
        return self._of_aligned(*self._compared(anchors, references))

    def looked_up(self, anchors: Tensor, references: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """`matrix(anchors, references)[rows, columns]`, computed from only those rows."""
        left, right = self._compared(anchors, references)
        return self._of_aligned(left.index_select(0, rows), right.index_select(0, columns))

    def picked(self, anchors: Tensor, references: Tensor, indices: Tensor) -> Tensor:
        """`matrix(anchors, references).take(indices)`, without the square roots of the other entries."""
        left, right = self._compared(anchors, references)
        if not self.euclidean:
            return dot_products(left, right).view(-1).index_select(0, indices)
        squared, left_squares = self._squared_distances(left, right)
        squared = squared.view(-1).index_select(0, indices)
        with torch.no_grad():
            close = _find_close(squared, left_squares.amax())
            if close is not None:
                rows, columns = indices[close] // len(right), indices[close] % len(right)
                squared[close] = self._exact_squares(left, right, rows, columns)
        return self._of_squared(squared, may_be_zero=close is not None)

    def recompute_close_entries(
        self, squared: Tensor, left_squares: Tensor, left: Tensor, right: Tensor
    ) -> Positions | None:
        """Recomputes in place, from row differences, the entries of `squared` that are mostly rounding error.

        Returns their indices, or None if there are none. `left_squares` is (rows, 1). Syncs the device once.
        """
        close = _find_close(squared, left_squares)
        if close is not None:
            squared[close] = self._exact_squares(left, right, *close)
        return close

    def _exact_squares(self, left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        parts = zip(rows.split(RECOMPUTED_AT_ONCE), columns.split(RECOMPUTED_AT_ONCE), strict=True)
        return torch.cat([self._exact_distances(left[row], right[column]) for row, column in parts]).square_()

    def _exact_distances(self, left: Tensor, right: Tensor) -> Tensor:
        """(..., width) twice -> (...), from the rows' differences. Distance 0 has a gradient of 0."""
        noise = DUPLICATE_ULPS * torch.finfo(left.dtype).eps if self.normalized else 0
        return row_norms(left - right, noise)

    def _compared(self, anchors: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
        left = unit_rows(anchors) if self.normalized else anchors
        if references is anchors:
            return left, left
        return left, unit_rows(references) if self.normalizes_references else references

    def _squared_distances(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """The (n, m) squared distances from a matmul, and the (n, 1) squared norms of `left`."""
        left_squares = self._squared_lengths(left)
        right_squares = left_squares if right is left else self._squared_lengths(right)
        return dot_products(left, right, -2).add_(left_squares).add_(right_squares.T), left_squares

    def _squared_lengths(self, rows: Tensor) -> Tensor:
        if self.normalized:  # exactly 1, or 0 for a zero row
            return torch.linalg.vector_norm(rows.detach(), dim=1, keepdim=True).round_()
        return rows.square().sum(1, keepdim=True)

    def _of_aligned(self, left: Tensor, right: Tensor) -> Tensor:
        if not self.euclidean:
            return (left * right).sum(-1)
        distances = self._exact_distances(left, right)
        return -distances if self.power == 1 else -distances.square()

    def _of_squared(self, squared: Tensor, may_be_zero: bool) -> Tensor:
        if self.power == 2:
            return -squared
        return -_safe_root(squared) if may_be_zero else -squared.sqrt_()


COSINE = Score(normalized=True)
DOT = Score(normalized=False)


def _safe_root(squared: Tensor) -> Tensor:
    """The square root, whose first and second derivatives are 0 at 0, as torch.cdist's gradient is."""
    tiny = torch.finfo(squared.dtype).tiny
    return threshold(squared.clamp(min=tiny).sqrt(), 2 * tiny**0.5, 0)


def _find_close(squared: Tensor, left_squares: Tensor) -> Positions | None:
    limits = left_squares * _relative_error(squared)
    if squared.numel() == 0 or (squared.is_cpu and not (squared.amin(-1, keepdim=True) <= limits).any()):
        return None  # amin is ten times as fast as torch.where
    close = torch.where(squared <= limits)
    return close if len(close[0]) else None


def _relative_error(like: Tensor) -> float:
    if like.dtype == torch.float64:
        return 1e-6
    backend = torch.backends.mkldnn if like.is_cpu else torch.backends.cuda
    return PRODUCT_ERRORS.get(backend.matmul.fp32_precision, 128 * torch.finfo(like.dtype).eps)
