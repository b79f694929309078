"""The collectives of one call. Every wait ends in a result, or in an error that names the absent ranks."""

import ctypes
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..base.row_functions import refuse_inside_a_loss_function
from ..errors import DmlDistError, InputError, RankFailedError, RankLostError
from .absence import Wait, WaitingRanks, announce_leaving
from .connections import CPU, Connection, given_connection, side_connection
from .grid import Grid
from .groups import DEFAULT_TIMEOUT, Group, default_timeout, find_group

BUSY_RANK_GRACE = 10.0  # seconds for a healthy rank to notice a failure, before it is named as absent too
SPIN_SECONDS = 0.004

_yield_cpu = getattr(os, "sched_yield", lambda: time.sleep(0))


_padding_only = ContextVar("padding_only", default=False)


@contextmanager
def padding_only(enabled: bool = True) -> Iterator[None]:
    """Calls in the body leave out this rank's rows. Most encoders need a padded row in an empty batch."""
    token = _padding_only.set(enabled or is_padding_only())
    try:
        yield
    finally:
        _padding_only.reset(token)


def is_padding_only() -> bool:
    return _padding_only.get()


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and (not isinstance(timeout, int | float) or not 0 < timeout < math.inf):
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}")


class Communicator:
    """The ranks of one call. With a single rank there is no connection, and no collective may be issued.

    `ranks` holds the global ranks, which messages use. `rank` is this process's index in that list.

    The collectives take contiguous, detached tensors. Call them inside `with comm:`. If a rank leaves that
    block with an error of its own, the connection is abandoned and the other ranks are told why.
    """

    connection: Connection
    failure: BaseException | None = None  # an error that all ranks already know of
    _is_halfway = False  # whether the other ranks may be waiting for another collective of this call
    _earlier_work: Any = None

    def __init__(self, call: str, group: Group, timeout: float | None, like: object = None) -> None:
        self.call = call
        self.stage = call  # the call and its current stage, for messages
        check_timeout(timeout)
        refuse_inside_a_loss_function(call)
        self.device = like.device if isinstance(like, Tensor) else CPU
        self.is_padding_only = is_padding_only()
        members = find_group(group)
        self.ranks = [0] if members is None else dist.get_process_group_ranks(members)
        self.rank = 0 if members is None else members.rank()
        self.size = len(self.ranks)
        self.timeout = timeout or DEFAULT_TIMEOUT
        if members is not None and self.size > 1:
            self.timeout = timeout or default_timeout(members, is_given=group is not None)
            connection_to = side_connection if group is None else given_connection
            self.connection = connection_to(members, call, self.timeout)

    def __enter__(self) -> "Communicator":
        self._is_halfway = False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Our own errors follow from the handshake's data, so all ranks raise them at the same point.
        shared = error is None or error is self.failure or isinstance(error, DmlDistError)
        if error is not None and not shared:
            self._leave(error)
        self.failure = None

    def finish(self) -> None:
        """Says that this call has issued its last collective, so a later error holds no other rank up."""
        self._is_halfway = False

    @contextmanager
    def without_handshakes(self) -> Iterator[None]:
        """For consecutive collectives in a handshake's body, between which the others expect no header."""
        try:
            yield
        except Exception as error:
            if error is not self.failure:
                self._leave(error)
                self.failure = error
            raise

    def _leave(self, error: BaseException) -> None:
        if self._is_halfway and not self.connection.broken:
            with suppress(dist.DistError):
                announce_leaving(self.connection.store, self.rank, error)
            self.connection.abandon()

    def mark_device(self) -> None:
        """Records a CUDA event before this call's collectives, for `wait_for_device`."""
        if self.size > 1 and self.device.type == "cuda":
            self._earlier_work = _record_event(self.device)

    def wait_for_device(self) -> None:
        """Syncs the device with a timeout, so that reading a GPU tensor cannot hang behind a collective.

        A timeout names the ranks whose devices were not stuck, since the others are waiting for them.
        """
        if self.size == 1 or self.device.type != "cuda":
            return
        event = _record_event(self.device)
        waiting = self._waiting_ranks("device")
        stage = f"{self.stage} (behind an earlier collective on the device)"
        wait = Wait(stage, self.timeout, waiting.store, waiting.not_waiting)
        while not _poll(event.query, self._patience):
            left = ""
            with suppress(dist.DistError):
                if not (self._earlier_work or event).query():
                    waiting.register()
                left = waiting.departures()
            wait.warn_if_due()
            if left or wait.elapsed >= self.timeout:
                self.connection.abandon()
                self.failure = RankLostError(f"{self.stage}: {left}.") if left else wait.timed_out()
                raise self.failure

    def share_header(self, header: Sequence[float]) -> list[list[float]]:
        """Gathers every rank's header. Its size is fixed, so it pairs with the header of any other call."""
        local = torch.from_numpy(np.array(header, dtype=np.float64))
        return self._run(local, (self.size, len(local)), _start_gather).tolist()

    def all_gather(self, tensor: Tensor) -> Tensor:
        """(n,) -> (W, n), for the same n on every rank."""
        return self._run(tensor, (self.size, tensor.shape[0]), _start_gather)

    def all_to_all(self, tensor: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """(sum(send), n) -> (sum(receive), n): `send[r]` rows go to rank r."""
        return self._run(
            tensor,
            (sum(receive), tensor.shape[1]),
            lambda group, sent, received, limit: group.alltoall_base(received, sent, receive, send, limit),
        )

    def all_reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        return self._run(
            tensor,
            tensor.shape,
            lambda group, sent, received, limit: group.allreduce(received.copy_(sent), operation, limit),
        )

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        """(ranks, n) -> (1, n): this rank's row of the sum. Not for gloo, where it ignores the timeout."""
        return self._run(
            tensor,
            (1, tensor.shape[1]),
            lambda group, sent, received, limit: group.reduce_scatter(
                received[0], list(sent), dist.ReduceOp.SUM, limit
            ),
        )

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The first rank's tensor."""
        return self._run(
            tensor,
            tensor.shape,
            lambda group, sent, received, limit: group.broadcast(received.copy_(sent), 0, limit),
        )

    def _run(self, tensor: Tensor, shape: Sequence[int], start: Callable[..., Any]) -> Tensor:
        if self.connection.broken:
            raise RankLostError(
                f"{self.stage}: an earlier call was left halfway, so the ranks may be out of step, and its "
                "connection cannot be used. With group=, make a new group."
            )
        if tensor.is_complex():  # NCCL has no complex type
            pairs = torch.view_as_real(tensor.resolve_conj()).flatten(-2)
            received = self._run(pairs, (*shape[:-1], 2 * shape[-1]), start)
            return torch.view_as_complex(received.unflatten(-1, (-1, 2)))
        self._is_halfway = True
        if self.device.type == "cpu":  # a call learns its device from its first tensor that is not on the CPU
            self.device = tensor.device
        # gloo's thread writes the result outside inference mode, which an inference tensor forbids.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            self.connection.prepare(tensor.device, self)
            group, device = self.connection.route(tensor.device, self.device)
            received = torch.empty(shape, dtype=tensor.dtype, device=device)
            if 0 in shape[1:]:
                return received.to(tensor.device)
            if device != tensor.device:
                self.wait_for_device()
            self.connection.collectives += 1
            waiting = self._waiting_ranks("collective")
            sent, wait = tensor.to(device), Wait(self.stage, self.timeout, waiting.store, waiting.absent)
            work = start(group, sent, received, timedelta(seconds=self.timeout))
            try:
                if (tensor.is_cpu or sent.is_cpu) and not _completes_at_once(work):
                    self._watch(work, device, wait, waiting)
                # On an accelerator this only orders the streams. The handshake has just found every rank.
                work.wait()
            except BaseException as error:
                if not work.is_completed() and wait.elapsed < self.timeout:
                    # The work cannot be cancelled, and freeing its group, even at exit, would block until its
                    # timeout. So leak it.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object((group, work, sent, received)))
                group = work = None
                if not isinstance(error, RuntimeError):
                    raise
                self.failure = self._give_up(wait, waiting, error.with_traceback(None))
                raise self.failure from error
            waiting.deregister()
            return received.to(tensor.device)

    def _waiting_ranks(self, kind: str) -> WaitingRanks:
        return WaitingRanks(self.connection.store, kind, self.connection.collectives, self.rank, self.ranks)

    @property
    def _patience(self) -> float:
        """The seconds after which a rank registers as waiting, and between its checks of the timeout."""
        return min(1.0, self.timeout / 8)

    def _watch(self, work: Any, device: torch.device, wait: Wait, waiting: WaitingRanks) -> None:
        while not _completes_within(work, device, self._patience):
            left = ""
            with suppress(dist.DistError):
                waiting.register()
                left = waiting.departures()
            wait.warn_if_due()
            if left or wait.elapsed >= self.timeout:
                raise RuntimeError("the collective did not complete")

    def _give_up(self, wait: Wait, waiting: WaitingRanks, error: Exception) -> Exception:
        timed_out = wait.elapsed >= self.timeout
        self.connection.abandon()
        with suppress(dist.DistError):
            timed_out = waiting.give_up(timed_out, grace=min(BUSY_RANK_GRACE, self.timeout))
            if left := waiting.departures():
                return RankLostError(
                    f"{self.stage} cannot go on: {left}. Every rank must start the call again."
                )
            if not timed_out and not waiting.silent():
                local = self.ranks[self.rank]
                return RankFailedError(
                    f"{self.stage}: every rank is alive, but on rank {local} a collective said: {error}"
                )
        return (
            wait.timed_out()
            if timed_out
            else Wait(self.stage, self.timeout, waiting.store, waiting.silent).lost()
        )


def _start_gather(group: Any, sent: Tensor, received: Tensor, limit: timedelta) -> Any:
    if isinstance(group, Grid):
        return group.all_gather(received, sent, limit)
    if sent.is_cpu:  # faster than gloo's ring all-gather, which also copies the result twice
        return group.alltoall_base(received, sent.expand_as(received).contiguous(), [], [], limit)
    return group.allgather(list(received), sent, limit)


def _completes_at_once(work: Any) -> bool:
    """Spins briefly, since waking a sleeping thread takes about as long as a small collective."""
    deadline = time.monotonic() + SPIN_SECONDS
    while not (completed := work.is_completed()) and time.monotonic() < deadline:
        _yield_cpu()
    return bool(completed)


def _completes_within(work: Any, device: torch.device, seconds: float) -> bool:
    if device.type != "cpu":  # a timed wait that runs out would abort the NCCL communicator
        return _poll(work.is_completed, seconds)
    with suppress(RuntimeError):  # a timed wait raises both when it runs out and when the work failed
        work.wait(timedelta(seconds=max(seconds, 0.001)))
    return bool(work.is_completed())


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    start = time.monotonic()
    while not is_done() and (elapsed := time.monotonic() - start) < seconds:
        time.sleep(elapsed / 20)
    return is_done()


def _record_event(device: torch.device) -> Any:
    return torch.cuda.current_stream(device).record_event()
