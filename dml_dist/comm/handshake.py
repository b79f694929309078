"""The header: a small frame of fixed size by which the ranks agree before any payload moves."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .. import errors
from .absence import name_ranks
from .communicator import Communicator
from .groups import warn_if_launched_without_a_group

# A frame is 32 float64: a digest of the facts, a failure flag, a count, and that many numbers.
FRAME_NUMBERS = 29
OUT_OF_MEMORY = errors.RankOutOfMemoryError.__name__


@dataclass
class Header:
    """`must_match` must be equal on every rank. `numbers` may differ, and come back in `by_rank`."""

    must_match: dict[str, object] = field(default_factory=dict)
    per_rank: Sequence[float] = ()
    by_rank: list[list[float]] = field(default_factory=list)

    def integer_columns(self) -> list[list[int]]:
        """For each of `numbers`, its value on every rank."""
        return [list(map(int, column)) for column in zip(*self.by_rank, strict=True)]


@contextmanager
def handshake(comm: Communicator, stage: str = "") -> Iterator[Header]:
    """Run the body on this rank, then make every rank raise if any body raised or any facts differ.

    The body may issue a collective only after agreeing at the same stage.
    Collectives: one frame; one more gather for numbers that do not
    fit; two more to explain a disagreement.
    """
    comm.stage = f"{comm.call} {stage}".strip()
    header = Header({"call": comm.stage})
    failure = None
    if comm.size == 1:
        warn_if_launched_without_a_group()
    try:
        yield header
    except Exception as error:
        if comm.size == 1 or error is comm.failure:
            raise
        failure = error
    header.by_rank = [list(header.per_rank)] if comm.size == 1 else _exchange(comm, header, failure)


def require_same(comm: Communicator, stage: str, must_match: dict[str, object] | None = None) -> None:
    """Check that every rank is at `stage` of the same call, with the same facts."""
    with handshake(comm, stage) as header:
        header.must_match |= must_match or {}


def _exchange(comm: Communicator, header: Header, failure: Exception | None) -> list[list[float]]:
    digest = int.from_bytes(
        hashlib.blake2b(repr(header.must_match).encode(), digest_size=6).digest(), "little"
    )
    numbers = list(header.per_rank)
    frame = [digest, failure is not None, len(numbers), *_padded(numbers, FRAME_NUMBERS)]
    frames = comm.share_header(frame)
    if any(other[0] != digest or other[1] for other in frames):
        comm.failure = _explain(comm, header, failure)
        raise comm.failure
    overflow = int(max(other[2] for other in frames)) - FRAME_NUMBERS
    if overflow > 0:
        rest = torch.from_numpy(np.array(_padded(numbers[FRAME_NUMBERS:], overflow), np.float64))
        frames = [a + b for a, b in zip(frames, comm.all_gather(rest).tolist(), strict=True)]
    return [other[3 : 3 + int(other[2])] for other in frames]


def _padded(numbers: list[float], length: int) -> list[float]:
    return numbers[:length] + [0] * (length - len(numbers))


def _explain(comm: Communicator, header: Header, failure: Exception | None) -> Exception:
    """The same error on every rank, made from every rank's facts and failure."""
    local = {
        "facts": {name: str(value) for name, value in header.must_match.items()},
        "failure": None if failure is None else [_kind(failure), str(failure)],
    }
    reports = dict(zip(comm.ranks, _gather_json(comm, local), strict=True))
    must_match = {rank: report["facts"] for rank, report in reports.items()}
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
            sides = ", but ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in values.items())
            sentences.append(f"{name}: {sides}.")
    return " ".join(sentences)


def ranks_by_value(values: dict[int, Any]) -> dict[Any, list[int]]:
    groups: dict[Any, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return groups


def _gather_json(comm: Communicator, value: object) -> list[Any]:
    text = json.dumps(value).encode()
    longest = int(comm.all_gather(torch.tensor([len(text)], device="cpu")).max())
    texts = comm.all_gather(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
    return [json.loads(other.numpy().tobytes()) for other in texts]
