"""Shares rank 0's random state, so that all ranks make one draw for the global batch."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from ..base.random_state import RandomState, current_state, replay_rng
from .communicator import Communicator


def shared_rng(comm: Communicator) -> AbstractContextManager[None]:
    """A context in which every rank draws what rank 0 draws. Only rank 0's generators advance.

    Collectives: one broadcast, when this is called.
    """
    if comm.size == 1:
        return nullcontext()
    local = current_state([comm.device])
    (version, words, _), (kind, keys, *cursor) = local.of_python, local.of_numpy
    numbers = torch.from_numpy(np.concatenate([words, keys, cursor], dtype=np.float64))
    parts = [numbers.view(torch.uint8), *local.of_torch.values()]
    numbers, *states = comm.broadcast(torch.cat(parts)).split([len(part) for part in parts])
    if comm.rank == 0:
        return nullcontext()
    *whole, gaussian = numbers.view(torch.float64).tolist()
    *whole, position, has_gaussian = map(int, whole)
    of_torch = {device: state.clone() for device, state in zip(local.of_torch, states, strict=True)}
    of_numpy = kind, whole[len(words) :], position, has_gaussian, gaussian
    return replay_rng(RandomState(of_torch, of_numpy, (version, tuple(whole[: len(words)]), None)))
