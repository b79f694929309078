"""Labels that hide each anchor's own copy from a miner whose insides are unknown.

They offer just what it takes to make masks of positives and negatives, as pml's helpers do. A miner that
wants more of them fails, or never asks for the negatives, and must then be called anchor by anchor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class HidingLabels:
    """Stands in for `ref_labels`. `was_understood` tells whether both masks were made through it."""

    def __init__(self, labels: Tensor, own: Tensor) -> None:
        self._labels, self._own, self.was_understood = labels, own, False
        self.shape, self.size, self.ndim = labels.shape, labels.size, 1
        self.device, self.dtype = labels.device, labels.dtype

    def __len__(self) -> int:
        return len(self._labels)

    def unsqueeze(self, dim: int) -> "HidingLabels":
        return self[None if dim == 0 else ...]

    def __getitem__(self, index: object) -> "HidingLabels":
        if index is not None and not (isinstance(index, tuple) and index == (None, slice(None))):
            raise TypeError("only a row of all the labels can hide a cell")
        return self

    def __eq__(self, column: Any) -> Any:
        return _Matches(self._mask(torch.eq, column), lambda: self != column)

    def __ne__(self, column: Any) -> Any:
        self.was_understood = True
        return self._mask(torch.ne, column)

    def _mask(self, compare: Any, column: Tensor) -> Tensor:
        if column.shape != (len(self._own), 1):
            raise TypeError("only a column of all the anchors' labels can hide a cell")
        return compare(column, self._labels).scatter_(1, self._own[:, None], False)


class _Matches:
    """A mask whose complement lacks the hidden cells too. In any other use it is a plain tensor."""

    def __init__(self, mask: Tensor, complement: Any) -> None:
        self._mask, self._complement = mask, complement

    def byte(self) -> "_Matches":
        return _Matches(self._mask.byte(), lambda: self._complement().byte())

    def __invert__(self) -> Tensor:
        return self._complement()

    def __xor__(self, one: int) -> Tensor:
        return self._complement() if one == 1 else self._mask ^ one

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mask, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda matches: matches._mask, (args, kwargs or {}))
        return function(*args, **kwargs)
