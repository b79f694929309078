"""A call's arguments as one objective sees them on one rank."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..base.tuples import Indices
from ..fused import backends
from ..fused.cross_rank import CrossRankOps
from ..fused.pairs import Pairs
from ..fused.relations import Relation
from ..fused.score import Score
from ..fused.score_matrix import Layout, References, ScoreMatrix
from ..queues.contents import Contents
from .routes import Method, Placement, Route

FIRST_TRAINING_CALL = "this is the module's first call that trains"  # a key of `Batch.flags`


@dataclass
class Batch:
    """The mappings are keyed by argument name. Embeddings have been cast to `dtype`."""

    local: Mapping[str, Tensor]  # the rows whose terms this rank evaluates
    gathered: Mapping[str, Tensor]  # every rank's rows in rank order, of the arguments that were gathered
    starts: Mapping[str, int]  # the index in `gathered` at which `local` starts
    counts: Mapping[str, list[int]]  # the number of rows on each rank
    flags: Mapping[str, bool]  # each is true if it is true on any rank
    has_all_anchors: bool  # True if `local` is the global batch
    rank: int
    route: Route
    dtype: torch.dtype  # float32 or float64
    given_dtype: torch.dtype  # of the embeddings as they were given
    autocast: torch.dtype | None = None  # the dtype of an accelerator's matmuls, under autocast
    cross_rank: CrossRankOps | None = None  # None if this rank evaluates the whole loss
    indices: Indices | None = None  # the given tuples of the anchors in `local`, which are numbered from 0
    all_indices: Indices | None = None
    queue: Contents | None = None

    @property
    def is_split(self) -> bool:
        """Whether other ranks evaluate other parts of the loss."""
        return self.cross_rank is not None

    def whole(self) -> "Batch":
        """The batch as one process would see it."""
        starts = dict.fromkeys(self.starts, 0)
        whole = replace(self, local=self.gathered, starts=starts, has_all_anchors=True, cross_rank=None)
        whole.indices = self.all_indices
        return whole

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
        """The pairs for a fused loss.

        `stored` references are a queue or class weights, in their own dtype.
        """
        operands = torch.promote_types(self.given_dtype, references.dtype) if stored else self.given_dtype
        matrix = ScoreMatrix(anchors, references, score, relation, layout, self.autocast or operands)
        make_backend = backends.in_triton if self.route.method is Method.TRITON else backends.in_pytorch
        shares_anchors = layout is Layout.BOTH or self.route.placement is Placement.LOCAL_REFERENCES
        return Pairs(matrix, make_backend, self.cross_rank if shares_anchors else None)
