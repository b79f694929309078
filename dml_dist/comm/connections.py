"""The process groups that our collectives run on."""

import atexit
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from ..errors import RankLostError
from .absence import Store, name_ranks, read_posts, roll_call

CPU = torch.device("cpu")
GENERATION = "dml_dist/generation"
WATCHDOG_GRACE = 30  # seconds by which our timeout, which names the rank, precedes NCCL's

REMEDY = (
    "Handshakes use gloo, even in an NCCL job. Set GLOO_SOCKET_IFNAME to the interface over which the "
    "ranks reach each other, or pass group=, which needs no further connection."
)


class Connection:
    """The state that outlives one call between a set of ranks: their groups, store and collective count."""

    def __init__(self, group: dist.ProcessGroup, store: dist.Store) -> None:
        self.store = store
        self.collectives = 0
        self.broken = False
        # The collective count at the first call of each module with state identifies it across ranks.
        self.first_calls: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def route(self, device: torch.device, caller_device: torch.device) -> tuple[Any, torch.device]:
        """The group that carries a tensor on `device`, and the device on which it is sent."""
        raise NotImplementedError

    def prepare(self, device: torch.device, timeout: float, wait_for_device: Callable[[], None]) -> None:
        """Called on every rank before a tensor of `device` is routed."""

    def abandon(self) -> None:
        """Called when the ranks may be out of step, so that later collectives could pair wrongly."""
        self.broken = True

    def is_accelerated(self, device: torch.device) -> bool:
        return device.type != "cpu" and self.backends.get(device.type, "gloo") != "gloo"


class GivenConnection(Connection):
    """The user's own group, which carries handshakes and tensors alike."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        # A recreated group gets its old name and store, which still hold the old failure reports.
        self.group_store = group.get_group_store()
        self.generation = self.group_store.add(GENERATION, 0)
        super().__init__(group, dist.PrefixStore(str(self.generation), self.group_store))
        self.group = ref(group)

    def route(self, device: torch.device, caller_device: torch.device) -> tuple[Any, torch.device]:
        if self.is_accelerated(device):
            return self.group(), device
        if "cpu" in self.backends:
            return self.group(), CPU
        if self.is_accelerated(caller_device):
            return self.group(), caller_device
        return self.group(), torch.device(next(iter(self.backends)))

    def abandon(self) -> None:
        super().abandon()
        with suppress(dist.DistError):
            self.group_store.set(GENERATION, str(self.generation + 1))


class SideConnection(Connection):
    """The side group: our own groups over all ranks, so that our collectives can never pair with DDP's.

    Handshakes always use gloo, which needs no device sync, and whose waits can be interrupted.

    The gloo group is built directly, under a fresh name. A failed `new_group` would break the user's next
    one, and its names repeat once the default group is recreated, so it would read stale addresses.
    """

    def __init__(self, world: dist.ProcessGroup, call: str, timeout: float) -> None:
        name = roll_call(world.get_group_store(), world.rank(), world.size(), call, timeout)
        super().__init__(world, dist.PrefixStore(f"dml_dist/{name}", world.get_group_store()))
        self.gloo = connect(self.store, world.rank(), world.size(), call, timeout)
        self.accelerated: dist.ProcessGroup | None = None

    def route(self, device: torch.device, caller_device: torch.device) -> tuple[Any, torch.device]:
        return (self.accelerated, device) if self.is_accelerated(device) else (self.gloo, CPU)

    def prepare(self, device: torch.device, timeout: float, wait_for_device: Callable[[], None]) -> None:
        # A handshake has come first, so every rank is known to be here.
        if self.accelerated is None and self.is_accelerated(device):
            wait_for_device()  # the new group may split DDP's communicator, which must be idle for that
            limit = timedelta(seconds=timeout + WATCHDOG_GRACE)  # NCCL ignores the limit of a single call
            self.accelerated = dist.new_group(timeout=limit, group_desc="dml_dist")

    def abandon(self) -> None:
        self.close()
        if self.accelerated is not None:
            self.accelerated.abort()  # a kernel that waits for an absent rank would keep the process alive
            self.accelerated = None

    def close(self) -> None:
        self.broken = True
        self.gloo = None  # closing the sockets at once wakes the ranks that wait for this one


_side_connections: WeakKeyDictionary[dist.ProcessGroup, SideConnection] = WeakKeyDictionary()
_given_connections: WeakKeyDictionary[dist.ProcessGroup, Connection] = WeakKeyDictionary()


@cache
def _close_side_connections_at_exit() -> None:
    """gloo's threads take the GIL to free tensors, so they must end before the interpreter does."""

    @atexit.register
    def close_all() -> None:
        for connection in _side_connections.values():
            connection.close()


def side_connection(world: dist.ProcessGroup, call: str, timeout: float) -> Connection:
    if world not in _side_connections or _side_connections[world].broken:
        _close_side_connections_at_exit()
        _side_connections[world] = SideConnection(world, call, timeout)
    return _side_connections[world]


def given_connection(group: dist.ProcessGroup) -> Connection:
    if group not in _given_connections:
        _given_connections[group] = GivenConnection(group)
    return _given_connections[group]


def connect(store: Store, rank: int, size: int, call: str, timeout: float) -> Any:
    """Builds a gloo group of all ranks. Call it after `roll_call` has found them."""
    made: list[Any] = []
    limit = max(timeout, 30)

    def make(own_store: Store) -> None:
        try:
            made.append(dist.ProcessGroupGloo(own_store, rank, size, timedelta(seconds=limit)))
            own_store.append("connected", f"{rank}:\n")
        except Exception as error:
            own_store.append("unconnected", f"{rank}:{' '.join(str(error).split())}\n")

    # In a thread, since the constructor cannot be interrupted and waits for ranks that have already failed.
    thread, start = threading.Thread(target=make, args=(store.clone(),), daemon=True), time.monotonic()
    thread.start()
    while len(connected := read_posts(store, "connected")) < size:
        elapsed = time.monotonic() - start
        if failures := read_posts(store, "unconnected"):
            said = f"{name_ranks(sorted(failures))} ({next(iter(failures.values()))})"
            raise RankLostError(f"{call} could not connect {said}. {REMEDY}")
        if elapsed > limit + 1:
            missing = name_ranks([other for other in range(size) if other not in connected])
            raise RankLostError(f"{call} could not connect {missing} within {limit:g} s. {REMEDY}")
        time.sleep(min(0.1, 0.001 + elapsed / 10))
    thread.join()
    return made.pop()
