"""Saving and replaying the state of torch's, NumPy's and Python's random generators."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class RandomState(NamedTuple):
    of_torch: dict[torch.device, Tensor]
    of_numpy: Any
    of_python: Any


def current_state(devices: Iterable[torch.device]) -> RandomState:
    states = {torch.device("cpu"): torch.get_rng_state()}
    for device in devices:
        if device not in states:
            states[device] = torch.get_device_module(device).get_rng_state(device)
    return RandomState(states, np.random.get_state(), random.getstate())


def has_drawn_since(state: RandomState) -> bool:
    now = current_state(state.of_torch)
    same_torch = all(torch.equal(now.of_torch[device], then) for device, then in state.of_torch.items())
    same_numpy = all(map(np.array_equal, now.of_numpy, state.of_numpy))
    return not (same_torch and same_numpy and now.of_python == state.of_python)


def restore_rng(state: RandomState) -> None:
    for device, value in state.of_torch.items():
        if device.type == "cpu":
            torch.set_rng_state(value)
        else:
            torch.get_device_module(device).set_rng_state(value, device)
    np.random.set_state(state.of_numpy)
    random.setstate(state.of_python)


def seed_rng(seed: int, device: torch.device) -> None:
    """Seeds the generators that `current_state([device])` saves."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":  # torch.manual_seed would seed the other GPUs too, and they are not restored
        module = torch.get_device_module(device)  # one from outside torch need only have manual_seed_all
        seed_device = module.manual_seed if hasattr(module, "manual_seed") else module.manual_seed_all
        with torch.accelerator.device_index(device.index):
            seed_device(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def replay_rng(state: RandomState) -> Iterator[None]:
    """Draw from `state` in the body, and leave the generators as they were."""
    before = current_state(state.of_torch)
    restore_rng(state)
    try:
        yield
    finally:
        restore_rng(before)


@contextmanager
def per_rank_rng(stream: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators from `stream` too, so that ranks with the same seed draw different numbers.

    Afterwards the generators are as before, or one draw further if the body drew any.
    """
    before = current_state([device])
    seed = (int(torch.randint(2**32, (), device="cpu")) + stream) % 2**32
    advanced = current_state([device])
    seed_rng(seed, device)
    seeded = current_state([device])
    try:
        yield
    finally:
        restore_rng(advanced if has_drawn_since(seeded) else before)
