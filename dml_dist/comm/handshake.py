"""The handshake: one small, fixed-size gather with which the ranks check a call before any tensor moves.

Each rank sends a header of 32 float64 values: a digest of what must match, a failure flag, the number of
values that follow, and those values. Because the size is fixed, ranks in different calls still pair up, and
get an error instead of a hang.
"""

import hashlib
import json
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .. import errors
from ..base.autograd import Number, detach_number, is_on_gpu
from .absence import name_ranks
from .communicator import Communicator
from .groups import warn_if_launched_without_a_group

HEADER_VALUES = 29
OUT_OF_MEMORY = errors.RankOutOfMemoryError.__name__


@dataclass
class Header:
    """The body of a handshake fills the public fields. Afterwards, the methods return every rank's."""

    _comm: Communicator
    must_match: dict[str, object]  # keyed by the name that an error shows
    per_rank: dict[Hashable, int] = field(default_factory=dict)  # the same keys on all ranks, in one order
    vector: Sequence[float] = ()  # its length may differ between ranks
    summands: dict[Any, Number] = field(default_factory=dict)  # for `sums`, in place of a `vector`
    _received: Sequence[Sequence[float]] = ()

    def gathered(self) -> dict[Hashable, list[int]]:
        """For each key of `per_rank`, its value on every rank."""
        return {key: [int(row[index]) for row in self._received] for index, key in enumerate(self.per_rank)}

    def gathered_vectors(self, kind: type = int) -> list[list[Any]]:
        return [[kind(number) for number in row[len(self.per_rank) :]] for row in self._received]

    def sums(self) -> dict[Any, Any]:
        """`summands`, added up over the ranks. Collectives: one all-reduce, if any of them is on a GPU."""
        comm, numbers = self._comm, list(self.summands.values())
        if comm.size == 1:
            return self.summands
        by_rank = [row[len(self.per_rank) :] for row in self._received]
        totals: list[Any] = [sum(row[index] for row in by_rank) for index in range(len(numbers))]
        on_device = sorted({int(index) for row in by_rank for index in row[len(numbers) :]})
        if on_device:
            zero = torch.zeros((), dtype=torch.float64, device=comm.device)
            values = [numbers[index] if is_on_gpu(numbers[index]) else zero for index in on_device]
            sent = torch.stack([*values, zero]).detach()  # type: ignore[list-item]
            for index, of_devices in zip(on_device, comm.all_reduce(sent).unbind(), strict=False):
                totals[index] = of_devices + totals[index] if totals[index] else of_devices
        return dict(zip(self.summands, totals, strict=True))


@contextmanager
def handshake(comm: Communicator, stage: str = "") -> Iterator[Header]:
    """Runs the body, then raises on every rank if it raised on any, or if `must_match` differs.

    The body may issue a collective only after a nested handshake of the same `stage`.
    Collectives: one gather, one more for values that do not fit the header, and two more to explain an error.
    """
    comm.stage = f"{comm.call} {stage}".strip()
    header = Header(comm, {"call": comm.stage})
    failure = None
    if comm.size == 1:
        warn_if_launched_without_a_group()
    try:
        yield header
    except Exception as error:
        if comm.size == 1 or error is comm.failure:
            raise
        failure = error
    numbers = [*header.per_rank.values(), *header.vector, *_without_sync(header.summands.values())]
    header._received = [numbers] if comm.size == 1 else _exchange(comm, header, numbers, failure)


def require_same(comm: Communicator, stage: str, must_match: dict[str, object] | None = None) -> None:
    """Raises unless every rank is at `stage` of the same call, with the same `must_match`."""
    with handshake(comm, stage) as header:
        header.must_match |= must_match or {}


