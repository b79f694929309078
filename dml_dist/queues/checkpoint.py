"""Checking a saved queue, and converting pml's, before anything is loaded."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.cuts import COLLECT
from ..errors import CheckpointError
from .ring import FORMAT_VERSION, Ring


class Keys(NamedTuple):
    """Where the parts of one queue stand in a state dict."""

    rows: str
    labels: str
    position: str


def own_keys(prefix: str) -> Keys:
    return Keys(*(f"{prefix}queue.{part}_extra_state" for part in ("rows.", "labels.", "")))


def prepare_own_queue(ring: Ring, state: dict[str, Any], prefix: str) -> None:
    keys = own_keys(prefix)
    from_pml = f"{prefix}embedding_memory" in state and keys.rows not in state
    if from_pml:
        for theirs, ours in (("embedding_memory", keys.rows), ("label_memory", keys.labels)):
            if prefix + theirs in state:
                state[ours] = state.pop(prefix + theirs)
    prepare_queue(ring, state, keys, may_be_pml=from_pml)


def prepare_queue(ring: Ring, state: dict[str, Any], keys: Keys, *, may_be_pml: bool) -> None:
    """Raise unless `state` holds all of a queue that fits `ring`, or none of one. Add a missing position."""
    missing = [key for key in keys if key not in state]
    if len(missing) == len(keys):
        return
    if keys.position in state:
        _check_version(state[keys.position])
    if missing and not (may_be_pml and missing == [keys.position]):
        raise CheckpointError(f"the saved queue is incomplete: it lacks {', '.join(missing)}")

    rows, labels = state[keys.rows], state[keys.labels]
    if not isinstance(rows, Tensor) or not isinstance(labels, Tensor):
        raise CheckpointError(f"the saved queue is only one rank's part of a sharded one. {COLLECT}")
    if rows.shape != (ring.size, ring.width) or labels.shape != (ring.size,):
        raise CheckpointError(
            f"the saved queue has rows of shape {tuple(rows.shape)} and {len(labels)} labels, but this one "
            f"has memory_size={ring.size} and embedding_size={ring.width}"
        )
    if labels.is_floating_point() and (labels != labels.long()).any():
        raise CheckpointError("the saved queue has labels that are not whole numbers")
    if missing:
        state[keys.position] = _infer_position(rows)
    _, position, filled = state[keys.position].tolist()
    if not 0 <= position < ring.size or filled not in (position, ring.size):
        raise CheckpointError(
            f"the saved queue is at slot {position} with {filled} rows written, which a queue of "
            f"{ring.size} rows cannot be"
        )


def _check_version(position: object) -> None:
    if not isinstance(position, Tensor) or position.ndim != 1 or len(position) == 0:
        raise CheckpointError(f"the saved queue's position is not a vector: {position!r}")
    if position[0] != FORMAT_VERSION:
        raise CheckpointError(
            f"the saved queue has format version {int(position[0])}, but this dml_dist reads version "
            f"{FORMAT_VERSION}; a newer version needs a newer dml_dist"
        )
    if len(position) != 3 or position.dtype != torch.int64:
        raise CheckpointError(f"the saved queue's position must be 3 int64 values, not {position!r}")


def _infer_position(rows: Tensor) -> Tensor:
    """pml fills its queue from slot 0, so the rows after the last non-zero one were never written."""
    written = rows.any(dim=1).nonzero()
    filled = int(written[-1]) + 1 if len(written) else 0
    if filled == len(rows):
        warnings.warn(
            "This pml checkpoint holds a full queue but not its position, so writing resumes at slot 0 "
            "and the rows are not replaced oldest first until the queue has turned over once.",
            stacklevel=2,
        )
    return torch.tensor([FORMAT_VERSION, filled % len(rows), filled])


def check_shapes(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """torch would load all the other entries before it raised."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        saved = state.get(prefix + name)
        if saved is None or nn.parameter.is_lazy(tensor):
            continue
        if type(saved) not in (Tensor, nn.Parameter) and (isinstance(saved, dict) or hasattr(saved, "cut")):
            raise CheckpointError(f"{prefix}{name} is only one rank's part of a sharded tensor. {COLLECT}")
        if saved.shape != tensor.shape and (
            tensor.ndim or saved.shape != (1,)
        ):  # torch takes that for a scalar
            shapes = f"saved as {tuple(saved.shape)}, but {tuple(tensor.shape)} here"
            raise CheckpointError(f"size mismatch for {prefix}{name}: {shapes}")
