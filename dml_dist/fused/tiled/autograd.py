"""A walk as a backend: its autograd nodes.

The reductions of a loss may depend on each other, yet they should share one backward walk. So each of them
hangs on a token that stands for the rows, and its own backward only notes its upstream gradient. Autograd
reaches the token last, and that node walks once for all that has been noted.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ...base.autograd import Context, Number, needs_grad, refuse_double_backward, without_autocast
from ..dense import reduce_cells
from ..masked_scores import MaskedScores
from ..reductions import Reduction
from ..relations import PairType
from ..score_matrix import Backend, ReductionResult, ScoreFilter
from .accumulator import Accumulator, Upstream
from .backend import TiledBackend


class TiledAutograd(Backend):
    """Indexed positives are few, so their reductions run by definition, as on the dense backend."""

    def __init__(self, backend: TiledBackend) -> None:
        self.backend = backend
        self.has_whole_rows = backend.index is not None
        self._upstream = Upstream()
        self._token = None
        if backend.wants_anchors or backend.wants_references:
            matrix = backend.matrix
            is_read_again = not (backend.is_single_pass or backend.is_square)
            references = (
                matrix.references if is_read_again and isinstance(matrix.references, Tensor) else None
            )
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
            number: self._attached(accumulator, reductions[number])
            for number, accumulator in accumulators.items()
        }
        if len(results) < len(reductions):
            positives = self.positives(score_filter)
            for number in set(range(len(reductions))) - set(results):
                results[number] = reduce_cells(reductions[number], positives, with_grad_bias)
        return [results[number] for number in range(len(reductions))]

    def positives(self, score_filter: ScoreFilter | None) -> MaskedScores:
        cells = self._positives
        if score_filter is None:
            return cells
        judged = cells if score_filter.scored_by is None else score_filter.scored_by.positives(None)
        return score_filter.apply(PairType.POSITIVES, cells, judged.scores.detach(), slice(None))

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
                self.backend.keep_positive_rows()
        if self._token is not None:
            scores = _Positives.apply(self._upstream, scores, self._token)
        return MaskedScores(scores, self.backend.index.excluded)

    def _attached(self, accumulator: Accumulator, reduction: Reduction) -> ReductionResult:
        inputs = self._token, reduction.scale, reduction.bias
        if accumulator.sums.total is not None and any(map(needs_grad, inputs)):
            value = _Value.apply(self._upstream, accumulator, *inputs)
        else:
            value = accumulator.value()
        grad_bias = (
            None if accumulator.sums.grad_bias is None else accumulator.per_total(accumulator.sums.grad_bias)
        )
        return ReductionResult(value, self.backend.num_pairs(accumulator), accumulator.sums.counts, grad_bias)


class _Rows(torch.autograd.Function):
    """Returns the token."""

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
        # So that autograd notices if they are changed in place.
        ctx.save_for_backward(anchors, references, scale if isinstance(scale, Tensor) else None)
        return anchors.new_empty(())

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, _: None) -> tuple[Tensor | None, ...]:
        anchors = ctx.saved_tensors[0]
        with without_autocast(anchors.device):
            return None, None, *ctx.backend.backward(ctx.upstream.take())


class _Value(torch.autograd.Function):
    """Returns a finished sweep's value."""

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
    def backward(ctx: Context, of_value: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        _ = ctx.saved_tensors  # raises if the gain or the offset has been changed in place
        accumulator = ctx.accumulator
        of_total = accumulator.per_total(of_value)
        ctx.upstream.factors[accumulator] = of_total * accumulator.reduction.scale
        of_gain = of_offset = None
        if ctx.needs_input_grad[3]:
            of_gain = (of_total * accumulator.sums.grad_scale).sum()
        if ctx.needs_input_grad[4]:
            of_offset = (of_total * accumulator.sums.grad_bias).sum_to_size(accumulator.reduction.bias.shape)
        return None, None, None, of_gain, of_offset


class _Positives(torch.autograd.Function):
    """Returns the scores of the indexed positives."""

    @staticmethod
    def forward(ctx: Context, upstream: Upstream, scores: Tensor, token: Tensor) -> Tensor:
        ctx.upstream = upstream
        return scores.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, of_scores: Tensor) -> tuple[None, ...]:
        refuse_double_backward()
        ctx.upstream.of_positives = of_scores
        return None, None, None
