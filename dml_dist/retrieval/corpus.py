"""One rank's references, and their exact scores with a block of queries. No collectives.

How a float32 matmul rounds a score depends on its position in the matrix. Duplicates would then be ordered by
chance, and differently on another number of ranks. So an exact score is computed in float64, then rounded.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..base.chunked import chunk_budget
from ..base.slices import split_range

MIN_NORM = 1e-12  # as in torch's `normalize`
SPARE_BITS = 16  # of a float64 score's mantissa, which are rounded away


class QueryBlock(NamedTuple):
    rows: Tensor
    keys: Tensor  # see `is_excluded`

    def part(self, chosen: slice | Tensor) -> "QueryBlock":
        return QueryBlock(self.rows[chosen], self.keys[chosen])


def is_excluded(keys: Tensor, ref_keys: Tensor) -> Tensor:
    """(queries, rules, 2) and (queries or 1, references, rules, 2) -> (queries, references).

    An exclusion rule gives each row a key of two integers, such as its label and camera. A reference is
    excluded for a query if their keys are equal under any rule.
    """
    return (keys[:, None] == ref_keys).all(3).any(2)


@dataclass
class Corpus:
    rows: Tensor  # in any floating-point dtype and layout. They are never copied whole
    keys: Tensor
    first: int  # the number of references on earlier ranks
    normalize: bool
    dtype: torch.dtype  # of the scores: float32 or float64
    kept: Tensor | None = None  # the indices of the rows to use, or None for all

    def __len__(self) -> int:
        return len(self.rows if self.kept is None else self.kept)

    def take(self, indices: slice | Tensor) -> Tensor:
        indices = indices if self.kept is None else self.kept[indices]
        if isinstance(indices, slice):
            return self.rows[indices]
        return self.rows.index_select(0, indices.flatten()).unflatten(0, indices.shape)

    def scores_at(self, queries: QueryBlock, indices: Tensor) -> Tensor:
        """(queries, n): each query's exact scores with its n `indices`, or -inf where excluded."""
        scores = torch.empty(indices.shape, dtype=self.dtype, device=indices.device)
        pairs = max(1, chunk_budget(self.rows) // 4 // max(1, self.rows.shape[1]))
        for rows in split_range(len(indices), max(1, pairs // indices.shape[1])):
            local = queries.rows[rows].double()
            for columns in split_range(indices.shape[1], pairs):
                others = self.take(indices[rows, columns]).double()
                products = (others @ local[:, :, None])[:, :, 0]
                scores[rows, columns] = self._rounded(products, local, self._norms(others))
        return self._mask_excluded(scores, queries.keys, self.keys[indices])

    def tiles(self, queries: QueryBlock) -> Iterator[tuple[slice, slice, Tensor]]:
        """All the exact scores, as (rows, columns, tile), with the columns in ascending order."""
        budget = chunk_budget(self.rows) // 2
        for columns in split_range(len(self), max(1, budget // max(64, self.rows.shape[1]))):
            others = self.take(columns).double()
            norms = self._norms(others)
            for rows in split_range(len(queries.rows), max(1, budget // len(others))):
                local = queries.rows[rows].double()
                scores = self._rounded(local @ others.T, local, norms)
                self._mask_excluded(scores, queries.keys[rows], self.keys[None, columns])
                yield rows, columns, scores

    def _norms(self, rows: Tensor) -> Tensor | None:
        return vector_norm(rows, dim=-1).clamp_(min=MIN_NORM) if self.normalize else None

    def _rounded(self, products: Tensor, queries: Tensor, ref_norms: Tensor | None) -> Tensor:
        """Normalises after the product, which is then exact for integer-valued rows."""
        if (norms := self._norms(queries)) is not None and ref_norms is not None:
            products = products.div_(ref_norms).div_(norms[:, None])
        if self.dtype == torch.float32:
            return products.float()
        bits = products.contiguous().view(torch.int64)
        return bits.add_(2 ** (SPARE_BITS - 1)).bitwise_and_(-(2**SPARE_BITS)).view(torch.float64)

    def _mask_excluded(self, scores: Tensor, keys: Tensor, ref_keys: Tensor) -> Tensor:
        return scores.masked_fill_(is_excluded(keys, ref_keys), -torch.inf) if keys.shape[1] else scores
