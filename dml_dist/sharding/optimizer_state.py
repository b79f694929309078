"""Keeps an optimizer's state for sharded class weights sharded too.

A checkpoint would mistake the ranks' states for replicas, and save only one. So each such tensor is tagged
with its ShardSpec, and appears in the optimizer's state dict as a ShardedStateTensor.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..base.settings import sampled_fingerprint
from .state_tensor import (
    SHARD_SPEC,
    TORCH_STATE_DICT,
    for_state_dict,
    group_of,
    is_shard,
    local_part,
    locals_of_caller,
    tag_with_spec,
    unpack_state,
)

# For each shard, a fingerprint of its gradient in its optimizer's first step.
first_gradients = WeakIdKeyDictionary()
_stepped: WeakSet[Optimizer] = WeakSet()


@cache
def watch_optimizers() -> None:
    """Installs global hooks that fit an optimizer's state to its shards, from its first step on."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def fit_optimizers_being_saved() -> None:
    """Fits those of a running `get_state_dict`. It takes a step first, but not if there is state already."""
    caller = locals_of_caller(TORCH_STATE_DICT, "get_state_dict")
    for optimizer in () if caller is None else caller["optimizers"]:
        _fit(optimizer)


def fit_stepped_optimizers() -> None:
    """For a weight that has just been sharded, maybe within a step: Lightning's forward runs in a closure."""
    for optimizer in _stepped:
        _fit(optimizer)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    _stepped.add(optimizer)
    _fit(optimizer)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    _fit(optimizer)
    for _number, weight in _sharded(optimizer):
        if weight.grad is not None and not first_gradients.get(weight):
            first_gradients[weight] = sampled_fingerprint(weight.grad)


def _sharded(optimizer: Optimizer) -> Iterator[tuple[int, nn.Parameter]]:
    weights = (weight for group in vars(optimizer).get("param_groups", ()) for weight in group["params"])
    return ((number, weight) for number, weight in enumerate(weights) if is_shard(weight))


def _fit(optimizer: Optimizer, *_: object) -> None:
    """Slices full-size optimizer state, such as Adam's moments, down to this rank's classes."""
    for _number, weight in _sharded(optimizer):
        if SHARD_SPEC not in vars(optimizer):
            vars(optimizer)[SHARD_SPEC] = optimizer.register_state_dict_post_hook(_mark_saved_state)
            optimizer.register_load_state_dict_pre_hook(_slice_before_load)
            optimizer.register_load_state_dict_post_hook(_fit)
        state = optimizer.state.get(weight, {})
        state |= _local_state(state, weight)
        for value in state.values():
            if _has_a_value_for_each_column(value, weight):
                tag_with_spec(value, getattr(weight, SHARD_SPEC))


def _slice_before_load(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """The optimizer would otherwise copy the full-size state to the device first."""
    keys = dict(enumerate(key for group in saved["param_groups"] for key in group["params"]))
    states = dict(saved["state"])
    for number, weight in _sharded(optimizer):
        if (key := keys.get(number)) in states:
            states[key] = _local_state(states[key], weight)
    return saved | {"state": states}


def _local_state(state: dict[str, Any], weight: Tensor) -> dict[str, Any]:
    spec, local = getattr(weight, SHARD_SPEC), dict(state)
    for name, value in state.items():
        is_whole = isinstance(value, Tensor) and value.shape[1:] == (spec.length,)
        if is_whole or unpack_state(value)[0] is not None:
            local[name] = local_part(spec, value, f"the optimizer's {name}")
    return local


def _mark_saved_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for number, weight in _sharded(optimizer):
        if number in saved["state"]:
            # Copy it, since it is the optimizer's live dict.
            state = saved["state"][number] = dict(saved["state"][number])
            for name, value in state.items():
                spec, local = unpack_state(value)
                if spec is not None or _has_a_value_for_each_column(value, weight):
                    group = group_of(weight)
                    state[name] = for_state_dict(local.detach(), spec or getattr(weight, SHARD_SPEC), group)


def _has_a_value_for_each_column(value: object, weight: Tensor) -> bool:
    return type(value) is Tensor and value.shape[1:] == weight.shape[1:]
