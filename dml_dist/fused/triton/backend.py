"""Launches the Triton kernels, and sums the partial results of their programs."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..masks import AllNegative, PairType, Partners, SameLabel
from ..reductions import LOG2_E, Hinge, LogSumExp, Reduction, SelfWeighted, Softplus, Sum
from ..score_matrix import Layout, ScoreMatrix
from ..tiled.accumulator import Accumulator, RunningSums, Upstream
from ..tiled.backend import GradientMode, Gradients, TiledBackend
from ..tiled.products import PreparedRows
from . import kernels
from .inputs import KernelInputs, kernel_inputs

ONE_PASS_WIDTH = 256  # the widest gradient that a program can accumulate
PROGRAMS_PER_PROCESSOR = 2
INTERPRETER_PROCESSORS = 2
OPERAND_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
KINDS = {
    LogSumExp: kernels.LOGSUMEXP,
    SelfWeighted: kernels.CIRCLE,
    Sum: kernels.SUM,
    Hinge: kernels.HINGE,
    Softplus: kernels.SOFTPLUS,
}

Options = dict[str, Any]  # a kernel's compile-time arguments, and its numbers of warps and stages


class Launch(NamedTuple):
    kernel: Any
    programs: tuple[int, int]
    arguments: tuple[object, ...]
    options: Options


class SharedArguments(NamedTuple):
    """The leading arguments of both kernels. `kernels.forward_kernel` describes them."""

    rows: tuple[Tensor, Tensor, int, int]
    metric: tuple[Tensor | None, ...]
    labels: tuple[Tensor | None, ...]
    ranges: tuple[Tensor | None, ...]
    logit: tuple[Tensor, Tensor, float, float]


class TritonBackend(TiledBackend):
    """Each reduction is one kernel, which never writes a tile to memory.

    TiledBackend computes whatever has no kernel: other relations and reductions, score filters, and the
    gradient of rows that are too wide for one program.
    """

    def __init__(self, matrix: ScoreMatrix) -> None:
        super().__init__(matrix)
        self.is_narrow = matrix.anchors.shape[1] <= ONE_PASS_WIDTH
        self.matmul_dtype = matrix.matmul_dtype or matrix.anchors.dtype
        self._maxima: dict[tuple[Accumulator, int], Tensor] = {}  # in base e, by the first anchor's index
        self._by_kernel: set[Accumulator] = set()
        self._inputs: dict[int, list[KernelInputs]] = {}

    def forward(self, accumulators: Sequence[Accumulator]) -> None:
        if not all(map(self._has_kernel, accumulators)):
            super().forward(accumulators)
            return
        for accumulator in accumulators:
            self._reduce(accumulator)
        self._by_kernel.update(accumulators)

    def backward(self, upstream: Upstream) -> Gradients:
        has_kernels = self.is_narrow and self._by_kernel.issuperset(upstream.factors)
        if self.mode is GradientMode.IN_FORWARD or not has_kernels:
            return super().backward(upstream)
        grad_rows, grad_columns = (
            torch.zeros_like(each.rows, dtype=torch.float32) for each in self._operands
        )
        for accumulator, factors in upstream.factors.items():
            gradients = [(grad_rows, grad_columns), (grad_columns, grad_rows)]
            directions = zip(self._directions(accumulator), gradients, strict=False)
            for inputs, (grad_anchors, grad_references) in directions:
                grad_anchors[inputs.order] += self._gradient(accumulator, inputs, factors, holds_anchors=True)
                grad_references += self._gradient(accumulator, inputs, factors, holds_anchors=False)
        rows, columns = self._operands
        if self.matrix.references_are_anchors:
            scale_gradients = self.products.backward_through_normalization(grad_rows.add_(grad_columns), rows)
            return Gradients(grad_rows, None, self._grad_scale([scale_gradients]))
        scale_gradients = self.products.backward_through_normalization(grad_rows, rows)
        self.products.backward_through_normalization(grad_columns, columns)
        return Gradients(grad_rows, grad_columns, self._grad_scale([scale_gradients]))

    def launch(self, launch: Launch) -> None:
        device = self.matrix.anchors.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            launch.kernel[launch.programs](*launch.arguments, **launch.options)

    def _build_index(self, whole_rows: bool) -> None:
        """The kernels find the positives themselves."""

    def _has_kernel(self, accumulator: Accumulator) -> bool:
        relation = type(self.matrix.relation)
        knows_relation = relation in (SameLabel, Partners)
        knows_relation |= relation is AllNegative and accumulator.reduction.pair_type is PairType.NEGATIVES
        return knows_relation and type(accumulator.reduction) in KINDS and accumulator.score_filter is None

    @cached_property
    def _operands(self) -> tuple[PreparedRows, PreparedRows]:
        """The anchors and the references, as the kernels multiply them."""
        matrix = self.matrix
        anchors = matrix.anchors.detach().to(self.matmul_dtype)
        references = matrix.references[:].detach()
        if references.element_size() > self.matmul_dtype.itemsize:
            references = references.to(self.matmul_dtype)
        return (
            self.products.prepare_unnormalized(anchors, matrix.score.normalized),
            self.products.prepare_unnormalized(references, matrix.score.normalizes_references),
        )

    def _directions(self, accumulator: Accumulator) -> list[KernelInputs]:
        """The rows as anchors; then the columns, if they are anchors too."""
        labels = self._labels(accumulator.reduction.pair_type)
        if id(labels) not in self._inputs:
            rows, columns = self._operands
            count = self.matrix.shape[0]
            result = [kernel_inputs(slice(0, count), rows, columns, labels)]
            if self.matrix.layout is Layout.BOTH:
                mirrored = labels and SameLabel(labels.reference_labels, labels.labels)
                result.append(kernel_inputs(slice(count, self.matrix.size), columns, rows, mirrored))
            self._inputs[id(labels)] = result
        return self._inputs[id(labels)]

    def _labels(self, pair_type: PairType) -> SameLabel | None:
        """Labels whose equality gives the pairs of `pair_type`, or None if every pair is a negative."""
        relation = self.matrix.relation
        if isinstance(relation, Partners):
            has_ids = pair_type is PairType.NEGATIVES and relation.ids is not None
            return relation.ids if has_ids else self._partner_labels
        return relation if isinstance(relation, SameLabel) else None

    @cached_property
    def _partner_labels(self) -> SameLabel:
        assert isinstance(self.matrix.relation, Partners)
        rows, columns = (torch.arange(n, device=self.matrix.anchors.device) for n in self.matrix.shape)
        return SameLabel(rows + self.matrix.relation.first, columns)

    def _reduce(self, accumulator: Accumulator) -> None:
        needs_grad_anchor = self.mode is GradientMode.IN_FORWARD
        for inputs in self._directions(accumulator):
            accumulator.parts.append(self._sums(accumulator, inputs, needs_grad_anchor and self.is_narrow))
        accumulator.finalize()
        if needs_grad_anchor and not self.is_narrow:
            ones = self.matrix.anchors.new_ones(self.matrix.size)
            accumulator.sums.grad_anchor = self._backward_over_tiles(Upstream({accumulator: ones})).anchors

    def _sums(self, accumulator: Accumulator, inputs: KernelInputs, with_grad_anchor: bool) -> RunningSums:
        count, width = inputs.anchors.rows.shape
        is_hinge = isinstance(accumulator.reduction, Hinge)
        shared, options = self._arguments(accumulator.reduction, inputs)
        options |= {
            "GRAD_BIAS": accumulator.needs_grad_bias or is_hinge,
            "GRAD_SCALE": accumulator.needs_grad_scale,
        }
        programs = _programs(inputs.anchors.rows.device, options, count, len(inputs.references.rows))
        parts = self.matrix.anchors.new_empty(4, programs[1], count)
        grad_anchors = parts.new_empty(programs[1], count, width) if with_grad_anchor else None
        self.launch(Launch(kernels.forward_kernel, programs, (*shared, parts, grad_anchors), options))

        running_max = None
        if isinstance(accumulator.reduction, LogSumExp):
            running_max = self._maxima[accumulator, inputs.span.start] = parts[0].amax(0)
            decay = (parts[0] - running_max).exp_()
            parts[1:] *= decay
            grad_anchors = None if grad_anchors is None else grad_anchors.mul_(decay[..., None])
        total, grad_bias, grad_scale = parts[1:].sum(1)
        sign = self.matrix.score.sign  # the kernels work on plain distances, without the matrix's scale
        sums = RunningSums(
            running_max=None if running_max is None else running_max * LOG2_E,
            # The maximum's own term is 1, so the clamp changes only anchors without pairs.
            total=total if running_max is None else total.clamp(min=1),
            grad_bias=grad_bias if accumulator.needs_grad_bias else None,
            grad_scale=grad_scale * (sign * self.products.scale) if accumulator.needs_grad_scale else None,
            grad_anchor=None if grad_anchors is None else grad_anchors.sum(0) * sign,
            counts=grad_bias.long() if is_hinge else None,  # a hinge's derivatives are 1 or 0
            excluded=inputs.excluded(accumulator.reduction.pair_type),
        )
        back = inputs.order if isinstance(inputs.order, slice) else inputs.order.argsort()
        return RunningSums(**{name: field[back] for name, field in sums.tensors.items()})

    def _gradient(
        self, accumulator: Accumulator, inputs: KernelInputs, factors: Tensor, holds_anchors: bool
    ) -> Tensor:
        """The gradient of the normalised anchors, in their sorted order, or of the normalised references."""
        shared, options = self._arguments(accumulator.reduction, inputs)
        held, others = inputs.anchors.rows, inputs.references.rows
        if not holds_anchors:
            held, others = others, held
            if accumulator.reduction.pair_type is PairType.POSITIVES:
                shared = shared._replace(ranges=inputs.ranges_of_references())
        signed = factors[inputs.span][inputs.order] * self.matrix.score.sign
        upstream = self._maxima.get((accumulator, inputs.span.start), signed), signed
        programs = _programs(held.device, options, len(held), len(others))
        out = factors.new_empty(programs[1], *held.shape)
        options["HOLDS_ANCHORS"] = holds_anchors
        self.launch(Launch(kernels.gradient_kernel, programs, (*shared, upstream, out), options))
        return out.sum(0)

    def _arguments(self, reduction: Reduction, inputs: KernelInputs) -> tuple[SharedArguments, Options]:
        anchors, references = inputs.anchors, inputs.references
        is_positive = reduction.pair_type is PairType.POSITIVES
        zeros = self.matrix.anchors.new_zeros(self.matrix.size)
        scale = zeros[0] + reduction.scale * self.products.scale * self.matrix.score.sign
        biases = (zeros + reduction.bias)[inputs.span][inputs.order].contiguous()
        gamma, gap_or_cap = 1.0, 0.0
        if isinstance(reduction, SelfWeighted):
            gamma, gap_or_cap = abs(float(reduction.scale)), float(reduction.gap)
        elif isinstance(reduction, Softplus):
            gap_or_cap = min(reduction.cap, 1e30)
        shared = SharedArguments(
            rows=(anchors.rows, references.rows, len(anchors.rows), len(references.rows)),
            metric=(anchors.inverse_norms, references.inverse_norms, anchors.squares, references.squares),
            labels=(anchors.classes, references.classes, inputs.self_index if is_positive else None),
            ranges=tuple(inputs.class_ranges) if is_positive and inputs.class_ranges else (None, None, None),
            logit=(scale, biases, gamma, gap_or_cap),
        )
        tf32 = self.matmul_dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return shared, _block_sizes(anchors.rows, references.rows) | {
            "KIND": KINDS[type(reduction)].value,
            "POSITIVES": is_positive,
            "POWER": self.matrix.score.power or 0,
            "WIDTH": anchors.rows.shape[1],
            "DTYPE": OPERAND_TYPES[self.matmul_dtype],
            "PRECISION": "tf32" if tf32 else "ieee",
        }


def _block_sizes(anchors: Tensor, references: Tensor) -> Options:
    """Sizes that fit the 99 KiB of shared memory of the smallest sm_80-class device."""
    columns = min(max(triton.next_power_of_2(anchors.shape[1]), 16), ONE_PASS_WIDTH)
    row_bytes = columns * max(anchors.element_size(), references.element_size())
    if row_bytes <= 256:
        held, step = (128 if len(anchors) >= 1024 else 64), 64
    elif row_bytes <= 512:
        held, step = 64, 32
    else:
        held, step = 32, 16
    warps = 8 if held * columns >= 128 * 128 else 4
    return {"HELD": held, "STEP": step, "COLUMNS": columns, "num_warps": warps, "num_stages": 2}


def _programs(device: torch.device, options: Options, held: int, others: int) -> tuple[int, int]:
    """The launch grid: blocks of held rows, and the parts into which each block's loop is split."""
    blocks = triton.cdiv(held, options["HELD"])
    processors = INTERPRETER_PROCESSORS
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
    wanted = PROGRAMS_PER_PROCESSOR * processors // blocks
    return blocks, max(1, min(wanted, triton.cdiv(others, options["STEP"])))
