"""A stand-in for `ref_labels` that hides each anchor's own copy from a user's miner.

It supports only the operations that build masks of positives and negatives. If a miner does more with the
labels, or never derives both masks from them, it has to be called anchor by anchor instead.
"""

from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Names of torch functions, without leading and trailing underscores, that invert or keep a mask.
INVERTING = {"invert", "logical_not", "bitwise_not", "xor", "rsub", "eq"}
KEEPING = {"and", "or", "logical_and", "logical_or", "bool", "byte", "float", "long", "int", "to", "clone"}


class MaskingLabels:
    """Acts as a row of labels. `was_understood` becomes True once the miner derives both masks from it."""

    def __init__(self, labels: Tensor, self_index: Tensor) -> None:
        self._labels = labels
        self._self_index = self_index
        self.was_understood = False
        self.shape = labels.shape
        self.size = labels.size
        self.ndim = 1
        self.device = labels.device
        self.dtype = labels.dtype

    def __len__(self) -> int:
        return len(self._labels)

    def unsqueeze(self, dim: int) -> "MaskingLabels":
        return self._as_row(self._labels.unsqueeze(dim))

    def view(self, *shape: Any) -> "MaskingLabels":
        return self._as_row(self._labels.view(*shape))

    def __getitem__(self, index: Any) -> "MaskingLabels":
        if index is not None and not (isinstance(index, tuple) and index == (None, slice(None))):
            raise TypeError("only a row of all the labels is supported")
        return self

    def __eq__(self, column: Any) -> Any:
        return self._compared(torch.eq, column)

    def __ne__(self, column: Any) -> Any:
        self.was_understood = True
        return self._compared(torch.ne, column)

    reshape = view
    eq = __eq__
    ne = __ne__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := _name(function)) not in ("eq", "ne") or kwargs:
            raise TypeError("these labels can only be compared")
        labels, column = args if isinstance(args[0], cls) else args[::-1]
        return getattr(labels, name)(column)

    def with_self_pairs(self, mask: Tensor, value: bool) -> Tensor:
        return mask.scatter(1, self._self_index[:, None].to(mask.device), value)

    def _as_row(self, shaped: Tensor) -> "MaskingLabels":
        return self[None if shaped.shape == (1, len(self)) else ...]

    def _compared(self, compare: Any, column: Any) -> "_Mask":
        if getattr(column, "shape", None) != (len(self._self_index), 1):
            raise TypeError("only a column of all the anchors' labels is supported")
        return _Mask(self, compare(column, self._labels))


class _Mask:
    """A mask that leaves out the own copies, and so does its inverse. `masked_fill` with it fills them too.

    In any other use it acts as a plain tensor.
    """

    def __init__(self, labels: MaskingLabels, mask: Tensor) -> None:
        self._labels = labels
        self._mask = labels.with_self_pairs(mask, False)

    def __getattr__(self, name: str) -> Any:
        result = getattr(self._mask, name)
        return partial(self._call_method, name) if callable(result) else result

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(getattr(Tensor, name), self, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls._call(function, *args, **(kwargs or {}))

    @classmethod
    def _call(cls, function: Any, /, *given: Any, **named: Any) -> Any:
        first = next(each for each in tree_leaves((given, named)) if isinstance(each, cls))
        name = _name(function)
        labels = first._labels
        index = _position_of_fill_mask(function, given)
        args, kwargs = tree_map_only(cls, lambda mask: mask._mask, (list(given), named))
        if index is not None:
            args[index] = labels.with_self_pairs(args[index], True)
        labels.was_understood |= index is not None or name in INVERTING
        result = function(*args, **kwargs)
        is_mask = name in INVERTING | KEEPING and result.shape == first._mask.shape
        return cls(labels, result) if is_mask else result


for _operator in ("invert", "xor", "and", "or", "eq", "ne", "mul", "rmul", "rsub", "getitem"):
    setattr(_Mask, f"__{_operator}__", partialmethod(_Mask._call_method, f"__{_operator}__"))


def _name(function: Any) -> str:
    return function.__name__.strip("_")


def _position_of_fill_mask(function: Any, args: Any) -> int | None:
    """The position of the mask in `args`, if the call fills the masked entries with one number."""
    if len(args) != 3 or (function is not torch.where and _name(function) not in ("masked_fill", "setitem")):
        return None
    index = 0 if function is torch.where else 1
    return index if isinstance(args[index], _Mask) and getattr(args[index + 1], "ndim", 0) == 0 else None
