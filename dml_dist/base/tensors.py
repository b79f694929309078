"""Small operations on a tensor's device, precision and rows."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def move_to(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor` on `device`. The copy is asynchronous, except to MPS, which could read the source too late."""
    return tensor.to(device, dtype, non_blocking=tensor.is_cpu and device.type != "mps")


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of an accelerator's matrix products under autocast. A CPU's stay in float32."""
    is_on = device.type != "cpu" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def predates_ampere(device: torch.device) -> bool:
    """Whether it is a CUDA device without bfloat16 products, as the T4 and the V100 are."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0)


def widen_dtype(dtype: torch.dtype) -> torch.dtype:
    """float32 for half precision; any other dtype as it is."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def local_slice(counts: Sequence[int], rank: int) -> slice:
    start = sum(counts[:rank])
    return slice(start, start + counts[rank])


def even_share(length: int, rank: int, ranks: int) -> slice:
    """A rank's consecutive part of `length` rows, as `tensor_split` divides them."""
    least, more = divmod(length, ranks)
    start = rank * least + min(rank, more)
    return slice(start, start + least + (rank < more))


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
