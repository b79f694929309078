"""Saving and replaying torch's random state on the CPU and on accelerators."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

RandomState = dict[torch.device, Tensor]


def current_state(devices: Iterable[torch.device]) -> RandomState:
    state = {torch.device("cpu"): torch.get_rng_state()}
    for device in devices:
        if device not in state:
            state[device] = torch.get_device_module(device).get_rng_state(device)
    return state


@contextmanager
def replaying(state: RandomState) -> Iterator[None]:
    """Draw from `state` in the body, and leave the generators as they were."""
    before = current_state(state)
    _restore(state)
    try:
        yield
    finally:
        _restore(before)


def _restore(state: RandomState) -> None:
    for device, value in state.items():
        if device.type == "cpu":
            torch.set_rng_state(value)
        else:
            torch.get_device_module(device).set_rng_state(value, device)
