"""The walk by Triton kernels: their arguments, their grids, and the sum over their parts."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reductions import LOG2_E, Hinge, LogSumExp, Reduction, SelfWeighted, Softplus, Sum
from ..relations import AllNegative, Partners, SameLabel, Side
from ..score_matrix import Grid, Layout
from ..tiled.accumulator import Sums, Sweep, Upstream
from ..tiled.backend import Gradients, Walk
from ..tiled.products import Operand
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
    """What both kernels take first. triton_kernels.sweep_forward describes them."""

    rows: tuple[Tensor, Tensor, int, int]
    metric: tuple[Tensor | None, ...]
    labels: tuple[Tensor | None, ...]
    walk: tuple[Tensor | None, ...]
    logit: tuple[Tensor, Tensor, float, float]


class TritonWalk(Walk):
    """Each reduction is one kernel that never writes a tile.

    The plain walk serves whatever has no kernel: another relation or reduction, a band, and the gradient of
    rows that are too wide for a program to hold.
    """

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self.is_narrow = grid.anchors.shape[1] <= ONE_PASS_WIDTH
        self.operands = grid.operands or grid.anchors.dtype
        self._peaks: dict[tuple[Sweep, int], Tensor] = {}  # as the kernels gave them, by the first anchor
        self._by_kernel: set[Sweep] = set()
        self._inputs: dict[int, list[KernelInputs]] = {}

    def forward(self, sweeps: Sequence[Sweep]) -> None:
        if not all(map(self._has_kernel, sweeps)):
            super().forward(sweeps)
            return
        for sweep in sweeps:
            self._reduce(sweep)
        self._by_kernel.update(sweeps)

    def backward(self, upstream: Upstream) -> Gradients:
        if self.is_single_pass or not self.is_narrow or not self._by_kernel.issuperset(upstream.factors):
            return super().backward(upstream)
        of_rows, of_columns = (torch.zeros_like(side.rows, dtype=torch.float32) for side in self._sides)
        for sweep, factors in upstream.factors.items():
            gradients = [(of_rows, of_columns), (of_columns, of_rows)]
            for inputs, (of_anchors, of_references) in zip(self._directions(sweep), gradients, strict=False):
                of_anchors[inputs.order] += self._gradient(sweep, inputs, factors, holds_anchors=True)
                of_references += self._gradient(sweep, inputs, factors, holds_anchors=False)
        rows, columns = self._sides
        if self.is_square:
            moments = self.products.to_given_rows(of_rows.add_(of_columns), rows)
            return Gradients(of_rows, None, self.gain_gradient([moments]))
        moments = self.products.to_given_rows(of_rows, rows)
        self.products.to_given_rows(of_columns, columns)
        return Gradients(of_rows, of_columns, self.gain_gradient([moments]))

    def launch(self, launch: Launch) -> None:
        device = self.grid.anchors.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            launch.kernel[launch.programs](*launch.arguments, **launch.options)

    def _index(self, whole_rows: bool) -> None:
        """The kernels find the positives themselves."""

    def _has_kernel(self, sweep: Sweep) -> bool:
        relation = type(self.grid.relation)
        knows_relation = relation in (SameLabel, Partners)
        knows_relation |= relation is AllNegative and sweep.reduction.side is Side.NEGATIVES
        return knows_relation and type(sweep.reduction) in KINDS and sweep.band is None

    @cached_property
    def _sides(self) -> tuple[Operand, Operand]:
        """The rows and the columns of the score matrix."""
        grid = self.grid
        anchors = grid.anchors.detach().to(self.operands)
        references = grid.references[:].detach()
        if references.element_size() > self.operands.itemsize:
            references = references.to(self.operands)
        return (
            self.products.undivided(anchors, grid.score.normalized),
            self.products.undivided(references, grid.score.normalizes_references),
        )

    def _directions(self, sweep: Sweep) -> list[KernelInputs]:
        """The rows as anchors; then the columns, if they are anchors too."""
        labels = self._labels(sweep.reduction.side)
        if id(labels) not in self._inputs:
            rows, columns = self._sides
            count = self.grid.shape[0]
            found = [kernel_inputs(slice(0, count), rows, columns, labels)]
            if self.grid.layout is Layout.BOTH:
                mirrored = labels and SameLabel(labels.reference_labels, labels.labels)
                found.append(kernel_inputs(slice(count, self.grid.size), columns, rows, mirrored))
            self._inputs[id(labels)] = found
        return self._inputs[id(labels)]

    def _labels(self, side: Side) -> SameLabel | None:
        """The relation on that side, as labels."""
        relation = self.grid.relation
        if isinstance(relation, Partners):
            has_ids = side is Side.NEGATIVES and relation.ids is not None
            return relation.ids if has_ids else self._partner_labels
        return relation if isinstance(relation, SameLabel) else None

    @cached_property
    def _partner_labels(self) -> SameLabel:
        assert isinstance(self.grid.relation, Partners)
        rows, columns = (torch.arange(count, device=self.grid.anchors.device) for count in self.grid.shape)
        return SameLabel(rows + self.grid.relation.first, columns)

    def _reduce(self, sweep: Sweep) -> None:
        wants_direction = self.is_single_pass and self.wants_anchors
        for inputs in self._directions(sweep):
            sweep.runs[inputs.span.start] = self._sums(sweep, inputs, wants_direction and self.is_narrow)
        sweep.finish()
        if wants_direction and not self.is_narrow:
            ones = self.grid.anchors.new_ones(self.grid.size)
            sweep.sums.direction = self.pull_tiles(Upstream({sweep: ones})).anchors

    def _sums(self, sweep: Sweep, inputs: KernelInputs, with_direction: bool) -> Sums:
        count, width = inputs.anchors.rows.shape
        is_hinge = isinstance(sweep.reduction, Hinge)
        shared, options = self._arguments(sweep.reduction, inputs)
        options |= {"SLOPE": sweep.wants_slope or is_hinge, "MOMENT": sweep.wants_moment}
        programs = _programs(inputs.anchors.rows.device, options, count, len(inputs.references.rows))
        parts = self.grid.anchors.new_empty(4, programs[1], count)
        directions = parts.new_empty(programs[1], count, width) if with_direction else None
        self.launch(Launch(kernels.sweep_forward, programs, (*shared, parts, directions), options))

        peak = None
        if isinstance(sweep.reduction, LogSumExp):
            peak = self._peaks[sweep, inputs.span.start] = parts[0].amax(0)
            decay = (parts[0] - peak).exp_()
            parts[1:] *= decay
            directions = None if directions is None else directions.mul_(decay[..., None])
        total, slope, moment = parts[1:].sum(1)
        sign = self.grid.score.sign  # the kernels' cells are plain distances, and lack the grid's gain
        sums = Sums(
            peak=None if peak is None else peak * LOG2_E,
            # The peak's own term is 1, so the clamp changes only anchors without cells.
            total=total if peak is None else total.clamp(min=1),
            slope=slope if sweep.wants_slope else None,
            moment=moment * (sign * self.products.gain) if sweep.wants_moment else None,
            direction=None if directions is None else directions.sum(0) * sign,
            counts=slope.long() if is_hinge else None,  # a hinge's slopes are 1 or 0
            dropped=inputs.dropped(sweep.reduction.side),
        )
        back = inputs.order if isinstance(inputs.order, slice) else inputs.order.argsort()
        return Sums(**{name: field[back] for name, field in vars(sums).items() if field is not None})

    def _gradient(self, sweep: Sweep, inputs: KernelInputs, factors: Tensor, holds_anchors: bool) -> Tensor:
        """That of the compared anchors, in their sorted order, or that of the compared references."""
        shared, options = self._arguments(sweep.reduction, inputs)
        held, others = inputs.anchors.rows, inputs.references.rows
        if not holds_anchors:
            held, others = others, held
            if sweep.reduction.side is Side.POSITIVES:
                shared = shared._replace(walk=inputs.runs_of_references())
        signed = factors[inputs.span][inputs.order] * self.grid.score.sign
        upstream = self._peaks.get((sweep, inputs.span.start), signed), signed
        programs = _programs(held.device, options, len(held), len(others))
        out = factors.new_empty(programs[1], *held.shape)
        options["HOLDS_ANCHORS"] = holds_anchors
        self.launch(Launch(kernels.sweep_gradient, programs, (*shared, upstream, out), options))
        return out.sum(0)

    def _arguments(self, reduction: Reduction, inputs: KernelInputs) -> tuple[SharedArguments, Options]:
        anchors, references = inputs.anchors, inputs.references
        of_positives = reduction.side is Side.POSITIVES
        zeros = self.grid.anchors.new_zeros(self.grid.size)
        gain = zeros[0] + reduction.gain * self.products.gain * self.grid.score.sign
        offsets = (zeros + reduction.offset)[inputs.span][inputs.order].contiguous()
        gamma, gap_or_cap = 1.0, 0.0
        if isinstance(reduction, SelfWeighted):
            gamma, gap_or_cap = abs(float(reduction.gain)), float(reduction.gap)
        elif isinstance(reduction, Softplus):
            gap_or_cap = min(reduction.cap, 1e30)
        shared = SharedArguments(
            rows=(anchors.rows, references.rows, len(anchors.rows), len(references.rows)),
            metric=(anchors.scales, references.scales, anchors.squares, references.squares),
            labels=(anchors.classes, references.classes, inputs.own if of_positives else None),
            walk=tuple(inputs.runs) if of_positives and inputs.runs else (None, None, None),
            logit=(gain, offsets, gamma, gap_or_cap),
        )
        tf32 = self.operands == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return shared, _block_sizes(anchors.rows, references.rows) | {
            "KIND": KINDS[type(reduction)].value,
            "POSITIVES": of_positives,
            "POWER": self.grid.score.power or 0,
            "WIDTH": anchors.rows.shape[1],
            "DTYPE": OPERAND_TYPES[self.operands],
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
    """How many blocks of held rows there are, and into how many parts each one's walk is split."""
    blocks = triton.cdiv(held, options["HELD"])
    processors = INTERPRETER_PROCESSORS
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
    wanted = PROGRAMS_PER_PROCESSOR * processors // blocks
    return blocks, max(1, min(wanted, triton.cdiv(others, options["STEP"])))
