"""Naming the ranks that did not come, through the store, which works when collectives do not."""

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
USUAL_CAUSES = (
    "Every rank must make the same calls in the same order. The usual causes: the call sits under "
    "`if rank == 0`, a rank ran out of batches, skipped a step or its backward, or is waiting in "
    "another collective (DDP's backward, a barrier)."
)


def name_ranks(ranks: Sequence[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, ranks))


class Wait:
    """One rank's wait for the others: when to warn, when to give up, and what to say."""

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
    """Wait until every rank is here, and return a name that they share and that was never used before.

    A store outlives process groups and restarts, so a key alone proves nothing. Each rank posts a fresh
    nonce and then a digest of all the nonces it has read: only a live rank can post the current digest.
    """
    nonces, digests = "dml_dist/roll_call/nonces", "dml_dist/roll_call/digests"
    absent = [other for other in range(size) if other != rank]
    wait = Wait(call, timeout, lambda: absent)
    posted = None
    try:
        store.append(nonces, f"{uuid.uuid4().hex},")
        while True:
            digest = hashlib.blake2b(store.get(nonces), digest_size=8).hexdigest()
            if digest != posted:
                store.append(f"{digests}/{digest}", f"{rank},")
                posted = digest
            present = _listed_ranks(store, f"{digests}/{digest}")
            if len(present) == size:
                return digest
            # Ranks that time out stop posting, so a late digest must not turn them into absentees.
            absent[:] = [other for other in absent if other not in present]
            wait.warn_if_due()
            if wait.elapsed >= timeout:
                raise wait.timed_out()
            time.sleep(min(0.1, 0.002 + wait.elapsed / 20))
    except dist.DistError as error:
        raise wait.lost() from error


class Attendance:
    """Who is waiting in one collective. Only ranks that have waited for a while write to the store."""

    def __init__(self, store: Store, collective: int, rank: int, ranks: Sequence[int]) -> None:
        self.store = store
        self.key = f"dml_dist/waiting/{collective}"
        self.rank = rank
        self.ranks = ranks
        self.signed = False

    def sign(self) -> None:
        if not self.signed:
            self.store.append(self.key, f"{self.rank},")
            self.signed = True

    def absent(self) -> list[int]:
        self.sign()
        present = _listed_ranks(self.store, self.key)
        return [name for rank, name in enumerate(self.ranks) if rank not in present]

    def give_up(self, timed_out: bool, grace: float) -> bool:
        """Leave the others time to sign, and say whether any rank ran out of time.

        A rank that times out closes its connections, which to the other waiting ranks looks like a death.
        """
        self.sign()
        if timed_out:
            self.store.set(f"{self.key}/timed_out", "")
        time.sleep(grace)
        return self.store.check([f"{self.key}/timed_out"])


def _listed_ranks(store: Store, key: str) -> set[int]:
    return {int(rank) for rank in store.get(key).split(b",")[:-1]}
