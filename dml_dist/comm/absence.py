"""Finds the ranks that are missing from a collective, through the store, which outlasts its failure."""

import hashlib
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch.distributed as dist

from ..errors import RankLostError, RankTimeoutError, SlowRankWarning
from .store import SilentStoreError, Store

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

    def __init__(self, call: str, timeout: float, store: Store, find_absent: Callable[[], list[int]]) -> None:
        self.call = call
        self.timeout = timeout
        self.store = store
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
            return (
                f"a rank that cannot be named, because {self.store.name} does not answer either (the machine "
                "of rank 0 usually hosts it)"
            )
        return name_ranks(absent) if absent else "a rank that came too late, possibly this one"


@contextmanager
def waiting_for_store(store: dist.Store, call: str, timeout: float) -> Iterator[Store]:
    """For a body that cannot go on without the store's answers, and so waits `timeout` seconds for them."""

    def keep_waiting() -> bool:
        return wait.elapsed < timeout

    def nobody_is_known() -> list[int]:
        raise SilentStoreError

    patient = Store(store, keep_waiting)
    wait = Wait(call, timeout, patient, nobody_is_known)
    try:
        yield patient
    except SilentStoreError as error:
        raise wait.timed_out() from error
    except dist.DistError as error:
        raise wait.lost() from error


def roll_call(store: Store, rank: int, size: int, call: str, timeout: float) -> str:
    """Waits until every rank is here, and returns a new name that all of them share.

    A store outlives process groups and restarts, so a key alone proves nothing. Each rank posts a fresh
    nonce, then a digest of all the nonces it has read: only a live rank can post the current digest.
    """
    nonces, digests = "dml_dist/roll_call/nonces", "dml_dist/roll_call/digests"
    absent = [other for other in range(size) if other != rank]
    wait = Wait(call, timeout, store, lambda: absent)
    registered = None
    store.request("append", nonces, f"{uuid.uuid4().hex},")
    while True:
        digest = hashlib.blake2b(store.request("get", nonces), digest_size=8).hexdigest()
        if digest != registered:
            store.post(f"{digests}/{digest}", rank)
            registered = digest
        present = store.read_posts(f"{digests}/{digest}")
        if len(present) == size:
            return digest
        # Ranks that time out stop posting, so a later digest must not mark them as absent.
        absent[:] = [other for other in absent if other not in present]
        wait.warn_if_due()
        if wait.elapsed >= timeout:
            raise wait.timed_out()
        time.sleep(min(0.1, 0.002 + wait.elapsed / 20))


class WaitingRanks:
    """The ranks that wait in one collective. Only those that have waited for a while write to the store.

    The store also has two lists per connection: the ranks that saw it fail, which are alive and not to blame,
    and the ranks that left a call halfway, with their reasons.
    """

    def __init__(self, store: Store, kind: str, number: int, rank: int, ranks: Sequence[int]) -> None:
        self.store = store
        self.prefix = f"dml_dist/waiting/{kind}"
        self.number = number
        self.rank = rank
        self.ranks = ranks
        self.registered = False

    def register(self) -> None:
        if not self.registered:
            self.store.post(f"{self.prefix}/{self.number}", self.rank)
            self.registered = True

    def deregister(self) -> None:
        if self.registered:
            with suppress(dist.DistError):
                self.store.post(f"{self.prefix}/{self.number}", self.rank, "done")

    def not_waiting(self) -> list[int]:
        present = self.store.read_posts(f"{self.prefix}/{self.number}")
        return [name for rank, name in enumerate(self.ranks) if rank not in present]

    def absent(self) -> list[int]:
        """A rank that stops within a collective holds some ranks up in that one, and others in the next."""
        self.register()
        alive = set(self.store.read_posts(WITNESSES))
        for number in range(self.number - 1, self.number + 2):
            posts = self.store.read_posts(f"{self.prefix}/{number}")
            alive |= {rank for rank, is_done in posts.items() if number == self.number or not is_done}
        return [name for rank, name in enumerate(self.ranks) if rank not in alive]

    def silent(self) -> list[int]:
        witnesses = self.store.read_posts(WITNESSES)
        return [name for rank, name in enumerate(self.ranks) if rank not in witnesses]

    def departures(self) -> str:
        left = self.store.read_posts(LEAVERS)
        return "; ".join(f"rank {self.ranks[rank]} left a call halfway ({why})" for rank, why in left.items())

    def give_up(self, timed_out: bool, grace: float) -> bool:
        """Gives the others `grace` seconds to report that they are alive. Returns whether any rank timed out.

        A rank that times out closes its connections, which looks like a crash to the other waiting ranks.
        """
        self.store.post(WITNESSES, self.rank, "timed out" * timed_out)
        deadline = time.monotonic() + grace
        while True:
            time.sleep(0.25)
            timed_out = any(self.store.read_posts(WITNESSES).values())
            # A healthy rank may be busy, and notices the failure only in its next collective.
            if timed_out or len(self.silent()) <= 1 or self.departures() or time.monotonic() > deadline:
                return timed_out


def announce_leaving(store: Store, rank: int, error: BaseException) -> None:
    reason = f"{type(error).__name__} {' '.join(str(error).split())[:200]}".rstrip()
    store.post(LEAVERS, rank, reason)
