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
from ..masked_scores import Cells
from ..reductions import Reduction
from ..relations import Side
from ..score_matrix import Backend, Band, Reduced
from .accumulator import Sweep, Upstream
from .backend import Walk


class Taped(Backend):
    """Indexed positives are few, so their reductions run by definition, as on the dense backend."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.has_whole_rows = walk.index is not None
        self._upstream = Upstream()
        self._token = None
        if walk.wants_anchors or walk.wants_references:
            grid = walk.grid
            is_read_again = not (walk.is_single_pass or walk.is_square)
            references = grid.references if is_read_again and isinstance(grid.references, Tensor) else None
            self._token = _Rows.apply(self._upstream, walk, grid.anchors, references, grid.gain)

    def reduce(self, reductions: Sequence[Reduction], band: Band | None, with_slope: bool) -> list[Reduced]:
        sweeps = {
            number: Sweep(reduction, band, with_slope)
            for number, reduction in enumerate(reductions)
            if reduction.side is Side.NEGATIVES or not self.has_whole_rows
        }
        if sweeps:
            with torch.no_grad():
                self.walk.forward(list(sweeps.values()))
        results = {number: self._attached(sweep, reductions[number]) for number, sweep in sweeps.items()}
        if len(results) < len(reductions):
            positives = self.positives(band)
            for number in set(range(len(reductions))) - set(results):
                results[number] = reduce_cells(reductions[number], positives, with_slope)
        return [results[number] for number in range(len(reductions))]

    def positives(self, band: Band | None) -> Cells:
        cells = self._positives
        if band is None:
            return cells
        judged = cells if band.judge is None else band.judge.positives(None)
        return band.narrowed(Side.POSITIVES, cells, judged.scores.detach(), slice(None))

    @torch.no_grad()
    def hardest(self, side: Side) -> Tensor:
        return self.walk.hardest(side)

    @torch.no_grad()
    def scores(self, rows: slice, columns: slice) -> Tensor:
        return self.walk.products.scores(rows, columns).scores

    @cached_property
    def _positives(self) -> Cells:
        assert self.walk.index is not None
        with torch.no_grad():
            scores = self.walk.positive_scores()
            if self._token is not None:
                self.walk.keep_positive_rows()
        if self._token is not None:
            scores = _Positives.apply(self._upstream, scores, self._token)
        return Cells(scores, self.walk.index.dropped)

    def _attached(self, sweep: Sweep, reduction: Reduction) -> Reduced:
        inputs = self._token, reduction.gain, reduction.offset
        if sweep.sums.total is not None and any(map(needs_grad, inputs)):
            value = _Value.apply(self._upstream, sweep, *inputs)
        else:
            value = sweep.value()
        slope = None if sweep.sums.slope is None else sweep.per_total(sweep.sums.slope)
        return Reduced(value, self.walk.members(sweep), sweep.sums.counts, slope)


class _Rows(torch.autograd.Function):
    """Returns the token."""

    @staticmethod
    def forward(
        ctx: Context, upstream: Upstream, walk: Walk, anchors: Tensor, references: Tensor | None, gain: Number
    ) -> Tensor:
        ctx.upstream = upstream
        ctx.walk = walk
        ctx.set_materialize_grads(False)
        # So that autograd notices if they are changed in place.
        ctx.save_for_backward(anchors, references, gain if isinstance(gain, Tensor) else None)
        return anchors.new_empty(())

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, _: None) -> tuple[Tensor | None, ...]:
        anchors = ctx.saved_tensors[0]
        with without_autocast(anchors.device):
            return None, None, *ctx.walk.backward(ctx.upstream.take())


class _Value(torch.autograd.Function):
    """Returns a finished sweep's value."""

    @staticmethod
    def forward(
        ctx: Context, upstream: Upstream, sweep: Sweep, token: Tensor | None, gain: Number, offset: Number
    ) -> Tensor:
        ctx.upstream = upstream
        ctx.sweep = sweep
        ctx.save_for_backward(*(number for number in (gain, offset) if isinstance(number, Tensor)))
        return sweep.value()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, of_value: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        _ = ctx.saved_tensors  # raises if the gain or the offset has been changed in place
        sweep = ctx.sweep
        of_total = sweep.per_total(of_value)
        ctx.upstream.factors[sweep] = of_total * sweep.reduction.gain
        of_gain = of_offset = None
        if ctx.needs_input_grad[3]:
            of_gain = (of_total * sweep.sums.moment).sum()
        if ctx.needs_input_grad[4]:
            of_offset = (of_total * sweep.sums.slope).sum_to_size(sweep.reduction.offset.shape)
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
