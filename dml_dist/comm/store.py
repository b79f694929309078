"""Access to torch's store that ends even when the store's host is frozen or cut off.

A TCPStore then blocks past its own timeout, and cannot be interrupted. So each request runs in a thread.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch.distributed as dist

PATIENCE = 5.0  # seconds, for a request whose answer only improves an error message


class SilentStoreError(dist.DistError):
    """The store has not answered in time."""


def in_background(function: Callable[..., Any], *arguments: object) -> Future[Any]:
    """Runs `function` in a daemon thread. An executor's threads would keep the process from exiting."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Store:
    """A request raises SilentStoreError after PATIENCE seconds, unless `keep_waiting()` says otherwise."""

    def __init__(self, store: dist.Store, keep_waiting: Callable[[], bool] = lambda: False) -> None:
        self.store: Any = store
        self.keep_waiting = keep_waiting
        self._last: tuple[Future[Any], float] | None = None  # a request, and when it counts as unanswered

    @property
    def name(self) -> str:
        store = self.store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return f"the store at {store.host}:{store.port}" if isinstance(store, dist.TCPStore) else "the store"

    def request(self, method: str, *arguments: object) -> Any:
        self._wait_for_last()
        future = in_background(getattr(self.store, method), *arguments)
        self._last = future, time.monotonic() + PATIENCE
        self._wait_for_last()
        return future.result()

    def post(self, key: str, rank: int, text: str = "") -> None:
        self.request("append", key, f"{rank}:{text}\n")

    def read_posts(self, key: str) -> dict[int, str]:
        """The last text that each rank has posted under `key`."""
        lines = self.request("get", key).decode().splitlines() if self.request("check", [key]) else []
        return {int(rank): text for rank, _, text in (line.partition(":") for line in lines)}

    def _wait_for_last(self) -> None:
        while self._last is not None:
            future, deadline = self._last
            if wait([future], timeout=0.05).done:
                self._last = None
            elif not self.keep_waiting() and time.monotonic() > deadline:
                raise SilentStoreError(f"{self.name} does not answer")
