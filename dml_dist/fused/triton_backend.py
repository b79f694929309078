"""Sweeps by the Triton kernels: their arguments, their grids, and the sum over their parts."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .blockwise import finish_logsumexp
from .grid import Grid, Side
from .metric import Metric
from .sweep import Kind, Sweep, Swept, Wanted
from .triton_kernels import sweep_forward, sweep_gradient

ONE_PASS_WIDTH = 256  # the widest gradient that a program can accumulate
PROGRAMS_PER_PROCESSOR = 2
INTERPRETER_PROCESSORS = 2
OPERAND_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Launch(NamedTuple):
    kernel: Any
    programs: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


@dataclass
class TritonBackend:
    """Multiplies in `operands`, the dtype of the user's embeddings, and accumulates in float32."""

    operands: torch.dtype

    def forward(self, grid: Grid, sweep: Sweep, wanted: Wanted) -> Swept:
        anchors, width = grid.anchors.shape
        one_pass, hinge = wanted.anchors and width <= ONE_PASS_WIDTH, sweep.kind is Kind.HINGE
        shared, options = self._arguments(grid, sweep)
        programs = _programs(grid, options, anchors, len(grid.refs))
        sums = grid.anchors.new_empty(4, programs[1], anchors)
        directions = grid.anchors.new_empty(programs[1], anchors, width) if one_pass else None
        extras = {"SLOPE": wanted.offset or hinge, "MOMENT": wanted.scale}
        self.launch(Launch(sweep_forward, programs, (*shared, sums, directions), options | extras))

        peaks, parts = sums[0], sums[1:]
        peak = peaks.amax(0)
        if sweep.kind.exponential:
            decay = (peaks - peak).exp_()
            parts = parts * decay
            directions = None if directions is None else directions.mul_(decay[..., None])
        total, slope, moment = parts.sum(1)
        out = Swept(
            total.clone(),
            active=parts[1].long().sum(0) if hinge else None,
            direction=None if directions is None else directions.sum(0),
            moment=moment if wanted.scale else None,
            slope=slope if wanted.offset else None,
        )
        if sweep.kind.exponential:
            finish_logsumexp(out, peak)
        if wanted.anchors and not one_pass:
            out.direction = self._gradient(grid, shared, options, (out.value, torch.ones_like(total)), True)
        return out

    def backward(self, grid: Grid, sweep: Sweep, swept: Swept, factor: Tensor) -> tuple[Tensor, Tensor]:
        shared, options = self._arguments(grid, sweep)
        upstream = swept.value.contiguous(), factor.contiguous()
        to_anchors = self._gradient(grid, shared, options, upstream, True)
        if grid.classes is not None and sweep.side is Side.POSITIVES:
            # A class is numbered by its first anchor, so its number is where its anchors begin.
            first = grid.classes.of_refs[grid.classes.ref_order]
            end = torch.searchsorted(grid.classes.of_anchors, first, right=True)
            shared = (*shared[:3], (grid.classes.ref_order, first, end), shared[4])
        return to_anchors, self._gradient(grid, shared, options, upstream, False)

    def launch(self, launch: Launch) -> None:
        device = launch.arguments[0][0].device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            launch.kernel[launch.programs](*launch.arguments, **launch.options)

    def _gradient(
        self, grid: Grid, shared: tuple[Any, ...], options: dict[str, Any], upstream: Any, of_anchors: bool
    ) -> Tensor:
        held, others = (grid.anchors, grid.refs) if of_anchors else (grid.refs, grid.anchors)
        blocks, parts = _programs(grid, options, len(held), len(others))
        out = grid.anchors.new_empty(parts, *held.shape)
        programs = blocks, parts, triton.cdiv(held.shape[1], options["COLUMNS"])
        extras = {"HOLDS_ANCHORS": of_anchors}
        self.launch(Launch(sweep_gradient, programs, (*shared, upstream, out), options | extras))
        return out[0] if parts == 1 else out.sum(0)

    def _arguments(self, grid: Grid, sweep: Sweep) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # Rows are multiplied as given and normalised in the kernel. A queue is cast there too.
        given_anchors, given_refs = grid.unnormalized
        anchors = (grid.anchors if given_anchors is None else given_anchors).to(self.operands).contiguous()
        refs = grid.refs if given_refs is None else given_refs
        refs = (refs if grid.raw_refs else refs.to(self.operands)).contiguous()
        anchor_scales, anchor_squares = _scales_and_squares(anchors, given_anchors is not None, grid.metric)
        ref_scales, ref_squares = _scales_and_squares(refs, given_refs is not None, grid.metric)
        classes, positives = grid.classes, False
        labels: tuple[Tensor | None, ...] = None, None, None
        walk: tuple[Tensor | None, ...] = None, None, None
        if classes is not None:
            positives = sweep.side is Side.POSITIVES
            labels = classes.of_anchors.int(), classes.of_refs.int(), classes.own if positives else None
            walk = (classes.ref_order, classes.first, classes.end) if positives else walk
        like = grid.anchors
        logit = _filled(like, (), sweep.scale), _filled(like, (len(like),), sweep.offset)
        shared = (
            (anchors, refs, len(anchors), len(refs)),
            (anchor_scales, ref_scales, anchor_squares, ref_squares),
            labels,
            walk,
            (*logit, float(sweep.gamma), float(sweep.gap)),
        )
        tf32 = self.operands == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return shared, _tiling(anchors, refs) | {
            "KIND": int(sweep.kind),
            "POSITIVES": positives,
            "POWER": grid.metric.power or 0,
            "WIDTH": anchors.shape[1],
            "DTYPE": OPERAND_TYPES[self.operands],
            "PRECISION": "tf32" if tf32 else "ieee",
        }


