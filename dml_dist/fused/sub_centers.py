"""The backend for classes with several sub-centres, of which only the closest counts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..base.autograd import Number
from ..base.chunked import chunk_budget
from ..base.recomputed import Piece, add_recomputed
from ..base.tensors import split_range
from .dense import Dense
from .masks import SameLabel
from .operations import dot_products, unit_rows
from .reductions import Reduction
from .score_matrix import Backend, ReductionResult, ScoreFilter


class SubCenterBackend(Backend):
    """Dense on blocks of classes, which backward recomputes."""

    has_whole_rows = False

    def __init__(self, anchors: Tensor, labels: Tensor, groups: Tensor, classes: Tensor) -> None:
        """`groups` is (classes, sub-centres, width). The scores are cosines."""
        self.anchors = unit_rows(anchors)
        self.labels = labels
        self.groups = groups
        self.classes = classes

    def reduce(
        self, reductions: Sequence[Reduction], score_filter: ScoreFilter | None, with_grad_bias: bool
    ) -> list[ReductionResult]:
        assert score_filter is None and not with_grad_bias

        def reduce_block(piece: Piece, groups: Tensor, anchors: Tensor, scales: list[Number]) -> Tensor:
            dense = Dense(_closest(anchors, groups), SameLabel(self.labels, self.classes[piece.rows]))
            scaled = [replace(each, scale=scale) for each, scale in zip(reductions, scales, strict=True)]
            results = dense.reduce(scaled, None, with_grad_bias=False)
            return torch.stack([torch.stack([result.value, result.num_pairs]) for result in results])

        size = max(1, chunk_budget(self.anchors) // (self.groups.shape[1] * max(self.anchors.shape)))
        spans = split_range(len(self.groups), size) or [slice(0, 0)]
        pieces = [Piece(number, span, number) for number, span in enumerate(spans)]
        zeros = self.anchors.new_zeros(len(pieces), len(reductions), 2, len(self.anchors))
        scales = [each.scale for each in reductions]
        by_block = add_recomputed(zeros, reduce_block, pieces, self.groups, self.anchors, scales)
        return [
            _merge(each, *parts.unbind(1)) for each, parts in zip(reductions, by_block.unbind(1), strict=True)
        ]


def _closest(anchors: Tensor, groups: Tensor) -> Tensor:
    centres = unit_rows(groups.transpose(0, 1).to(anchors.dtype).contiguous())
    closest, *others = (dot_products(anchors, each) for each in centres)
    for scores in others:  # as in `max`, the first of equal scores gets the gradient
        closest = closest + (scores - closest).relu_()
    return closest


def _merge(reduction: Reduction, values: Tensor, num_pairs: Tensor) -> ReductionResult:
    """Both are (blocks, anchors)."""
    running_max = values.detach().amax(0)
    total = reduction.summand(values, running_max).sum(0)
    return ReductionResult(reduction.from_total(total, running_max), num_pairs.detach().long().sum(0))
