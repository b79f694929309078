"""The process groups that our collectives run on."""

import atexit
import time
from collections.abc import Sequence
from concurrent.futures import wait
from datetime import timedelta
from functools import cache, partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from ..errors import RankLostError
from .absence import name_ranks, roll_call, waiting_for_store
from .grid import MOST_RANKS_IN_ONE_HOP, Grid
from .groups import backends_of
from .store import Store, in_background

CPU = torch.device("cpu")
GENERATION = "dml_dist/generation"
WATCHDOG_GRACE = 30  # seconds by which our timeout, which names the rank, precedes NCCL's

REMEDY = (
    "Handshakes use gloo, even in an NCCL job. Set GLOO_SOCKET_IFNAME to the interface over which the "
    "ranks reach each other, or pass group=, which needs no further connection."
)


class Caller(Protocol):
    """What a connection needs of the call that uses it."""

    timeout: float

    def wait_for_device(self) -> None: ...

    def share_header(self, header: Sequence[float]) -> list[list[float]]: ...


class Connection:
    """The state that outlives one call between a set of ranks: their groups, store and collective count."""

    def __init__(self, group: dist.ProcessGroup, store: dist.Store) -> None:
        self.store = Store(store)
        self.collectives = 0
        self.broken = False
        # The collective count at the first call of each module with state identifies it across ranks.
        self.first_calls: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self.backends = backends_of(group)

    def route(self, device: torch.device, caller_device: torch.device) -> tuple[Any, torch.device]:
        """The group that carries a tensor on `device`, and the device on which it is sent."""
        raise NotImplementedError

    def prepare(self, device: torch.device, comm: Caller) -> None:
        """Called on every rank before a tensor of `device` is routed."""

    def abandon(self) -> None:
        """Called when the ranks may be out of step, so that later collectives could pair wrongly."""
        self.broken = True

    def is_accelerated(self, device: torch.device) -> bool:
        return device.type != "cpu" and self.backends.get(device.type, "gloo") != "gloo"


class GivenConnection(Connection):
    """The user's own group, which carries handshakes and tensors alike."""

    def __init__(self, group: dist.ProcessGroup, call: str, timeout: float) -> None:
        # A recreated group gets its old name and store, which still hold the old failure reports.
        with waiting_for_store(group.get_group_store(), call, timeout) as store:
            generation = store.request("add", GENERATION, 0)
        super().__init__(group, dist.PrefixStore(str(generation), store.store))
        self.group = ref(group)
        self.bound_device = group.bound_device_id
        self._end_generation = partial(store.store.set, GENERATION, str(generation + 1))

    def route(self, device: torch.device, caller_device: torch.device) -> tuple[Any, torch.device]:
        if self.is_accelerated(device):
            return self.group(), device
        if "cpu" in self.backends:
            return self.group(), CPU
        if self.is_accelerated(caller_device):
            return self.group(), caller_device
        return self.group(), self.bound_device or torch.device(next(iter(self.backends)))

    def abandon(self) -> None:
        super().abandon()
        wait([in_background(self._end_generation)], timeout=1)


class SideConnection(Connection):
    """The side group: our own groups over all ranks, so that our collectives can never pair with DDP's.

    Handshakes always use gloo, which needs no device sync, and whose waits can be interrupted.

    The gloo groups are built directly, under a fresh name. A failed `new_group` would break the user's next
    one, and its names repeat once the default group is recreated, so it would read stale addresses.
    """

    def __init__(self, world: dist.ProcessGroup, call: str, timeout: float) -> None:
        with waiting_for_store(world.get_group_store(), call, timeout) as store:
            name = roll_call(store, world.rank(), world.size(), call, timeout)
        super().__init__(world, dist.PrefixStore(f"dml_dist/{name}", world.get_group_store()))
        with waiting_for_store(self.store.store, call, timeout) as store:
            self.gloo = connect(store, world.rank(), world.size(), call, timeout)
        self.accelerated: dist.ProcessGroup | None = None

    def route(self, device: torch.device, caller_device: torch.device) -> tuple[Any, torch.device]:
        return (self.accelerated, device) if self.is_accelerated(device) else (self.gloo, CPU)

    def prepare(self, device: torch.device, comm: Caller) -> None:
        if not self.is_accelerated(device):
            return
        limit = timedelta(seconds=comm.timeout + WATCHDOG_GRACE)
        if self.accelerated is None:  # a handshake has come first, so every rank is known to be here
            comm.wait_for_device()  # the new group may split DDP's communicator, which must be idle for that
            # A group is named by a counter, which `use_local_synchronization` may advance on some ranks only.
            counts = comm.share_header([dist.get_pg_count()])
            dist.distributed_c10d._world.group_count = int(max(counts)[0])
            self.accelerated = dist.new_group(timeout=limit, group_desc="dml_dist")
        self.accelerated.set_timeout(limit)  # NCCL ignores the limit of a single call

    def abandon(self) -> None:
        self.close()
        if self.accelerated is not None:
            # A kernel that waits for an absent rank would keep the process alive. But aborting may sync the
            # device, and so block behind a stuck collective of DDP's, which must not delay our error.
            wait([in_background(self.accelerated.abort)], timeout=1)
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


def given_connection(group: dist.ProcessGroup, call: str, timeout: float) -> Connection:
    if group not in _given_connections:
        _given_connections[group] = GivenConnection(group, call, timeout)
    return _given_connections[group]


def connect(store: Store, rank: int, size: int, call: str, timeout: float) -> Any:
    """Builds a gloo group of all ranks, or a Grid of such groups. Call it after `roll_call`."""
    limit = max(timeout, 30)
    # Each constructor blocks its store while it waits for the other ranks.
    own_store = store.request("clone")

    def make_group(name: str, members: list[int]) -> Any:
        prefixed = dist.PrefixStore(name, own_store)
        return dist.ProcessGroupGloo(prefixed, members.index(rank), len(members), timedelta(seconds=limit))

    def make() -> Any:
        try:
            is_small = size <= MOST_RANKS_IN_ONE_HOP
            group = make_group("all", list(range(size))) if is_small else Grid(rank, size, make_group)
        except Exception as error:
            Store(own_store).post("unconnected", rank, " ".join(str(error).split()))
            raise
        Store(own_store).post("connected", rank)
        return group

    # In a thread, since a constructor cannot be interrupted and waits for ranks that have already failed.
    made, start = in_background(make), time.monotonic()
    while len(connected := store.read_posts("connected")) < size:
        elapsed = time.monotonic() - start
        if failures := store.read_posts("unconnected"):
            said = f"{name_ranks(sorted(failures))} ({next(iter(failures.values()))})"
            raise RankLostError(f"{call} could not connect {said}. {REMEDY}")
        if elapsed > limit + 1:
            missing = name_ranks([other for other in range(size) if other not in connected])
            raise RankLostError(f"{call} could not connect {missing} within {limit:g} s. {REMEDY}")
        time.sleep(min(0.1, 0.001 + elapsed / 10))
    return made.result()
