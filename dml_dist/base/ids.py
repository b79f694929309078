"""Converts ids, which may be strings, to int64 values that are the same in every process and run."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, InputTypeError
from .tensors import move_to

Ids = Tensor | np.ndarray | Sequence[Any]
NO_ID = -(2**63)  # the values just above it stand for rows without an id


def id_number(name: str, value: Any) -> int:
    """A string is hashed to 64 bits: among a million of them, two collide with a chance of 3e-8."""
    if isinstance(value, str):
        digest = hashlib.blake2b(value.encode(errors="surrogatepass"), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)
    if isinstance(value, int | np.integer) and NO_ID < int(value) < 2**64:
        return (int(value) - NO_ID) % 2**64 + NO_ID
    if value is None:
        return NO_ID
    raise InputTypeError(f"{name} must hold 64-bit integers or strings, not {value!r}")


def read_ids(name: str, value: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """One id per row, flattened. None, for one id or for all, becomes NO_ID."""
    if value is None:
        return torch.full((math.prod(shape),), NO_ID, device=device)
    if isinstance(value, Tensor):
        if value.numel() and (value.is_floating_point() or value.is_complex()):
            raise InputTypeError(f"{name} must hold integers or strings, not {value.dtype}")
        ids = value.detach().long()
    else:
        listed = isinstance(value, list | tuple)
        value = [x.tolist() if isinstance(x, Tensor) else x for x in value] if listed else value
        items = np.array(value, object)
        numbers = np.array([id_number(name, x) for x in items.flat], np.int64)
        ids = torch.from_numpy(numbers.reshape(items.shape))
    if ids.shape != shape and (ids.numel() or 0 not in shape):
        raise InputError(f"{name} has shape {tuple(ids.shape)}, but there are {tuple(shape)} rows")
    return move_to(ids.flatten(), device)


def id_bytes(ids: Ids, rows: int) -> Tensor:
    """(rows, longest) in uint8: the UTF-8 of each string id, padded with zeros. Other ids are all zeros."""
    encoded = (
        []
        if isinstance(ids, Tensor)
        else [each.encode(errors="surrogatepass") if isinstance(each, str) else b"" for each in ids]
    )
    if not any(encoded):
        return torch.empty(rows, 0, dtype=torch.uint8, device="cpu")
    return torch.from_numpy(np.array(encoded).view(np.uint8).reshape(rows, -1))
