"""Small helpers for slicing and padding rows."""

from collections.abc import Sequence

import torch
from torch import Tensor


def local_slice(counts: Sequence[int], rank: int) -> slice:
    start = sum(counts[:rank])
    return slice(start, start + counts[rank])


def narrow_rows(values: Tensor, span: slice) -> Tensor:
    """`values[span]`, without the cost of a view where that is all of them."""
    return values if span.stop - span.start == values.shape[0] else values[span]


def pad_to(tensor: Tensor, length: int) -> Tensor:
    """`tensor`, with zeros at the end of axis 1 up to `length`."""
    missing = length - tensor.shape[1]
    if missing <= 0:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(len(tensor), missing, *tensor.shape[2:])], dim=1)


def split_range(length: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, length)) for first in range(0, length, step)]
