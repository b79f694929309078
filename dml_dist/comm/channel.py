"""One call's collectives. Each wait ends in a result, or in an error that names the absent ranks."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import InputError
from .absence import Attendance, Wait
from .groups import Group, find_group
from .links import CPU, Link, given_link, side_link

DEFAULT_TIMEOUT = 540.0  # below the 600 s at which NCCL's watchdog ends the process


def checked_timeout(timeout: float | None) -> float:
    if timeout is None:
        return DEFAULT_TIMEOUT
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return timeout


class Channel:
    """The ranks of one call. With a single rank there is no link, and no collective may be issued.

    `ranks` holds their global numbers, which messages use; `rank` is this one's place among them.
    The collectives take contiguous tensors without a graph.
    """

    link: Link
    failure: BaseException | None = None  # an error that the ranks need not tell each other about again

    def __init__(self, call: str, group: Group, timeout: float | None, like: object = None) -> None:
        self.call = call
        self.stage = call  # the call, and the part of it that the last header was for
        self.timeout = checked_timeout(timeout)
        self.device = like.device if isinstance(like, Tensor) else CPU
        members = find_group(group)
        self.ranks = [0] if members is None else dist.get_process_group_ranks(members)
        self.rank = 0 if members is None else members.rank()
        self.size = len(self.ranks)
        if members is not None and self.size > 1:
            self.link = side_link(members, call, self.timeout) if group is None else given_link(members)

    def share_header(self, header: Sequence[float]) -> list[list[float]]:
        """Every rank's header. An all-to-all: one hop, and no collective of DDP's can pair with it."""
        ones, copies = [1] * self.size, np.array(header, dtype=np.float64)[None].repeat(self.size, 0)
        return self.all_to_all(torch.from_numpy(copies), ones, ones).tolist()

    def all_gather(self, tensor: Tensor) -> Tensor:
        """(n,) -> (W, n), for the same n on every rank."""
        return self._run(
            tensor,
            (self.size, len(tensor)),
            lambda group, sent, received, limit: group.allgather(list(received), sent, limit),
        )

    def all_to_all(self, tensor: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """(sum(send), n) -> (sum(receive), n): `send[r]` rows go to rank r."""
        return self._run(
            tensor,
            (sum(receive), tensor.shape[1]),
            lambda group, sent, received, limit: group.alltoall_base(received, sent, receive, send, limit),
        )

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks."""
        return self._run(
            tensor,
            tensor.shape,
            lambda group, sent, received, limit: group.allreduce(
                received.copy_(sent), dist.ReduceOp.SUM, limit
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
        # gloo's thread writes the result outside inference mode, which an inference tensor forbids.
        with torch.inference_mode(False):
            group, device = self.link.route(tensor.device, self.device)
            received = torch.empty(shape, dtype=tensor.dtype, device=device)
            if 0 in shape[1:]:
                return received.to(tensor.device)
            self.link.collectives += 1
            sent, wait = tensor.to(device), self._begin_wait()
            try:
                work = start(group, sent, received, timedelta(seconds=self.timeout))
                if tensor.is_cpu or sent.is_cpu:
                    self._watch(work, device, *wait)
                # On an accelerator this orders the streams and returns; a header has just found every rank.
                work.wait()
            except RuntimeError as error:
                group = work = None
                self.failure = self._give_up(*wait)
                raise self.failure from error
            return received.to(tensor.device)

    def _begin_wait(self) -> tuple[Wait, Attendance]:
        attendance = Attendance(self.link.store, self.link.collectives, self.rank, self.ranks)
        return Wait(self.stage, self.timeout, attendance.absent), attendance

    @property
    def _patience(self) -> float:
        """How long a rank waits before it signs the attendance list, and between its looks at the clock."""
        return min(1.0, self.timeout / 8)

    def _watch(self, work: Any, device: torch.device, wait: Wait, attendance: Attendance) -> None:
        while not _completes_within(work, device, self._patience):
            with suppress(dist.DistError):
                attendance.sign()
            wait.warn_if_due()
            if wait.elapsed >= self.timeout:
                raise RuntimeError("the collective did not complete")

    def _give_up(self, wait: Wait, attendance: Attendance) -> Exception:
        timed_out = wait.elapsed >= self.timeout
        self.link.abandon()
        with suppress(dist.DistError):
            timed_out = attendance.give_up(timed_out, grace=0.25 + (0 if timed_out else self._patience))
        return wait.timed_out() if timed_out else wait.lost()


def _completes_within(work: Any, device: torch.device, seconds: float) -> bool:
    if device.type == "cpu":
        with suppress(RuntimeError):  # a timed wait raises both when it runs out and when the work failed
            work.wait(timedelta(seconds=max(seconds, 0.001)))
    else:  # a timed wait that runs out would abort the NCCL communicator
        start = time.monotonic()
        while not work.is_completed() and (elapsed := time.monotonic() - start) < seconds:
            time.sleep(elapsed / 20)
    return bool(work.is_completed())
