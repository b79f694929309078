"""What all our modules share: their ranks, and starting out equal on all of them."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .comm.agreement import agreement
from .comm.channel import Channel, checked_timeout
from .comm.groups import Group, restore_group, save_group
from .comm.payload import copy_from_first_rank
from .errors import WholeBatchWarning
from .ring import Ring


class DistributedModule(nn.Module):
    """Holds no connection: the process group is looked up at each call."""

    def __init__(self, group: ProcessGroup | None, timeout: float | None) -> None:
        super().__init__()
        checked_timeout(timeout)
        self.group: Group = group
        self.timeout = timeout
        self._copied_from_first_rank = False
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"group": save_group(self.group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"group": restore_group(state["group"])})

    def _channel(self, like: object, method: str = "") -> Channel:
        return Channel(type(self).__name__ + method, self.group, self.timeout, like)

    def _warn_whole(self, subject: str, verb: str, reason: str) -> None:
        message = f"With efficient=True, every rank still {verb} the whole batch for {subject}: {reason}."
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, WholeBatchWarning, stacklevel=2)

    def _is_unsettled(self, rings: Sequence[Ring]) -> bool:
        return not self._copied_from_first_rank or not all(ring.verified for ring in rings)

    def _settle(self, channel: Channel, rings: Sequence[Ring], state: Sequence[Tensor]) -> None:
        """On the first call, and after a queue was loaded: make sure that the ranks hold the same.

        Collectives: one header; on the first call, one broadcast for each tensor of `state`.
        """
        if channel.size == 1:
            return
        with agreement(channel, "(comparing state)") as header:
            header.facts["state of the loss"] = [(tuple(t.shape), t.dtype, t.device.type) for t in state]
            header.facts["queue contents (was it restored on some ranks only?)"] = ", ".join(
                ring.checksum() for ring in rings
            )
            header.numbers = [self._copied_from_first_rank]
        for ring in rings:
            ring.verified = True
        if not all(copied for (copied,) in header.by_rank):
            for tensor in state:
                # Through .data, as the tensor may already be in this step's graph.
                tensor.data.copy_(copy_from_first_rank(channel, tensor))
        self._copied_from_first_rank = True
