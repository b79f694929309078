"""Connects the tiled backend to autograd.

The reductions of a loss may depend on each other, yet one pass over the tiles should serve all their
gradients. So each reduction takes a dummy tensor, the token, as an input, and its backward only records its
upstream gradient. Autograd reaches the token's node after all of them, and that node runs the pass.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ...base.autograd import Context, Number, needs_grad, refuse_double_backward
from ...base.tensors import without_autocast
from ..dense import reduce_masked
from ..masks import MaskedScores, PairType
from ..reductions import Reduction
from ..score_matrix import Backend, ReductionResult, ScoreFilter
from .accumulator import Accumulator, Upstream
from .backend import GradientMode, TiledBackend


class TiledAutograd(Backend):
    """If the positives are indexed, they are few, and their reductions use ordinary autograd."""

    def __init__(self, backend: TiledBackend) -> None:
        self.backend = backend
        self.has_whole_rows = backend.index is not None
        self._upstream = Upstream()
        self._token = None
        if backend.mode is not GradientMode.NONE:
            matrix = backend.matrix
            references = None
            if backend.mode is GradientMode.IN_BACKWARD and not matrix.references_are_anchors:
                references = matrix.references if isinstance(matrix.references, Tensor) else None
            self._token = _Rows.apply(self._upstream, backend, matrix.anchors, references, matrix.scale)

    def reduce(
        self, reductions: Sequence[Reduction], score_filter: ScoreFilter | None, with_grad_bias: bool
    ) -> list[ReductionResult]:
        accumulators = {
            number: Accumulator(reduction, score_filter, with_grad_bias)
            for number, reduction in enumerate(reductions)
            if reduction.pair_type is PairType.NEGATIVES or not self.has_whole_rows
        }
        if accumulators:
            with torch.no_grad():
                self.backend.forward(list(accumulators.values()))
        results = {
            number: self._result_with_grad(accumulator, reductions[number])
            for number, accumulator in accumulators.items()
        }
        if len(results) < len(reductions):
            positives = self.positives(score_filter)
            for number in set(range(len(reductions))) - set(results):
                results[number] = reduce_masked(reductions[number], positives, with_grad_bias)
        return [results[number] for number in range(len(reductions))]

    def positives(self, score_filter: ScoreFilter | None) -> MaskedScores:
        masked = self._positives
        if score_filter is None:
            return masked
        filtered_by = masked if score_filter.scored_by is None else score_filter.scored_by.positives(None)
        return score_filter.apply(PairType.POSITIVES, masked, filtered_by.scores.detach(), slice(None))

    @torch.no_grad()
    def hardest(self, pair_type: PairType) -> Tensor:
        return self.backend.hardest(pair_type)

    @torch.no_grad()
    def scores(self, rows: slice, columns: slice) -> Tensor:
        return self.backend.products.scores(rows, columns).scores

    @cached_property
    def _positives(self) -> MaskedScores:
        assert self.backend.index is not None
        with torch.no_grad():
            scores = self.backend.positive_scores()
            if self._token is not None:
                self.backend.save_positive_rows()
        if self._token is not None:
            scores = _Positives.apply(self._upstream, scores, self._token)
        return MaskedScores(scores, self.backend.index.excluded)

    def _result_with_grad(self, accumulator: Accumulator, reduction: Reduction) -> ReductionResult:
        inputs = self._token, reduction.scale, reduction.bias
        if accumulator.sums.total is not None and any(map(needs_grad, inputs)):
            value = _Value.apply(self._upstream, accumulator, *inputs)
        else:
            value = accumulator.value()
        sums = accumulator.sums
        grad_bias = None if sums.grad_bias is None else accumulator.per_total(sums.grad_bias)
        return ReductionResult(value, self.backend.num_pairs(accumulator), sums.counts, grad_bias)


class _Rows(torch.autograd.Function):
    """Returns the token. Its backward computes the gradients of the rows and of the matrix's scale."""

    @staticmethod
    def forward(
        ctx: Context,
        upstream: Upstream,
        backend: TiledBackend,
        anchors: Tensor,
        references: Tensor | None,
        scale: Number,
    ) -> Tensor:
        ctx.upstream = upstream
        ctx.backend = backend
        ctx.set_materialize_grads(False)
        # Saved only so that autograd detects in-place changes.
        ctx.save_for_backward(anchors, references, scale if isinstance(scale, Tensor) else None)
        return anchors.new_empty(())

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, _: None) -> tuple[Tensor | None, ...]:
        anchors = ctx.saved_tensors[0]
        with without_autocast(anchors.device):
            return None, None, *ctx.backend.backward(ctx.upstream.take())


class _Value(torch.autograd.Function):
    """Returns the value of a finalized accumulator."""

    @staticmethod
    def forward(
        ctx: Context,
        upstream: Upstream,
        accumulator: Accumulator,
        token: Tensor | None,
        scale: Number,
        bias: Number,
    ) -> Tensor:
        ctx.upstream = upstream
        ctx.accumulator = accumulator
        ctx.save_for_backward(*(number for number in (scale, bias) if isinstance(number, Tensor)))
        return accumulator.value()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, grad_value: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        _ = ctx.saved_tensors  # raises if the scale or the bias was changed in place
        accumulator = ctx.accumulator
        grad_total = accumulator.per_total(grad_value)
        ctx.upstream.factors[accumulator] = grad_total * accumulator.reduction.scale
        grad_scale = grad_bias = None
        if ctx.needs_input_grad[3]:
            grad_scale = (grad_total * accumulator.sums.grad_scale).sum()
        if ctx.needs_input_grad[4]:
            by_anchor = grad_total * accumulator.sums.grad_bias
            grad_bias = by_anchor.sum_to_size(accumulator.reduction.bias.shape)
        return None, None, None, grad_scale, grad_bias


class _Positives(torch.autograd.Function):
    """Returns the scores of the indexed positives."""

    @staticmethod
    def forward(ctx: Context, upstream: Upstream, scores: Tensor, token: Tensor) -> Tensor:
        ctx.upstream = upstream
        return scores.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, grad_scores: Tensor) -> tuple[None, ...]:
        refuse_double_backward()
        ctx.upstream.grad_positives = grad_scores
        return None, None, None