def gather_json(comm: Communicator, value: object) -> list[Any]:
    """Every rank's `value`. Collectives: two gathers."""
    text = json.dumps(value).encode()
    longest = int(comm.all_gather(torch.tensor([len(text)], device="cpu")).max())
    texts = comm.all_gather(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
    return [json.loads(other.numpy().tobytes()) for other in texts]


def _without_sync(numbers: Collection[Number]) -> list[float]:
    """Returns the values with 0 for each GPU tensor, then those tensors' indices."""
    on_device = [index for index, number in enumerate(numbers) if is_on_gpu(number)]
    known = (0 if index in on_device else detach_number(number) for index, number in enumerate(numbers))
    return [*map(float, known), *on_device]


def _exchange(
    comm: Communicator, header: Header, numbers: list[float], failure: Exception | None
) -> list[list[float]]:
    hashed = hashlib.blake2b(repr(header.must_match).encode(), digest_size=6)  # 48 bits fit a float64
    digest = int.from_bytes(hashed.digest(), "little")
    local_header = [digest, failure is not None, len(numbers), *_padded(numbers, HEADER_VALUES)]
    headers = comm.share_header(local_header)
    if any(other[0] != digest or other[1] for other in headers):
        comm.failure = _explain(comm, header, failure)
        raise comm.failure
    overflow = int(max(other[2] for other in headers)) - HEADER_VALUES
    if overflow > 0:
        rest = torch.from_numpy(np.array(_padded(numbers[HEADER_VALUES:], overflow), np.float64))
        headers = [a + b for a, b in zip(headers, comm.all_gather(rest).tolist(), strict=True)]
    return [other[3 : 3 + int(other[2])] for other in headers]


def _padded(numbers: list[float], length: int) -> list[float]:
    return numbers[:length] + [0] * (length - len(numbers))


def _explain(comm: Communicator, header: Header, failure: Exception | None) -> Exception:
    """The same error on every rank, built from every rank's `must_match` and failure."""
    local = {
        "must_match": {name: str(value) for name, value in header.must_match.items()},
        "failure": None if failure is None else [_kind(failure), str(failure)],
    }
    reports = dict(zip(comm.ranks, gather_json(comm, local), strict=True))
    must_match = {rank: report["must_match"] for rank, report in reports.items()}
    calls = ranks_by_value({rank: fact["call"] for rank, fact in must_match.items()})
    if len(calls) > 1:
        where = "; ".join(f"{name_ranks(ranks)} in {call}" for call, ranks in calls.items())
        return errors.RankMismatchError(
            f"The ranks are in different calls: {where}. Every rank must make the same calls in the same "
            "order, and run backward through the same ones."
        )

    failures = ranks_by_value({rank: tuple(r["failure"]) for rank, r in reports.items() if r["failure"]})
    if not failures:
        return errors.RankMismatchError(f"{comm.call}: the ranks disagree. {_differences(must_match)}")
    (kind, _), first_ranks = next(iter(failures.items()))
    kind = OUT_OF_MEMORY if any(name == OUT_OF_MEMORY for name, _ in failures) else kind
    ours = getattr(errors, kind, None)
    if ours is None and failure is not None and len(first_ranks) == comm.size:
        return failure  # what one process would have raised
    said = "; ".join(
        f"on {name_ranks(ranks)}, {message if ours else f'{name}: {message}'}"
        for (name, message), ranks in failures.items()
    )
    error = (ours or errors.RankFailedError)(f"{comm.call} failed {said}")
    error.__cause__ = failure
    return error


def _kind(failure: Exception) -> str:
    return OUT_OF_MEMORY if isinstance(failure, torch.OutOfMemoryError) else type(failure).__name__


def _differences(must_match: dict[int, dict[str, str]]) -> str:
    sentences = []
    for name in next(iter(must_match.values())):
        values = ranks_by_value({rank: fact.get(name) for rank, fact in must_match.items()})
        if len(values) > 1 and None not in values:
            sentences.append(f"{name}: {list_sides(values)}.")
    return " ".join(sentences)


def list_sides(ranks_of: dict[Any, list[int]]) -> str:
    return ", but ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in ranks_of.items())


def ranks_by_value(values: dict[int, Any]) -> dict[Any, list[int]]:
    groups: dict[Any, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return groups
