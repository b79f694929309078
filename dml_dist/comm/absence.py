"""Finds the ranks that are missing from a collective, through the store, which outlasts its failure."""

import hashlib
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from ..errors import RankLostError, RankTimeoutError, SlowRankWarning

Store = Any  # a dist.Store, whose type stub lacks append

WARN_AFTER = 60.0
WITNESSES, LEAVERS = "dml_dist/saw_it_fail", "dml_dist/left"
USUAL_CAUSES = (
    "Every rank must make the same calls in the same order. The usual causes: the call sits under "
    "`if rank == 0`, a rank ran out of batches, skipped a step or its backward, or is waiting in "
    "another collective (DDP's backward, a barrier). Under DDP's join(), pass "
    "throw_on_early_termination=True."
)


def name_ranks(ranks: Sequence[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, ranks))


class Wait:
    """One rank's wait for the others: when to warn, when to time out, and the error messages."""

    def __init__(self, call: str, timeout: float, find_absent: Callable[[], list[int]]) -> None:
        self.call = call
        self.timeout = timeout
        self.find_absent = find_absent
        self.start = time.monotonic()
        self.warned = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def warn_if_due(self) -> None:
        if not self.warned and self.elapsed >= min(WARN_AFTER, self.timeout / 2):
            self.warned = True
            warnings.warn(
                f"{self.call} has waited {self.elapsed:.1f} s for {self._absent()} and will raise at "
                f"{self.timeout:g} s. {USUAL_CAUSES}",
                SlowRankWarning,
                stacklevel=2,
            )

    def timed_out(self) -> RankTimeoutError:
        return RankTimeoutError(
            f"{self.call} timed out (timeout={self.timeout:g} s) waiting for {self._absent()}. {USUAL_CAUSES}"
        )

    def lost(self) -> RankLostError:
        return RankLostError(
            f"{self.call} lost the connection to {self._absent()}. The process was probably killed, "
            f"crashed or finished early: look for its own error. {USUAL_CAUSES}"
        )

    def _absent(self) -> str:
        try:
            absent = self.find_absent()
        except dist.DistError:
            return "a rank that cannot be named, because the store is gone too (rank 0 usually hosts it)"
        return name_ranks(absent) if absent else "a rank that came too late, possibly this one"


def roll_call(store: Store, rank: int, size: int, call: str, timeout: float) -> str:
    """Waits until every rank is here, and returns a new name that all of them share.

    A store outlives process groups and restarts, so a key alone proves nothing. Each rank posts a fresh
    nonce, then a digest of all the nonces it has read: only a live rank can post the current digest.
    """
    nonces, digests = "dml_dist/roll_call/nonces", "dml_dist/roll_call/digests"
    absent = [other for other in range(size) if other != rank]
    wait = Wait(call, timeout, lambda: absent)
    registered = None
    try:
        store.append(nonces, f"{uuid.uuid4().hex},")
        while True:
            digest = hashlib.blake2b(store.get(nonces), digest_size=8).hexdigest()
            if digest != registered:
                store.append(f"{digests}/{digest}", f"{rank}:\n")
                registered = digest
            present = read_posts(store, f"{digests}/{digest}")
            if len(present) == size:
                return digest
            # Ranks that time out stop posting, so a later digest must not mark them as absent.
            absent[:] = [other for other in absent if other not in present]
            wait.warn_if_due()
            if wait.elapsed >= timeout:
                raise wait.timed_out()
            time.sleep(min(0.1, 0.002 + wait.elapsed / 20))
    except dist.DistError as error:
        raise wait.lost() from error


class WaitingRanks:
    """The ranks that wait in one collective. Only those that have waited for a while write to the store.

    The store also has two lists per connection: the ranks that saw it fail, which are alive and not to blame,
    and the ranks that left a call halfway, with their reasons.
    """

    def __init__(self, store: Store, collective: object, rank: int, ranks: Sequence[int]) -> None:
        self.store = store
        self.key = f"dml_dist/waiting/{collective}"
        self.rank = rank
        self.ranks = ranks
        self.registered = False

    def register(self) -> None:
        if not self.registered:
            self.store.append(self.key, f"{self.rank}:\n")
            self.registered = True

    def not_waiting(self) -> list[int]:
        present = read_posts(self.store, self.key)
        return [name for rank, name in enumerate(self.ranks) if rank not in present]

    def absent(self) -> list[int]:
        self.register()
        witnesses = {self.ranks[rank] for rank in read_posts(self.store, WITNESSES)}
        return [name for name in self.not_waiting() if name not in witnesses]

    def silent(self) -> list[int]:
        witnesses = read_posts(self.store, WITNESSES)
        return [name for rank, name in enumerate(self.ranks) if rank not in witnesses]

    def departures(self) -> str:
        left = read_posts(self.store, LEAVERS)
        return "; ".join(f"rank {self.ranks[rank]} left a call halfway ({why})" for rank, why in left.items())

    def give_up(self, timed_out: bool, grace: float) -> bool:
        """Gives the others `grace` seconds to report that they are alive. Returns whether any rank timed out.

        A rank that times out closes its connections, which looks like a crash to the other waiting ranks.
        """
        self.store.append(WITNESSES, f"{self.rank}:{'timed out' * timed_out}\n")
        deadline = time.monotonic() + grace
        while True:
            time.sleep(0.25)
            timed_out = any(read_posts(self.store, WITNESSES).values())
            # A healthy rank may be busy, and notices the failure only in its next collective.
            if timed_out or len(self.silent()) <= 1 or self.departures() or time.monotonic() > deadline:
                return timed_out


def announce_leaving(store: Store, rank: int, error: BaseException) -> None:
    reason = f"{type(error).__name__} {' '.join(str(error).split())[:200]}".rstrip()
    store.append(LEAVERS, f"{rank}:{reason}\n")


def read_posts(store: Store, key: str) -> dict[int, str]:
    """What each rank has appended to a key, as a line of "rank:text"."""
    lines = store.get(key).decode().splitlines() if store.check([key]) else []
    return {int(rank): text for rank, _, text in (line.partition(":") for line in lines)}
