"""One random draw for the global batch."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from ..base.random_state import RandomState, current_state, replaying
from .communicator import Channel


def first_ranks_draw(channel: Channel) -> AbstractContextManager[None]:
    """A context in which every rank draws what rank 0 draws. Only rank 0's generators advance.

    Collectives: one broadcast, when this is called.
    """
    if channel.size == 1:
        return nullcontext()
    own = current_state([channel.device])
    (version, words, _), (kind, keys, *cursor) = own.of_python, own.of_numpy
    numbers = torch.from_numpy(np.concatenate([words, keys, cursor], dtype=np.float64))
    parts = [numbers.view(torch.uint8), *own.of_torch.values()]
    numbers, *states = channel.broadcast(torch.cat(parts)).split([len(part) for part in parts])
    if channel.rank == 0:
        return nullcontext()
    *whole, gaussian = numbers.view(torch.float64).tolist()
    *whole, position, has_gaussian = map(int, whole)
    of_torch = {device: state.clone() for device, state in zip(own.of_torch, states, strict=True)}
    of_numpy = kind, whole[len(words) :], position, has_gaussian, gaussian
    return replaying(RandomState(of_torch, of_numpy, (version, tuple(whole[: len(words)]), None)))
