"""The process groups that our collectives run on."""

import atexit
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from .absence import roll_call

CPU = torch.device("cpu")


class Link:
    """What outlives one call between a set of ranks: their groups, their store and a collective count."""

    def __init__(self, group: dist.ProcessGroup, store: dist.Store) -> None:
        self.store = store
        self.collectives = 0
        self.broken = False
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def route(self, device: torch.device, caller_device: torch.device) -> tuple[Any, torch.device]:
        """The group that carries a tensor of `device`, and the device on which it travels."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Called after a failed collective, which leaves its group unusable."""

    def is_accelerated(self, device: torch.device) -> bool:
        return device.type != "cpu" and self.backends.get(device.type, "gloo") != "gloo"


class GivenLink(Link):
    """The user's own group, which carries headers and payloads alike."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group, group.get_group_store())
        self.group = ref(group)

    def route(self, device: torch.device, caller_device: torch.device) -> tuple[Any, torch.device]:
        if self.is_accelerated(device):
            return self.group(), device
        if "cpu" in self.backends:
            return self.group(), CPU
        if self.is_accelerated(caller_device):
            return self.group(), caller_device
        return self.group(), torch.device(next(iter(self.backends)))


class SideLink(Link):
    """Groups of our own over all ranks, so that our collectives can never pair with DDP's.

    Headers always travel by gloo: that needs no device synchronisation, and a wait on it can be ended.
    The gloo group is built directly, under a fresh name. A `new_group` that fails would break the user's
    next one, and its names repeat once the default group is made again, so it would read stale addresses.
    """

    def __init__(self, world: dist.ProcessGroup, call: str, timeout: float) -> None:
        name = roll_call(world.get_group_store(), world.rank(), world.size(), call, timeout)
        super().__init__(world, dist.PrefixStore(f"dml_dist/{name}", world.get_group_store()))
        connect_within = timedelta(seconds=max(timeout, 30))
        self.gloo: Any = dist.ProcessGroupGloo(self.store, world.rank(), world.size(), connect_within)
        self.accelerated: dist.ProcessGroup | None = None

    def route(self, device: torch.device, caller_device: torch.device) -> tuple[Any, torch.device]:
        if not self.is_accelerated(device):
            return self.gloo, CPU
        if self.accelerated is None:
            # A payload always follows a header, so every rank is known to be here.
            self.accelerated = dist.new_group(group_desc="dml_dist")
        return self.accelerated, device

    def abandon(self) -> None:
        # Closing the sockets at once wakes the ranks that wait for this one.
        self.broken, self.gloo = True, None


_side_links: WeakKeyDictionary[dist.ProcessGroup, Link] = WeakKeyDictionary()
_given_links: WeakKeyDictionary[dist.ProcessGroup, Link] = WeakKeyDictionary()


@atexit.register
def _close_side_links() -> None:
    """gloo's threads take the GIL to free tensors, so they must end before the interpreter does."""
    for link in _side_links.values():
        link.abandon()


def side_link(world: dist.ProcessGroup, call: str, timeout: float) -> Link:
    if world not in _side_links or _side_links[world].broken:
        _side_links[world] = SideLink(world, call, timeout)
    return _side_links[world]


def given_link(group: dist.ProcessGroup) -> Link:
    if group not in _given_links:
        _given_links[group] = GivenLink(group)
    return _given_links[group]
