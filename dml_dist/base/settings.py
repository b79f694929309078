"""Describing the settings of a loss, so that the ranks can check that theirs are equal."""

import hashlib
import inspect
import zlib
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

# By the name that an error shows, such as "loss.distance.p". A value is a tensor or a plain Python value.
Settings = dict[str, object]


def flatten_settings(name: str, value: object, packages: tuple[str, ...] = ()) -> Settings:
    """Returns one entry for each number, flag, string and tensor in `value`.

    The settings of a module are the constructor arguments of those of its classes that come from `packages`.
    That leaves out statistics, and the attributes that a user has added.
    """
    if value is None or isinstance(value, bool | str | Tensor):
        return {name: value}
    if isinstance(value, int | float | np.integer | np.floating):
        return {name: float(value) if abs(float(value)) < 2**53 else value}  # so that 3 equals 3.0
    if isinstance(value, np.ndarray) and value.dtype != object:
        return {name: f"an array of shape {value.shape} with checksum {zlib.crc32(value.tobytes()):08x}"}

    summary = type(value).__name__
    members: dict[str, object] = {}
    if isinstance(value, Mapping | nn.ModuleDict):
        members = {f"{name}[{key!r}]": value[key] for key in sorted(value, key=repr)}
        summary = f"a dict of {len(value)}"
    elif isinstance(value, list | tuple | nn.ModuleList):
        members = {f"{name}[{index}]": item for index, item in enumerate(value)}
        summary = f"a sequence of {len(value)}"
    elif isinstance(value, nn.Module):
        arguments = constructor_arguments(cast(type, type(value)), packages)
        members = {f"{name}.{argument}": getattr(value, argument, None) for argument in arguments}
    elif isinstance(value, partial):
        bound = {f"args[{index}]": each for index, each in enumerate(value.args)}
        bound |= {f"keywords[{key!r}]": value.keywords[key] for key in sorted(value.keywords)}
        # A dict is a config, which may hold `local_rank`. It is left out, as a module's attributes are.
        members = {f"{name}.{key}": each for key, each in bound.items() if not isinstance(each, Mapping)}
        members[f"{name}.func"] = value.func
    elif inspect.isfunction(value) or inspect.ismethod(value):
        summary = f"{value.__qualname__} (line {value.__code__.co_firstlineno})"

    settings: Settings = {name: summary}
    for member_name, member in members.items():
        settings |= flatten_settings(member_name, member, packages)
    return settings


def without_tensor_values(settings: Settings) -> Settings:
    """Replaces each tensor by what is known of it without a device sync."""
    return {name: _layout(value) if isinstance(value, Tensor) else value for name, value in settings.items()}


def tensor_values(tensor: Tensor) -> object:
    """Returns the values of a small tensor, or the checksum of a large one. This syncs the device."""
    if tensor.layout != torch.strided:
        return _layout(tensor)
    values = tensor.detach().cpu()
    # pml casts some tensors to the embeddings' dtype, and only on the ranks that have terms.
    values = values.float() if values.is_floating_point() else values
    return str(values.numpy()) + f" ({checksum([values])})" if values.numel() <= 8 else checksum([values])


def checksum(tensors: Iterable[Tensor]) -> str:
    return f"checksum {fingerprint(tensors):08x}"


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """A CRC of the tensors' bytes. This syncs the device."""
    value = 0
    for tensor in tensors:
        for block in tensor.flatten().split(2**20) if tensor.numel() else ():
            value = zlib.crc32(block.cpu().contiguous().view(torch.uint8).numpy().data, value)
    return value


def sampled_fingerprint(matrix: Tensor) -> int:
    """A 48-bit hash of about 4,096 of its values, or 0 if those are all equal. This syncs the device."""
    values = matrix.detach().flatten()[:: matrix.numel() // 4096 | 1].cpu().double()
    if len(values.unique()) < 2 or not values.isfinite().all():
        return 0
    return int.from_bytes(hashlib.blake2b(values.contiguous().numpy().data, digest_size=6).digest(), "little")


def _layout(tensor: Tensor) -> str:
    gradient = f" that needs a gradient in {tensor.dtype}" if tensor.requires_grad else ""
    return f"a tensor of shape {tuple(tensor.shape)}{gradient}"


@cache
def constructor_arguments(kind: type, packages: tuple[str, ...]) -> list[str]:
    """The names of the constructor arguments of those of the class's bases that come from `packages`."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith(packages)]
    parameters = [each for base in bases for each in inspect.signature(base).parameters.values()]
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return sorted({each.name for each in named})
