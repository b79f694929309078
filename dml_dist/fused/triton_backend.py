"""The walk by Triton kernels: their arguments, their grids, and the sum over their parts."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import triton_kernels as kernels
from .grid import Grid, Layout
from .reductions import Hinge, LogSumExp, Partial, SelfWeighted, Softplus, Sum
from .relations import Labels, Partners, Relation, Side
from .walk import Sweep, Walk

ONE_PASS_WIDTH = 256  # the widest gradient that a program can accumulate
PROGRAMS_PER_PROCESSOR = 2
INTERPRETER_PROCESSORS = 2
OPERAND_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Launch(NamedTuple):
    kernel: Any
    programs: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


KINDS = {
    LogSumExp: kernels.LOGSUMEXP,
    SelfWeighted: kernels.CIRCLE,
    Sum: kernels.SUM,
    Hinge: kernels.HINGE,
    Softplus: kernels.SOFTPLUS,
}


class Rows(NamedTuple):
    """One side, as the kernels read it."""

    rows: Any
    scales: Any  # this and the rest: (n,) or None
    squares: Any
    labels: Any


class Direction(NamedTuple):
    """Anchors against references. With labels, the anchors are sorted by them, and `order` says how."""

    span: slice  # of the walk's anchors
    order: Any
    anchors: Rows  # whose labels number a class by its first anchor
    refs: Rows
    own: Tensor | None
    runs: tuple[Any, Any, Any]  # an anchor's class is the references runs[0][runs[1][i] : runs[2][i]]


class TritonWalk(Walk):
    """Each reduction is one kernel that never writes a tile. A gradient that is too wide for a program to
    hold is left to the plain walk, whose matrix products then serve all the reductions at once.
    """

    def __init__(self, grid: Grid, relation: Relation, must_list: bool = False) -> None:
        self.given, grid.divides_rows = relation, False
        self.narrow = grid.anchors.shape[1] <= ONE_PASS_WIDTH
        super().__init__(grid, relation)

    def forward(self, sweeps: Sequence[Sweep]) -> list[Partial]:
        if not self.grid.tiles:
            return super().forward(sweeps)
        results = []
        for sweep in sweeps:
            parts = {direction.span.start: self._reduce(sweep, direction) for direction in self._directions}
            results.append(result := self.joined(sweep, parts))
            sweep.peak = result.peak
            if "direction" in sweep.wanted and not self.narrow:
                result.sums["direction"] = self._direction_by_tiles(sweep)
        return results

    def backward(self, sweeps: Sequence[tuple[Sweep, Tensor]], wanted: Sequence[bool]) -> list[Any]:
        grid = self.grid
        if not self.narrow or not grid.tiles:
            return super().backward(sweeps, wanted)
        gradients = [
            torch.zeros(len(rows), grid.anchors.shape[1], device=grid.device) for rows in self._sides
        ]
        for sweep, factors in sweeps:
            for flipped, direction in enumerate(self._directions):
                shared, options = self._arguments(sweep, direction)
                peak = factors if sweep.peak is None else sweep.peak
                upstream = tuple(
                    values[direction.span][direction.order].contiguous() for values in (peak, factors)
                )
                gradients[flipped][direction.order] += self._gradient(shared, options, upstream, True)
                if sweep.reduction.side is Side.POSITIVES:
                    first = direction.refs.labels[direction.runs[0]]
                    end = torch.searchsorted(direction.anchors.labels, first, right=True)
                    shared = (*shared[:3], (direction.runs[0], first.long(), end), shared[4])
                gradients[1 - flipped] += self._gradient(shared, options, upstream, False)
        for gradient, side in zip(gradients, self._operands, strict=True):
            gradient /= 1 if side.after is None else side.after
        return [gradients[0].add_(gradients[1]), None] if grid.refs is grid.anchors else gradients

    def launch(self, launch: Launch) -> None:
        device = self.grid.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            launch.kernel[launch.programs](*launch.arguments, **launch.options)

    @cached_property
    def _operands(self) -> list[Any]:
        grid = self.grid
        return [
            grid.measured(grid.anchors, grid.temperature),
            grid.measured(grid.refs[:], unit=grid.score.unit_refs),
        ]

    @property
    def _sides(self) -> list[Tensor]:
        return [operand.rows for operand in self._operands]

    @cached_property
    def _directions(self) -> list[Direction]:
        grid, relation = self.grid, self.given
        labels: list[Any] = [None, None]
        numbers = torch.arange(max(grid.shape), device=grid.device)
        if isinstance(relation, Labels):
            labels = [relation.labels, relation.ref_labels]
        elif isinstance(relation, Partners):
            labels = [numbers[: grid.shape[0]] + relation.first, numbers[: grid.shape[1]]]
        sides = [
            Rows(
                side.rows
                if side.rows.element_size() <= grid.operands.itemsize
                else side.rows.to(grid.operands),
                None if side.after is None else side.after[:, 0].reciprocal(),
                side.squares[:, 0] if grid.score.euclidean else None,
                classes,
            )
            for side, classes in zip(self._operands, labels, strict=True)
        ]
        own = numbers[: grid.shape[0]] + grid.own if isinstance(grid.own, int) else grid.own
        found = [_sorted(slice(0, grid.shape[0]), sides[0], sides[1], own)]
        if grid.layout is Layout.BOTH:
            found.append(_sorted(slice(grid.shape[0], grid.size), sides[1], sides[0], None))
        return found

    def _reduce(self, sweep: Sweep, direction: Direction) -> Partial:
        (count, width), reduction = direction.anchors.rows.shape, sweep.reduction
        shared, options = self._arguments(sweep, direction)
        programs = _programs(self.grid.device, options, count, len(direction.refs.rows))
        sums = torch.empty(4, programs[1], count, device=self.grid.device)
        one_pass, hinge = "direction" in sweep.wanted and self.narrow, isinstance(reduction, Hinge)
        directions = sums.new_empty(programs[1], count, width) if one_pass else None
        extras = {"SLOPE": "slope" in sweep.wanted or hinge, "MOMENT": "moment" in sweep.wanted}
        self.launch(Launch(kernels.sweep_forward, programs, (*shared, sums, directions), options | extras))

        named = {"total": sums[1], "slope": sums[2], "moment": sums[3], "direction": directions}
        parts = {
            name: part
            for name, part in named.items()
            if name in {"total", *sweep.wanted} and part is not None
        }
        peaks = sums[0] if isinstance(reduction, LogSumExp) else None
        result = reduction.merge(Partial(parts, peaks, {"active": sums[2].long()} if hinge else {}))
        back = direction.order if isinstance(direction.order, slice) else direction.order.argsort()
        if result.peak is not None:  # the peak's own term is 1, so this changes only anchors without cells
            result.peak, result.sums["total"] = result.peak[back], result.sums["total"].clamp(min=1)
        for values in (result.sums, result.counts):
            values |= {name: each[back] for name, each in values.items()}
        return result

    def _gradient(
        self, shared: tuple[Any, ...], options: dict[str, Any], upstream: Any, of_anchors: bool
    ) -> Tensor:
        held, others = shared[0][:2] if of_anchors else shared[0][1::-1]
        programs = _programs(self.grid.device, options, len(held), len(others))
        out = torch.empty(programs[1], *held.shape, device=self.grid.device)
        extras = {"HOLDS_ANCHORS": of_anchors}
        self.launch(Launch(kernels.sweep_gradient, programs, (*shared, upstream, out), options | extras))
        return out.sum(0)

    def _arguments(self, sweep: Sweep, direction: Direction) -> tuple[tuple[Any, ...], dict[str, Any]]:
        grid, reduction, (span, order, anchors, refs, own, runs) = self.grid, sweep.reduction, direction
        positives = reduction.side is Side.POSITIVES
        gain, offset = (
            number.expand(shape)
            if isinstance(number, Tensor)
            else torch.full(shape, number, device=grid.device)
            for number, shape in ((reduction.gain, ()), (reduction.offset, (grid.size,)))
        )
        gamma = abs(float(reduction.gain)) if isinstance(reduction, SelfWeighted) else 1
        shape = float(gamma), float(getattr(reduction, "gap", min(getattr(reduction, "cap", 0), 1e30)))
        shared = (
            (anchors.rows, refs.rows, len(anchors.rows), len(refs.rows)),
            (anchors.scales, refs.scales, anchors.squares, refs.squares),
            (anchors.labels, refs.labels, own if positives else None),
            runs if positives else (None, None, None),
            (gain.float(), offset[span][order].float().contiguous(), *shape),
        )
        tf32 = grid.operands == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return shared, _tiling(anchors.rows, refs.rows) | {
            "KIND": KINDS[type(reduction)].value,
            "POSITIVES": positives,
            "POWER": grid.score.power or 0,
            "WIDTH": anchors.rows.shape[1],
            "DTYPE": OPERAND_TYPES[grid.operands],
            "PRECISION": "tf32" if tf32 else "ieee",
        }


def _sorted(span: slice, anchors: Rows, refs: Rows, own: Tensor | None) -> Direction:
    """So that the positives of neighbouring anchors lie side by side. Unmatched references come last."""
    order: Any = slice(None)
    runs: Any = None, None, None
    if anchors.labels is not None and refs.labels is not None:
        labels, order = anchors.labels.sort(stable=True)
        classes = torch.searchsorted(labels, labels, out_int32=True)
        nearest = torch.searchsorted(labels, refs.labels.contiguous(), out_int32=True).clamp_(
            max=len(labels) - 1
        )
        refs = refs._replace(labels=nearest.masked_fill_(labels[nearest] != refs.labels, len(labels)))
        ordered, ref_order = nearest.sort(stable=True)
        runs = (
            ref_order,
            torch.searchsorted(ordered, classes),
            torch.searchsorted(ordered, classes, right=True),
        )
        anchors = Rows(*(None if part is None else part[order] for part in anchors))._replace(labels=classes)
    anchors, refs = (
        Rows(*(None if part is None else part.contiguous() for part in side)) for side in (anchors, refs)
    )
    return Direction(span, order, anchors, refs, None if own is None else own[order], runs)


def _tiling(anchors: Tensor, refs: Tensor) -> dict[str, Any]:
    """Sizes that fit the 99 KiB of shared memory of the smallest sm_80-class device."""
    columns = min(max(triton.next_power_of_2(anchors.shape[1]), 16), ONE_PASS_WIDTH)
    row_bytes = columns * max(anchors.element_size(), refs.element_size())
    held = 128 if row_bytes <= 256 and len(anchors) >= 1024 else 64 if row_bytes <= 512 else 32
    step = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    warps = 8 if held * columns >= 128 * 128 else 4
    return {"HELD": held, "STEP": step, "COLUMNS": columns, "num_warps": warps, "num_stages": 2}


def _programs(device: torch.device, options: dict[str, Any], held: int, others: int) -> tuple[int, int]:
    """How many blocks of held rows there are, and into how many parts each one's walk is split."""
    blocks = triton.cdiv(held, options["HELD"])
    processors = INTERPRETER_PROCESSORS
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
    wanted = PROGRAMS_PER_PROCESSOR * processors // blocks
    return blocks, max(1, min(wanted, triton.cdiv(others, options["STEP"])))
