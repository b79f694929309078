"""How two rows are compared, in ordinary autograd. A larger score is closer, so distances are negated."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .distances import (
    FAR,
    Operands,
    exact_distances,
    recompute_close_entries,
    recompute_close_pairs,
    safe_root,
)
from .operations import dot_products, unit_rows
from .relations import Relation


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
        """(n, width), (m, width) -> (n, m).

        Scores of an anchor with its own copy in `relation` are arbitrary.
        """
        left, right = self._compared(anchors, references)
        if not self.euclidean:
            return dot_products(left, right)
        squared, left_squares = self._squared_distances(left, right)
        with torch.no_grad():
            if relation is not None:
                relation.add_to_self_pairs(squared, slice(0, len(left)), slice(0, len(right)), FAR)
            close = recompute_close_entries(squared, left_squares, Operands(left, right, self.normalized))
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
            operands = Operands(left, right, self.normalized)
            any_close = recompute_close_pairs(squared, indices, left_squares, operands)
        return self._of_squared(squared, may_be_zero=any_close)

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
        distances = exact_distances(left, right, self.normalized)
        return -distances if self.power == 1 else -distances.square()

    def _of_squared(self, squared: Tensor, may_be_zero: bool) -> Tensor:
        if self.power == 2:
            return -squared
        return -safe_root(squared) if may_be_zero else -squared.sqrt_()


COSINE = Score(normalized=True)
DOT = Score(normalized=False)
