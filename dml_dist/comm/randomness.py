"""One random draw for the global batch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..base.random_state import current_state, replaying
from .channel import Channel


@contextmanager
def first_ranks_draw(channel: Channel) -> Iterator[None]:
    """Every rank draws what rank 0 draws, from torch, NumPy and Python. Only rank 0's generators advance.

    Collectives: one broadcast.
    """
    if channel.size == 1:
        yield
        return
    own, python = current_state([channel.device]), random.getstate()
    numpy: Any = np.random.get_state()
    words = torch.from_numpy(np.array([*python[1], *numpy[1], *numpy[2:]], dtype=np.float64))
    parts = [words.view(torch.uint8), *own.values()]
    words, *shared = channel.broadcast(torch.cat(parts)).split([len(part) for part in parts])
    if channel.rank == 0:
        yield
        return
    *integers, gaussian = words.view(torch.float64).tolist()
    *integers, position, has_gaussian = map(int, integers)
    try:
        random.setstate((python[0], tuple(integers[: len(python[1])]), None))
        np.random.set_state((numpy[0], integers[len(python[1]) :], position, has_gaussian, gaussian))  # type: ignore[arg-type]
        with replaying({device: part.clone() for device, part in zip(own, shared, strict=True)}):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
