"""The contract between a loss and the pipeline."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number
from ..base.checks import Indices
from ..base.reading import Reading
from ..errors import InputError, UnsupportedError
from ..fused.backends import RowType, backend_named, why_triton_cannot_run
from ..fused.merging import Peers
from ..fused.pairs import Pairs
from ..fused.relations import Relation
from ..fused.score import Score
from ..queues.contents import Contents

BACKENDS = ("auto", "pml", "blockwise", "triton")


class Placement(Enum):
    """Which anchors and references a rank evaluates."""

    ALL = auto()
    OWN_ANCHORS = auto()
    OWN_REFERENCES = auto()  # all the anchors, against this rank's shard of a queue or of the classes


class Route(NamedTuple):
    """How an objective is evaluated. `repr`, the warnings, the header and the run all read this."""

    method: str  # "blockwise", "triton", "listed", "by anchor", "by row" or "whole"
    placement: Placement
    warning: str | None = None  # why every rank does work that it was asked to share

    @property
    def fused(self) -> bool:
        return self.method in ("blockwise", "triton")

    @property
    def takes_any_rows(self) -> bool:
        """Whether it casts them itself, and is safe on NaN, where pml's code may index out of range."""
        return self.fused or self.method == "listed"


@dataclass
class Batch:
    """The arguments of a call, by name: the rows that this rank evaluates, and everybody's in rank order."""

    own: Mapping[str, Tensor]
    all: Mapping[str, Tensor]
    counts: Mapping[str, list[int]]  # the rows of each rank
    rank: int  # this one's place among them
    starts: Mapping[str, int]  # where `own` lies in `all`
    dtype: torch.dtype  # of the computation. A fused route may find its rows in a narrower one
    operands: torch.dtype  # that the rows were given in
    indices: Indices | None = None  # the given tuples of the own anchors, counted from the first of these
    all_indices: Indices | None = None
    queue: Contents | None = None
    peers: Peers | None = None
    reading: Reading | None = None  # what the pipeline has yet to read from the device

    def whole(self) -> "Batch":
        """As one process would see it."""
        starts = dict.fromkeys(self.starts, 0)
        return replace(self, own=self.all, starts=starts, indices=self.all_indices, peers=None)


@dataclass
class Tally:
    """What some of the anchors add to a loss. The keys are the same on every rank; `local` stays here."""

    sums: dict[str, Number] = field(default_factory=dict)
    counts: dict[str, Number] = field(default_factory=dict)  # no gradient
    local: Any = None


class Objective:
    """What a loss computes: a tally over anchors, and a value from the tally over all of them."""

    name: str
    route: Route
    gathered: Collection[str] | None = None  # the arguments that it reads in `Batch.all`. None is all
    references: Collection[str] = ()  # those of them that it differentiates, unless it evaluates all anchors
    learned: Mapping[Hashable, Any]  # tensors that are equal on all ranks. `tally` gets stand-ins
    facts: Mapping[str, object] = MappingProxyType({})  # what else the ranks must agree on
    own_weights: Sequence[Tensor] = ()  # tensors of which this rank has a part of its own
    reads_all_indices = False
    hides_references = False  # whether given tuples refer to rows that only the loss knows
    writes_by_itself = False  # to a queue that only the loss knows
    always_writes = False  # to its queue, also in eval mode
    random = False  # whether it may draw
    enqueues_first = False  # whether it is compared with a queue that already holds its `entries`
    advice: str | None = None  # a likely mistake, which the user is warned of once
    spreads_nan = False  # whether any non-finite row makes its sums non-finite, which saves a check
    reaches_all = False  # whether its sums reach all that it learns, and all the rows, if they reach any
    waits_for_nothing = True  # whether it reads nothing from a GPU

    def temperatures(self) -> list[Tensor]:
        """Those of `learned`, whose keys are names, or pairs that end in one."""
        named = ((key[-1] if isinstance(key, tuple) else key, value) for key, value in self.learned.items())
        return [v for name, v in named if name == "temperature" and isinstance(v, Tensor) and v.numel() == 1]

    def look_over(self, batch: Batch) -> None:
        """On a module's first call: set `advice`, even if that waits for the device."""

    def entries(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The rows and labels that all the ranks together add to its queue."""
        raise NotImplementedError

    def tally(self, batch: Batch, learned: Mapping[Hashable, Any]) -> Tally:
        return Tally()

    def finish(self, tally: Tally) -> Any:
        return tally.local

    def spoiled(self, nan: Tensor) -> Any:
        """The result of a call in which some rank had a non-finite row."""
        return nan

    def pairs(
        self, batch: Batch, anchors: Tensor, refs: Any, score: Score, relation: Relation, **rest: Any
    ) -> Pairs:
        operands = batch.operands
        if batch.queue is not None and refs is batch.queue.rows:
            operands = torch.promote_types(operands, batch.queue.dtype)
        walk = backend_named(self.route.method)
        return Pairs(
            anchors, refs, score, relation, batch.dtype, operands, walk, reading=batch.reading, **rest
        )


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")


def own_route(
    name: str, backend: str, rows: RowType | None, not_triton: str | None = None, sharded: bool = False
) -> Route:
    """For a loss of our own, which is always fused."""
    check_backend(backend)
    reason = "it wraps no pml loss" if backend == "pml" else None
    if backend == "triton":
        reason = not_triton or why_triton_cannot_run(rows)
    if reason:
        raise UnsupportedError(f"backend={backend!r} cannot serve {name}: {reason}")
    placement = Placement.OWN_REFERENCES if sharded else Placement.OWN_ANCHORS
    return Route("triton" if backend == "triton" else "blockwise", placement)