def _tiling(anchors: Tensor, refs: Tensor) -> dict[str, Any]:
    """Sizes that fit the 99 KiB of shared memory of the smallest sm_80-class device."""
    columns = min(max(triton.next_power_of_2(anchors.shape[1]), 16), ONE_PASS_WIDTH)
    row_bytes = columns * max(anchors.element_size(), refs.element_size())
    held = 128 if row_bytes <= 256 and len(anchors) >= 1024 else 64 if row_bytes <= 512 else 32
    step = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    warps = 8 if held * columns >= 128 * 128 else 4
    return {"HELD": held, "STEP": step, "COLUMNS": columns, "num_warps": warps, "num_stages": 2}


def _programs(grid: Grid, options: dict[str, Any], held: int, others: int) -> tuple[int, int]:
    """How many blocks of held rows there are, and into how many parts each one's walk is split."""
    device, blocks = grid.anchors.device, triton.cdiv(held, options["HELD"])
    processors = INTERPRETER_PROCESSORS
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
    wanted = PROGRAMS_PER_PROCESSOR * processors // blocks
    return blocks, max(1, min(wanted, triton.cdiv(others, options["STEP"])))


def _scales_and_squares(
    rows: Tensor, normalized: bool, metric: Metric
) -> tuple[Tensor | None, Tensor | None]:
    """What normalises each row, and its squared length after that, as far as the metric needs them."""
    if not normalized and not metric.euclidean:
        return None, None
    norms = torch.linalg.vector_norm(
        rows, dim=1, dtype=torch.promote_types(rows.dtype, torch.float32)
    ).float()
    # A zero row needs no scale, and one of 1e12 would swamp the other weights of its tile in float16.
    scales = torch.where(norms > 0, norms.clamp(min=1e-12), 1).reciprocal_() if normalized else None
    if not metric.euclidean:
        return scales, None
    return scales, (norms if scales is None else norms * scales).square_()


def _filled(like: Tensor, shape: tuple[int, ...], value: float | Tensor) -> Tensor:
    return value.detach().contiguous() if isinstance(value, Tensor) else like.new_full(shape, value)
