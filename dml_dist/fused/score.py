"""How two rows compare. A larger score is closer, so a distance is negated."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Rows = Callable[[Tensor], Tensor]  # by index

MENDED_AT_ONCE = 2**13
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


def mend_small_distances(squared: Tensor, squares: Tensor, anchors: Rows, refs: Rows) -> None:
    """Take from the rows' differences those squared distances that a matrix product gives as mostly rounding.

    Reducers count the non-zero terms, so a duplicate row must be at distance 0, not at rounding noise.
    """
    limits, eps = squares * _cancellation(squared), torch.finfo(squared.dtype).eps
    if squared.is_cpu and not (squared.amin(1, keepdim=True) <= limits).any():
        return
    close = torch.nonzero(squared <= limits)
    for part in close.split(MENDED_AT_ONCE) if len(close) else ():
        rows, columns = part.unbind(1)
        direct = (anchors(rows) - refs(columns)).square_().sum(1)
        squared[rows, columns] = direct * (direct > squares[rows, 0] * (4 * eps) ** 2)


def _cancellation(like: Tensor) -> float:
    """Over a row's squared length."""
    if like.dtype == torch.float64:
        return 1e-6
    backend = torch.backends.mkldnn if like.is_cpu else torch.backends.cuda
    return PRODUCT_ERRORS.get(backend.matmul.fp32_precision, 128 * torch.finfo(like.dtype).eps)
