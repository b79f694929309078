"""Scores that do not depend on where a pair lies in a matrix, and so not on the number of ranks.

How a float32 matmul rounds a score depends on its position. Duplicates would then be ordered by chance. So a
score is computed in float64, and then rounded: to float32, or for float64 rows to 36 bits of mantissa.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import normalize

from ..base.chunked import chunk_budget
from ..errors import InputError
from ..fused.operations import MIN_NORM

SPARE_BITS = 16  # of a float64 score's mantissa, which are rounded away
METRICS = ("dot", "euclidean")


class Rows64(NamedTuple):
    """Rows in float64, (..., width), with what the metric needs of each, (...)."""

    values: Tensor
    norms: Tensor | None


@dataclass(frozen=True)
class DotProduct:
    normalize: bool
    dtype: torch.dtype  # of the scores: float32 or float64

    def prepare(self, rows: Tensor) -> Rows64:
        values = rows.double()
        return Rows64(values, vector_norm(values, dim=-1).clamp_(min=MIN_NORM) if self.normalize else None)

    def matrix(self, queries: Rows64, references: Rows64) -> Tensor:
        """(n, width), (m, width) -> (n, m)."""
        return self._finish(queries.values @ references.values.T, queries, references)

    def per_query(self, queries: Rows64, references: Rows64) -> Tensor:
        """(n, width), (n, m, width) -> (n, m): each query with its own references."""
        return self._finish((references.values @ queries.values[:, :, None])[:, :, 0], queries, references)

    def _finish(self, products: Tensor, queries: Rows64, references: Rows64) -> Tensor:
        """Normalises after the product, which is then exact for integer-valued rows."""
        if queries.norms is not None and references.norms is not None:
            products = products.div_(references.norms).div_(queries.norms[:, None])
        return _round(products, self.dtype)


@dataclass(frozen=True)
class Euclidean:
    """Minus the distance. It is defined by the rows' differences, which do not cancel far from the origin."""

    normalize: bool
    dtype: torch.dtype

    def prepare(self, rows: Tensor) -> Rows64:
        values = normalize(rows.double(), dim=-1) if self.normalize else rows.double()
        return Rows64(values, None)

    def matrix(self, queries: Rows64, references: Rows64) -> Tensor:
        """By a matmul, except for the entries whose rounding that leaves in doubt."""
        center = queries.values.mean(0)
        left, right = queries.values - center, references.values - center
        error = left.square().sum(1, keepdim=True) + vector_norm(right, dim=1).square()
        squared = torch.addmm(error, left, right.T, alpha=-2)
        error *= (left.shape[1] + 8) * torch.finfo(torch.float64).eps
        scores = self._from_squared(squared + error)
        rows, columns = torch.where(scores != self._from_squared(squared.sub_(error).clamp_(min=0)))
        step = max(1, chunk_budget(scores) // 4 // max(1, left.shape[1]))
        for row, column in zip(rows.split(step), columns.split(step), strict=True):
            scores[row, column] = self._from_differences(queries.values[row] - references.values[column])
        return scores

    def per_query(self, queries: Rows64, references: Rows64) -> Tensor:
        return self._from_differences(queries.values[:, None] - references.values)

    def _from_differences(self, differences: Tensor) -> Tensor:
        return self._from_squared(differences.square_().sum(-1))

    def _from_squared(self, squared: Tensor) -> Tensor:
        return _round(squared.sqrt_(), self.dtype).neg_()


Metric = DotProduct | Euclidean


def read_metric(name: str, normalize: bool, queries: Tensor, references: Tensor) -> Metric:
    if name not in METRICS:
        raise InputError(
            f"metric must be 'dot' or 'euclidean', not {name!r}. Cosines are 'dot' with normalize=True."
        )
    dtype = torch.float64 if torch.float64 in (queries.dtype, references.dtype) else torch.float32
    return (Euclidean if name == "euclidean" else DotProduct)(bool(normalize), dtype)


def sort_keys(scores: Tensor) -> Tensor:
    """Integers in the order of the rounded `scores`: 32 bits for float32, and 48 for float64."""
    integer = torch.int32 if scores.dtype == torch.float32 else torch.int64
    bits = (scores + 0.0).view(integer)  # the addition turns -0.0 into 0.0
    keys = _flip_negatives(bits)
    return keys if scores.dtype == torch.float32 else keys.bitwise_right_shift_(SPARE_BITS)


def key_bits(dtype: torch.dtype) -> int:
    return 32 if dtype == torch.float32 else 64 - SPARE_BITS


def score_of_key(key: int, dtype: torch.dtype) -> float:
    """The inverse of `sort_keys`."""
    if dtype == torch.float32:
        return _flip_negatives(torch.tensor(key, dtype=torch.int32)).view(dtype).item()
    bits = _flip_negatives(torch.tensor(key << SPARE_BITS)) & -(2**SPARE_BITS)
    return bits.view(dtype).item()


def _flip_negatives(bits: Tensor) -> Tensor:
    """Read as integers, negative floats are in reverse order."""
    sign = bits >> (8 * bits.element_size() - 1)
    return sign.bitwise_and_(torch.iinfo(bits.dtype).max).bitwise_xor_(bits)


def _round(scores: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return scores.float()
    bits = scores.contiguous().view(torch.int64)
    return bits.add_(2 ** (SPARE_BITS - 1)).bitwise_and_(-(2**SPARE_BITS)).view(torch.float64)
