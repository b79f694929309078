"""One random draw for the global batch."""

from contextlib import AbstractContextManager, nullcontext

import torch

from ..random_state import current_state, replaying
from .channel import Channel


def first_ranks_draw(channel: Channel, needed: bool) -> AbstractContextManager[None]:
    """A context in which every rank draws what rank 0 draws. Only rank 0's generators advance.

    Collectives: one broadcast if `needed`, when this is called.
    """
    if channel.size == 1 or not needed:
        return nullcontext()
    own = current_state([channel.device])
    shared = channel.broadcast(torch.cat(list(own.values()))).split([len(part) for part in own.values()])
    if channel.rank == 0:
        return nullcontext()
    return replaying({device: part.clone() for device, part in zip(own, shared, strict=True)})
