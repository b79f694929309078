"""Closeness of two blocks of rows, and its derivative. Larger is closer: a distance is negated."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize


@dataclass(frozen=True)
class Metric:
    """The dot product, or (`power` 1 or 2) that power of the Euclidean distance."""

    normalized: bool
    power: int | None = None

    @property
    def euclidean(self) -> bool:
        return self.power is not None

    @property
    def sign(self) -> int:
        """What turns a margin in the user's units into closeness."""
        return -1 if self.euclidean else 1

    def prepare(self, rows: Tensor) -> Tensor:
        return normalize(rows) if self.normalized else rows

    def closeness(self, anchors: Tensor, refs: Tensor, dropped: Tensor | None) -> Tensor:
        """(a, D), (r, D) -> (a, r). Cells where `dropped` is 1 may hold any finite value."""
        if not self.euclidean:
            return anchors @ refs.T
        squared = _squared_distances(anchors, refs, dropped)
        return squared.neg_() if self.power == 2 else squared.sqrt_().neg_()

    def product_weights(self, weights: Tensor, closeness: Tensor) -> Tensor:
        """Turn weights on the cells' closeness, in place, into weights on their dot products."""
        if self.power == 1:
            return weights.div_(closeness).nan_to_num_(0, 0, 0).neg_()  # zero at distance 0, as in cdist
        return weights.mul_(2) if self.power == 2 else weights

    def pull(self, gradient: Tensor, weights: Tensor, rows: Tensor, others: Tensor) -> Tensor:
        """Add the gradient of `rows` to `gradient`, given (rows, others) weights on the dot products."""
        gradient.addmm_(weights, others)
        return gradient.addcmul_(rows, weights.sum(1, keepdim=True), value=-1) if self.euclidean else gradient


def _squared_distances(anchors: Tensor, refs: Tensor, dropped: Tensor | None) -> Tensor:
    """By one matrix product, except in rows where it cancels.

    Reducers count the non-zero terms, so a duplicate row must be at distance 0, not at rounding noise.
    """
    anchor_norms = torch.linalg.vecdot(anchors, anchors)
    squared = torch.addmm(torch.linalg.vecdot(refs, refs), anchors, refs.T, alpha=-2)
    squared.add_(anchor_norms[:, None])
    if dropped is not None:
        squared.addcmul_(dropped, anchor_norms[:, None] + 1)
    eps = torch.finfo(anchors.dtype).eps
    (rows,) = torch.where(squared.amin(1) <= anchor_norms * max(128 * eps, 1e-6))
    if len(rows):
        direct = torch.cdist(anchors[rows], refs, compute_mode="donot_use_mm_for_euclid_dist").square_()
        squared[rows] = direct.mul_(direct > anchor_norms[rows, None] * (4 * eps) ** 2)
    return squared
