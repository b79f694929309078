"""Checking a saved queue before anything of it is loaded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from ..sharding.spec import COLLECT
from ..sharding.state_tensor import ShardedStateTensor
from .storage import FORMAT_VERSION, QueueStorage


def check_saved_queue(
    storage: QueueStorage, state: dict[str, Any], keys: Mapping[str, str], position_key: str
) -> None:
    """Raises unless `state` has all of a queue that fits `storage`, or none. `keys` are its columns'."""
    missing = [key for key in (*keys.values(), position_key) if key not in state]
    if len(missing) > len(keys):
        return
    if position_key in state:
        _check_position(state[position_key])
    if missing:
        raise CheckpointError(f"the saved queue is incomplete: it lacks {', '.join(missing)}")
    size = storage.memory_size
    for name, column in storage.columns.items():
        saved = state[keys[name]]
        if not isinstance(saved, Tensor):
            raise CheckpointError(f"the saved queue is only one rank's part of a sharded one. {COLLECT}")
        if saved.shape != (size, *column.shape[1:]):
            raise CheckpointError(
                f"the saved queue has {name} of shape {tuple(saved.shape)}, but this one has "
                f"memory_size={size} and {name} of shape {(size, *column.shape[1:])}"
            )
        if saved.is_floating_point() and not column.is_floating_point() and (saved != saved.long()).any():
            raise CheckpointError(f"the saved queue has {name} that are not whole numbers")
    _, position, filled = state[position_key].tolist()
    if not 0 <= position < size or filled not in (position, size):
        raise CheckpointError(
            f"the saved queue is at slot {position} with {filled} rows written, which a queue of {size} "
            "rows cannot be"
        )


def _check_position(position: object) -> None:
    if not isinstance(position, Tensor) or position.ndim != 1 or len(position) == 0:
        raise CheckpointError(f"the saved queue's position is not a vector: {position!r}")
    if position[0] != FORMAT_VERSION:
        raise CheckpointError(
            f"the saved queue has format version {int(position[0])}, but this dml_dist reads version "
            f"{FORMAT_VERSION}; a newer version needs a newer dml_dist"
        )
    if len(position) != 3 or position.dtype != torch.int64:
        raise CheckpointError(f"the saved queue's position must be 3 int64 values, not {position!r}")


def check_shapes(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Raise if a parameter or buffer does not fit. torch would load the other entries first."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        saved = state.get(prefix + name)
        if saved is None or nn.parameter.is_lazy(tensor):
            continue
        if isinstance(saved, dict | ShardedStateTensor):
            raise CheckpointError(f"{prefix}{name} is only one rank's part of a sharded tensor. {COLLECT}")
        is_scalar = tensor.ndim == 0 and saved.shape == (1,)  # torch loads such a vector into a scalar
        if saved.shape != tensor.shape and not is_scalar:
            shapes = f"saved as {tuple(saved.shape)}, but {tuple(tensor.shape)} here"
            raise CheckpointError(f"size mismatch for {prefix}{name}: {shapes}")
