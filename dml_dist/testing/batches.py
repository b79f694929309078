"""Deals the rows of a global batch to the ranks, unevenly and in float64."""

import copy
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..comm.groups import rank_and_size


def local_batch(batch: Any) -> Any:
    """This rank's share of each tensor and array in `batch`, and of each list with one entry per row."""
    row_counts = {len(value) for value in _values(batch) if has_rows(value)}

    def share(value: Any) -> Any:
        if isinstance(value, MutableMapping):  # such as a tokenizer's output, which pytree does not open
            mapping = copy.copy(value)
            mapping.update({name: tree_map(share, each, is_leaf=_is_list) for name, each in value.items()})
            return mapping
        has_entry_per_row = _is_list(value) and (len(value) in row_counts or not row_counts)
        return to_float64(value[_own_rows(len(value))] if has_rows(value) or has_entry_per_row else value)

    return tree_map(share, batch, is_leaf=_is_list)


def has_rows(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def to_float64(value: Any) -> Any:
    """A copy of a tensor or array, in float64 if it holds floats. Any other value stays as it is."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", torch.float64 if value.is_floating_point() else None, copy=True)
    if isinstance(value, np.ndarray):
        return value.astype(np.float64 if value.dtype.kind == "f" else value.dtype)
    return value


def _values(tree: Any) -> list[Any]:
    values = []
    for leaf in tree_leaves(tree):
        values += _values(dict(leaf)) if isinstance(leaf, MutableMapping) else [leaf]
    return values


def _is_list(value: object) -> bool:
    """Whether it is a list or tuple of plain values, such as labels. One that holds tensors is opened."""
    return type(value) in (list, tuple) and not any(map(has_rows, _values(value)))


def _own_rows(length: int) -> slice:
    """Each rank gets one row if there are enough, and later ranks get more of the rest."""
    rank, size = rank_and_size()
    least = min(1, length // size)
    rest = length - least * size
    return slice(*(least * r + rest * r * (r + 1) // (size * (size + 1)) for r in (rank, rank + 1)))
