"""How two rows compare. A larger score is closer, so a distance is negated."""

from dataclasses import dataclass

import torch
from torch import Tensor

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
    def sign(self) -> int:
        """What turns a margin in the user's units into a score."""
        return -1 if self.euclidean else 1

    def product_weights(self, weights: Tensor, scores: Tensor) -> Tensor:
        """Turn weights on scores, in place, into weights on dot products, up to `product_factor`."""
        if self.power == 1:
            return weights.div_(scores).nan_to_num_(0, 0, 0)  # zero at distance 0, as in cdist
        return weights

    @property
    def product_factor(self) -> int:
        return {None: 1, 1: -1, 2: 2}[self.power]


COSINE, DOT = Score(normalized=True), Score(normalized=False)


def cancellation_threshold(like: Tensor) -> float:
    """The squared distance, over a row's squared length, below which a matrix product is mostly rounding."""
    if like.dtype == torch.float64:
        return 1e-6
    backend = torch.backends.mkldnn if like.is_cpu else torch.backends.cuda
    return PRODUCT_ERRORS.get(backend.matmul.fp32_precision, 128 * torch.finfo(like.dtype).eps)


def direct_squared_distances(anchors: Tensor, refs: Tensor) -> Tensor:
    """Reducers count the non-zero terms, so a duplicate row must be at distance 0, not at rounding noise."""
    squared = torch.cdist(anchors, refs, compute_mode="donot_use_mm_for_euclid_dist").square_()
    noise = torch.linalg.vecdot(anchors, anchors) * (4 * torch.finfo(anchors.dtype).eps) ** 2
    return squared.mul_(squared > noise[:, None])
