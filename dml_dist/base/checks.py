"""Validates one rank's arguments, and describes them for the handshake."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, InputTypeError
from .autograd import Number, as_scalar
from .tensors import move_to
from .tuples import Indices, as_pairs

LabelsLike = Tensor | np.ndarray | Sequence[float]

# The handshake sends a label dtype as its index here. NO_LABELS stands for absent or empty labels.
LABEL_TYPES = (torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
NO_LABELS = -1


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InputTypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided:
        raise InputTypeError(f"{name} must be a dense tensor, not {value.layout}")


def require_positive_int(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
        raise InputError(f"{name} must be a positive integer, not {value!r}")


def check_number(name: str, value: object) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise InputError(f"{name} must have one element, but has shape {tuple(value.shape)}")
    elif not isinstance(value, int | float | np.number) or value != value:
        raise InputError(f"{name} must be a number or a tensor, not {value!r}")


def read_temperature(value: object, may_wait: bool) -> Number:
    """Returns `value` as a positive scalar.

    A tensor on a GPU is read only if `may_wait` allows a device sync. Otherwise a value that is not positive
    becomes NaN, and so does the loss.
    """
    if not isinstance(value, Tensor):
        if not isinstance(value, int | float | np.floating) or not value > 0:
            raise InputError(f"temperature must be a positive number or a tensor, not {value!r}")
        return float(value)
    check_number("temperature", value)
    if value.is_meta or not (value.is_cpu or may_wait):
        if value.is_floating_point():
            value = torch.add(value, value.detach().log(), alpha=0)
        return as_scalar(value)
    if value.item() <= 0:
        raise InputError(f"temperature must be positive, but is {value.item():g}")
    return as_scalar(value)


def require_matrix(name: str, tensor: Tensor) -> None:
    if tensor.ndim != 2:
        raise InputError(
            f"{name} must have 2 axes (rows, width), but has {tensor.ndim}: shape {tuple(tensor.shape)}"
        )


def require_axis_to_pad(name: str, tensor: Tensor) -> None:
    if tensor.ndim < 2:
        raise InputError(f"{name} is to be padded along axis 1, but has shape {tuple(tensor.shape)}")


def require_aligned(names: str, first: Tensor, second: Tensor) -> None:
    if first.shape != second.shape:
        raise InputError(
            f"{names} must be aligned row by row, but have shapes {tuple(first.shape)} and "
            f"{tuple(second.shape)}"
        )


def read_embeddings(name: str, value: Any) -> Tensor:
    require_tensor(name, value)
    if not value.is_floating_point():
        raise InputTypeError(f"{name} must have a floating-point dtype, not {value.dtype}")
    if value.ndim < 2:
        require_matrix(name, value)
    return value


def read_matrix(name: str, value: Any) -> Tensor:
    require_matrix(name, read_embeddings(name, value))
    return value


def read_labels(name: str, value: Any, rows_name: str, rows: Tensor) -> Tensor | None:
    """One label for each row, on the rows' device: int64, or the given floating-point type."""
    if value is None:
        return None
    labels = _one_per_row(name, value, rows_name, rows)
    if not labels.is_floating_point():
        return labels.long()
    if labels.isnan().any():
        raise InputError(f"{name} contains NaN")
    return labels


def read_mask(name: str, value: Any, rows: Tensor) -> Tensor:
    mask = _one_per_row(name, value, "embeddings", rows)
    if mask.dtype != torch.bool and len(mask):
        raise InputTypeError(f"{name} must be boolean (torch.bool), not {mask.dtype}")
    return mask.bool()


def whole_labels(labels: Tensor, user: str = "the queue") -> Tensor:
    if labels.is_floating_point() and (fractional := labels != labels.long()).any():
        raise InputError(f"{user} takes whole labels only, but labels has {labels[fractional][0].item()}")
    return labels.long()


def to_common_dtype(labels: Tensor, ref_labels: Tensor) -> tuple[Tensor, Tensor]:
    if labels.dtype == ref_labels.dtype:
        return labels, ref_labels
    return labels.double(), ref_labels.double()


def label_type(labels: Tensor | None) -> int:
    return NO_LABELS if labels is None or labels.shape[0] == 0 else LABEL_TYPES.index(labels.dtype)


def describe_tensor(name: str, tensor: Tensor, is_padded: bool = False) -> dict[str, object]:
    widths = ("any", *tensor.shape[2:]) if is_padded else tuple(tensor.shape[1:])
    return {
        f"{name} axes": tensor.ndim,
        f"{name} width": widths[0] if tensor.ndim == 2 else widths,
        f"{name} dtype": tensor.dtype,
        f"{name} device": tensor.device.type,
    }


def describe_presence(value: object) -> str:
    return "None" if value is None else "given"


def as_tensor(name: str, value: Any, device: torch.device) -> Tensor:
    try:
        if isinstance(value, list | tuple):
            value = [item.item() if isinstance(item, Tensor) else item for item in value]
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputTypeError(f"{name} must be a tensor, an array or a list of numbers: {error}") from error
    if isinstance(value, list) and tensor.is_floating_point() and tensor.ndim == 1:
        for item, stored in zip(value, tensor.tolist(), strict=True):
            if isinstance(item, int | np.integer) and int(item) != stored:
                raise InputError(
                    f"{name} has {item}, which no one dtype holds with the others: use int64 values"
                )
    if tensor.is_complex():
        raise InputTypeError(f"{name} must be real, not {tensor.dtype}")
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor if tensor.device == device else move_to(tensor, device)


def _one_per_row(name: str, value: Any, rows_name: str, rows: Tensor) -> Tensor:
    tensor = as_tensor(name, value, rows.device)
    if tensor.ndim != 1:
        raise InputError(f"{name} must have 1 axis, but has {tensor.ndim}: shape {tuple(tensor.shape)}")
    if tensor.shape[0] != rows.shape[0]:
        raise InputError(f"{name} has {len(tensor)} entries, but {rows_name} has {len(rows)} rows")
    return tensor


def read_indices(value: Any, device: torch.device) -> Indices:
    if not isinstance(value, tuple | list | Tensor | np.ndarray) or len(value) not in (3, 4):
        raise InputError("indices_tuple must be (anchors, positives, negatives) or (a1, p, a2, n)")
    parts = tuple(as_tensor("indices_tuple", part, device) for part in value)
    for part in parts:
        if part.numel() and (part.is_floating_point() or part.dtype == torch.bool):
            raise InputTypeError(f"indices_tuple must hold integers, not {part.dtype}")
    a1, p, a2, n = as_pairs(parts)
    if a1.shape != p.shape or a2.shape != n.shape or any(part.ndim != 1 for part in parts):
        shapes = [tuple(part.shape) for part in parts]
        raise InputError(f"indices_tuple must hold vectors of matching lengths, but has shapes {shapes}")
    return tuple(part.long() for part in parts)
