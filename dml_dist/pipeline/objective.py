"""The interface between a loss and the pipeline: the Objective that it defines, its Route, and its Batch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.chunked import PartialLoss, at_least_one
from ..base.settings import Settings
from ..base.tuples import Indices
from ..comm.communicator import Communicator
from ..errors import InputError, UnsupportedError
from ..fused import backends
from ..fused.backends import RowType, why_triton_cannot_run
from ..fused.masks import Relation
from ..fused.pairs import Pairs
from ..fused.score import Score
from ..fused.score_matrix import Layout, ScoreMatrix
from ..queues.storage import Contents, References

Parameters = dict[Any, Any]  # numbers and tensors, under any keys that the objective likes
BACKENDS = ("auto", "pml", "blockwise", "triton")
# Keys of `Batch.flags`. Checks that sync the device run once. They wait for a call that trains, since a
# sanity check before training often has sorted labels.
FIRST_TRAINING_CALL = "this is the module's first call that trains"
CHECKS_LABELS = "check_labels is on"
TUPLES = "the given tuples"  # listing this in `Objective.constants` fills `Batch.all_indices`


class Method(Enum):
    """The values are what `repr` shows. BLOCKWISE and TRITON are the two fused backends."""

    WHOLE = "whole"
    BY_ROWS = "by rows"
    CHUNKED = "chunked"
    LISTED = "listed"
    BLOCKWISE = "blockwise"
    TRITON = "triton"

    @property
    def is_fused(self) -> bool:
        return self in (Method.BLOCKWISE, Method.TRITON)

    @property
    def tolerates_nan(self) -> bool:
        """pml's own code may index out of range on a non-finite row."""
        return self.is_fused or self is Method.LISTED


class Placement(Enum):
    """Which anchors and references a rank evaluates."""

    ALL = auto()
    LOCAL_ANCHORS = auto()
    LOCAL_REFERENCES = auto()  # all the anchors, against this rank's shard of a queue or of the classes


class Route(NamedTuple):
    """How an objective is evaluated. It is chosen once per call, so `repr` and the computation agree."""

    method: Method
    placement: Placement
    syncs_device: bool = False  # True if evaluating syncs the device
    warning: str | None = None  # why every rank does the whole work despite efficient=True


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")


def fused_route(
    name: str,
    backend: str,
    rows: RowType | None = None,
    *,
    not_triton: str | None = None,
    sharded: bool = False,
) -> Route:
    """The route of one of our own fused losses."""
    check_backend(backend)
    if backend == "pml":
        raise UnsupportedError(f"backend='pml' cannot serve {name}: it wraps no pml loss")
    if backend == "triton" and (reason := not_triton or why_triton_cannot_run(rows)):
        raise UnsupportedError(f"backend='triton' cannot serve {name}: {reason}")
    method = Method.TRITON if backend == "triton" else Method.BLOCKWISE
    return Route(method, Placement.LOCAL_REFERENCES if sharded else Placement.LOCAL_ANCHORS)


@dataclass
class Batch:
    """The mappings are keyed by argument name. Embeddings have been cast to `dtype`."""

    local: Mapping[str, Tensor]  # the rows whose terms this rank evaluates
    gathered: Mapping[str, Tensor]  # every rank's rows in rank order, of the arguments that were gathered
    starts: Mapping[str, int]  # the index in `gathered` at which `local` starts
    counts: Mapping[str, list[int]]  # the number of rows on each rank
    flags: Mapping[str, bool]  # each is true if it is true on any rank
    rank: int
    route: Route
    parameters: Parameters  # on the device and in the dtype of the embeddings
    dtype: torch.dtype  # float32 or float64
    given_dtype: torch.dtype  # of the embeddings as they were given
    autocast: torch.dtype | None = None  # the dtype of an accelerator's matmuls, under autocast
    cross_rank: Communicator | None = None  # None if this rank evaluates the whole loss
    indices: Indices | None = None  # the given tuples of the anchors in `local`, which are numbered from 0
    all_indices: Indices | None = None
    queue: Contents | None = None

    @property
    def is_split(self) -> bool:
        """Whether other ranks evaluate other parts of the loss."""
        return self.cross_rank is not None

    @property
    def has_all_anchors(self) -> bool:
        return self.local is self.gathered

    def whole(self) -> "Batch":
        """The batch as one process would see it."""
        starts = dict.fromkeys(self.starts, 0)
        return replace(self, local=self.gathered, starts=starts, cross_rank=None, indices=self.all_indices)

    def pairs(
        self,
        anchors: Tensor,
        references: References,
        score: Score,
        relation: Relation,
        layout: Layout = Layout.ROWS,
        *,
        stored: bool = False,
    ) -> Pairs:
        """The pairs for a fused loss. `stored` references are a queue or class weights, in any dtype."""
        operands = torch.promote_types(self.given_dtype, references.dtype) if stored else self.given_dtype
        matrix = ScoreMatrix(anchors, references, score, relation, layout, self.autocast or operands)
        make_backend = backends.in_triton if self.route.method is Method.TRITON else backends.in_pytorch
        shares_anchors = layout is Layout.BOTH or self.route.placement is Placement.LOCAL_REFERENCES
        return Pairs(matrix, make_backend, self.cross_rank if shares_anchors else None)


class Objective:
    """What a loss computes: sums and counts over some anchors, then its value from the global sums."""

    name: str
    route: Route
    # The inputs to put in `Batch.gathered`: `references` with their gradient, and `constants` without.
    references: Collection[str] = ()
    constants: Collection[str] = ()
    # Numbers and tensors that are equal on all ranks. `Batch.parameters` has the copies to compute with.
    parameters: Parameters
    # Parameters of which each rank holds a different shard.
    shards: Sequence[Tensor] = ()
    # Whether it may draw random numbers. All ranks then use rank 0's generator state.
    uses_rng = False
    # Whether some terms are merged from several ranks' parts, as the second direction of two towers is.
    merges_across_ranks = False
    # The keys of its `PartialLoss.stats`, if they are known in advance.
    stats: Collection[str] = ()

    def settings(self) -> Settings:
        """The hyperparameters that the ranks compare in each call."""
        return {}

    def compute_partial(self, batch: Batch) -> PartialLoss:
        """The sums and counts of the anchors in `batch.local`. Their keys must be the same on every rank."""
        raise NotImplementedError

    def finalize(self, partial_loss: PartialLoss) -> object:
        """The result, from the sums of the global batch. By default, sums["loss"] / counts["loss"]."""
        if not partial_loss.sums:
            return partial_loss.result
        return partial_loss.sums["loss"] / at_least_one(partial_loss.counts["loss"])

    def non_finite_result(self, nan: Tensor) -> object:
        """The result of a call in which some rank had a non-finite row."""
        return nan

    def check_labels(self, batch: Batch) -> None:
        """Raises if the global labels are clearly a mistake. Runs in the module's first training call."""

    def find_likely_mistake(self, batch: Batch) -> str | None:
        """Returns a warning, or None. Runs in the module's first training call, and may sync the device."""
        return None
