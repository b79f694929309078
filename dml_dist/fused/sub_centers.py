"""A backend for classes with several sub-centres, of which only the closest to the anchor counts."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..base.chunked import chunk_budget
from .dense import Dense
from .reductions import Reduction
from .relations import SameLabel
from .score import Score
from .score_matrix import Backend, ReductionResult, ScoreFilter


class SubCenterBackend(Backend):
    """Runs the dense backend on one block of classes at a time, under activation checkpointing."""

    has_whole_rows = False

    def __init__(
        self, anchors: Tensor, labels: Tensor, groups: Tensor, group_labels: Tensor, score: Score
    ) -> None:
        """`groups` is (groups, members, width)."""
        self.anchors = anchors
        self.labels = labels
        self.score = score
        numel_per_group = groups.shape[1] * max(anchors.shape)
        size = max(1, chunk_budget(anchors) // numel_per_group)
        self.blocks = list(zip(groups.split(size), group_labels.split(size), strict=True))

    def reduce(
        self, reductions: Sequence[Reduction], score_filter: ScoreFilter | None, with_grad_bias: bool
    ) -> list[ReductionResult]:
        assert score_filter is None and not with_grad_bias
        by_block = [
            checkpoint(self._reduce_block, reductions, *block, use_reentrant=False, preserve_rng_state=False)
            for block in self.blocks
        ]
        return [_merge_blocks(*pair) for pair in zip(reductions, zip(*by_block, strict=True), strict=True)]

    def _reduce_block(
        self, reductions: Sequence[Reduction], groups: Tensor, labels: Tensor
    ) -> list[ReductionResult]:
        scores = self.score.matrix(self.anchors, groups.flatten(0, 1).to(self.anchors.dtype))
        closest = scores.unflatten(1, groups.shape[:2]).max(2).values
        return Dense(closest, SameLabel(self.labels, labels)).reduce(reductions, None, with_grad_bias=False)


def _merge_blocks(reduction: Reduction, parts: Sequence[ReductionResult]) -> ReductionResult:
    values = torch.stack([part.value for part in parts])
    running_max = values.detach().amax(0)
    num_pairs = torch.stack([part.num_pairs.long() for part in parts]).sum(0)
    total = reduction.summand(values, running_max).sum(0)
    return ReductionResult(reduction.from_total(total, running_max), num_pairs)
