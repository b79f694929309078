"""One rank's references, and their exact scores with a block of queries. No collectives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.checks import describe_tensor, read_matrix
from ..base.chunked import chunk_budget
from ..base.ids import NO_ID
from ..base.tensors import split_range
from ..errors import InputError
from .exact_scores import Metric

Rows = Tensor | np.ndarray


class QueryBlock(NamedTuple):
    rows: Tensor
    keys: Tensor  # see `is_excluded`

    def part(self, chosen: slice | Tensor) -> "QueryBlock":
        return QueryBlock(self.rows[chosen], self.keys[chosen])


def read_rows(name: str, value: Any, must_match: dict[str, object]) -> Tensor:
    """`value` without a gradient. Its description is added to `must_match`."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        value = torch.from_numpy(value if min(value.strides, default=0) >= 0 else value.copy())
    rows = read_matrix(name, value).detach()
    must_match |= describe_tensor(name, rows)
    if rows.numel() and not all(bound.isfinite() for bound in (rows.amin(), rows.amax())):
        raise InputError(f"{name} has a non-finite row")
    return rows.cpu() if rows.is_mps else rows  # which has no float64


def require_same_width(names: Sequence[str], queries: Tensor, references: Tensor) -> None:
    if queries.shape[1] != references.shape[1]:
        raise InputError(f"{names[1]} has width {references.shape[1]}, but {names[0]} {queries.shape[1]}")


def is_excluded(keys: Tensor, ref_keys: Tensor) -> Tensor:
    """(queries, rules) and (queries or 1, references, rules) -> (queries, references).

    An exclusion rule gives each row an integer key, such as its id. A reference is excluded for a query if
    their keys are equal under any rule.
    """
    excluded = keys.new_zeros(len(keys), ref_keys.shape[1], dtype=torch.bool)
    for key, ref_key in zip(keys.unbind(1), ref_keys.unbind(2), strict=True):
        excluded |= key[:, None] == ref_key
    return excluded


def no_keys(rows: int, device: torch.device) -> Tensor:
    return torch.empty(rows, 0, dtype=torch.int64, device=device)


def query_id_keys(ids: Tensor) -> Tensor:
    """A query without an id must not exclude the references without one."""
    return ids.where(ids != NO_ID, NO_ID + 1)


@dataclass
class Corpus:
    rows: Tensor  # in any floating-point dtype and layout. They are never copied whole
    keys: Tensor
    # Each reference's index among all ranks' references, ascending. An int n means n, n + 1, n + 2, ...
    indices: Tensor | int
    metric: Metric
    kept: Tensor | None = None  # the indices of the rows to use, or None for all

    def __len__(self) -> int:
        return len(self.rows if self.kept is None else self.kept)

    def global_indices(self, positions: Tensor) -> Tensor:
        if isinstance(self.indices, int):
            return positions + self.indices
        return self.indices[positions] if len(self) else positions

    def local_positions(self, indices: Tensor) -> Tensor:
        """The inverse of `global_indices`, with -1 for the references of other ranks."""
        if isinstance(self.indices, int):
            positions = indices - self.indices
        else:
            positions = torch.searchsorted(self.indices, indices.contiguous())
        positions = positions.clamp(0, len(self) - 1)
        return positions.where(self.global_indices(positions) == indices, -1)

    def take(self, indices: slice | Tensor) -> Tensor:
        indices = indices if self.kept is None else self.kept[indices]
        if isinstance(indices, slice):
            return self.rows[indices]
        return self.rows.index_select(0, indices.flatten()).unflatten(0, indices.shape)

    def scores_at(self, queries: QueryBlock, indices: Tensor) -> Tensor:
        """(queries, n): each query's exact scores with its n `indices`, or -inf where excluded."""
        scores = torch.empty(indices.shape, dtype=self.metric.dtype, device=indices.device)
        pairs = max(1, chunk_budget(self.rows) // 4 // max(1, self.rows.shape[1]))
        for rows in split_range(len(indices), max(1, pairs // indices.shape[1])):
            prepared = self.metric.prepare(queries.rows[rows])
            for columns in split_range(indices.shape[1], pairs):
                references = self.metric.prepare(self.take(indices[rows, columns]))
                scores[rows, columns] = self.metric.per_query(prepared, references)
        return self._mask_excluded(scores, queries.keys, self.keys[indices])

    def tiles(
        self, queries: QueryBlock, is_needed: Callable[[slice, slice], bool] = lambda *_: True
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """All the exact scores, as (rows, columns, tile), with the columns in ascending order."""
        budget = chunk_budget(self.rows) // 2
        for columns in split_range(len(self), max(1, budget // max(64, self.rows.shape[1]))):
            references = self.metric.prepare(self.take(columns))
            for rows in split_range(len(queries.rows), max(1, budget // len(references.values))):
                if is_needed(rows, columns):
                    scores = self.metric.matrix(self.metric.prepare(queries.rows[rows]), references)
                    keys = queries.keys[rows], self.keys[None, columns]
                    yield rows, columns, self._mask_excluded(scores, *keys)

    def _mask_excluded(self, scores: Tensor, keys: Tensor, ref_keys: Tensor) -> Tensor:
        return scores.masked_fill_(is_excluded(keys, ref_keys), -torch.inf) if keys.shape[1] else scores
