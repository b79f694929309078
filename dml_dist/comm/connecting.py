"""Making the side group's connections, so that a failure on one rank is soon known to all."""

import threading
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..errors import RankLostError
from .absence import Store, name_ranks, posted

REMEDY = (
    "Headers travel by gloo, even in an NCCL job. Set GLOO_SOCKET_IFNAME to the interface over which the "
    "ranks reach each other, or pass group=, which needs no further connection."
)


def connect(store: Store, rank: int, size: int, call: str, timeout: float) -> Any:
    """A gloo group of all the ranks, which a roll call has just found."""
    made: list[Any] = []
    limit = max(timeout, 30)

    def make(own_store: Store) -> None:
        try:
            made.append(dist.ProcessGroupGloo(own_store, rank, size, timedelta(seconds=limit)))
            own_store.append("connected", f"{rank}:\n")
        except Exception as error:
            own_store.append("unconnected", f"{rank}:{' '.join(str(error).split())}\n")

    # It cannot be interrupted, and waits for ranks that have already failed.
    thread, start = threading.Thread(target=make, args=(store.clone(),), daemon=True), time.monotonic()
    thread.start()
    while len(connected := posted(store, "connected")) < size:
        elapsed = time.monotonic() - start
        if failures := posted(store, "unconnected"):
            said = f"{name_ranks(sorted(failures))} ({next(iter(failures.values()))})"
            raise RankLostError(f"{call} could not connect {said}. {REMEDY}")
        if elapsed > limit + 1:
            missing = name_ranks([other for other in range(size) if other not in connected])
            raise RankLostError(f"{call} could not connect {missing} within {limit:g} s. {REMEDY}")
        time.sleep(min(0.1, 0.001 + elapsed / 10))
    thread.join()
    return made.pop()
