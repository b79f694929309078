"""Differentiable reductions over anchors x references: what a fused loss is written in."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number, needs_grad, refuse_double_backward, without_autocast
from .grid import Grid, Layout, spans
from .merging import Peers, merge_across
from .reductions import Partial, Reduction
from .relations import Band, Relation
from .score import Score
from .walk import Sweep, Walk

Count = Tensor | int  # one for each anchor, or the same for all


class Reduced(NamedTuple):
    value: Tensor  # one for each anchor
    members: Count  # the cells that took part
    counts: dict[str, Tensor]


class Terms(NamedTuple):
    """One sub-loss. For each anchor: the sum of its terms, their number, and the number above zero."""

    total: Tensor
    size: Count
    nonzero: Tensor | None = None


class Outcome(NamedTuple):
    """A fused loss on some anchors, with the pairs that took part."""

    terms: dict[str, Terms]
    positives: Count
    negatives: Count


@dataclass
class Pairs:
    """With `peers`, the last `shared` anchors are the same on all of them, and their results are merged."""

    anchors: Tensor
    refs: Any
    score: Score
    relation: Relation
    dtype: torch.dtype
    operands: torch.dtype
    backend: type[Walk] = Walk
    layout: Layout = Layout.ROWS
    own: Tensor | int | None = None
    band: Band | None = None
    temperature: Number | None = None
    must_list: bool = False  # all of an anchor's positives have to come at once
    peers: Peers | None = None
    shared: int = 0

    def over(self, temperature: Number) -> "Pairs":
        """From now on, every score is divided by `temperature`. Call this before `reduce`."""
        self.temperature = temperature
        return self

    def reduce(self, *reductions: Reduction) -> list[Reduced]:
        """One walk for all of them."""
        if self.temperature is not None and not self._divides_rows:
            reductions = tuple(replace(one, gain=one.gain / self.temperature) for one in reductions)
        token, tape = self._root
        numbers = [number for one in reductions for number in (one.gain, one.offset)]
        sweeps = [self._sweep(one, tape) for one in reductions]
        merged = local = self.walk.forward(sweeps)
        directions = [result.sums.pop("direction", None) for result in local]
        if self.peers is not None:
            merged = merge_across(self.peers, self.walk, sweeps, local, self.shared)
        if token is None and not any(map(needs_grad, numbers)):
            values = [_value(result) for result in merged]
        else:
            values = _Reduce.apply(self, tape, sweeps, local, merged, directions, token, *numbers)
        return [
            Reduced(
                value,
                result.counts["members"] if "members" in result.counts else self.walk.members(one.side),
                result.counts,
            )
            for value, result, one in zip(values, merged, reductions, strict=True)
        ]

    def total(self, values: Tensor, mirror: bool | None = None) -> Tensor:
        """This rank's part of the sum over all the anchors, or over the rows or their `mirror` alone."""
        if self.peers is None and mirror is None:
            return values.sum()
        own, shared = values.split([len(values) - self.shared, self.shared])
        share = 1 if self.peers is None else 1 / self.peers.size
        if mirror is None:
            return torch.add(own.sum(), shared.sum(), alpha=share)
        return shared.sum() * share if mirror else own.sum()

    def count(self, counts: Count, mirror: bool = False) -> Count:
        """This rank's part of a count over the rows, or with `mirror` over the columns."""
        rows = self.anchors.shape[0]
        if self.peers is not None and self.peers.rank and (mirror or self.layout is not Layout.BOTH):
            return 0
        if isinstance(counts, int):
            return counts * (len(self.refs) if mirror else rows)
        if self.layout is Layout.BOTH:
            counts = counts[rows:] if mirror else counts[:rows]
        return counts.sum(dtype=torch.int64)

    @cached_property
    def walk(self) -> Walk:
        if self.band is not None and self.band.judge.grid.score == self.score:
            return self.band.judge
        anchors = self.anchors.detach()
        refs = self.refs.detach() if isinstance(self.refs, Tensor) else self.refs
        temperature = _plain(self.temperature) if self._divides_rows else None
        refs = anchors if self.refs is self.anchors else refs
        grid = Grid(anchors, refs, self.score, self.dtype, self.operands, self.layout, self.own, temperature)
        return self.backend(grid, self.relation, self.must_list)

    @property
    def _divides_rows(self) -> bool:
        """Dividing the anchors saves a pass over the cells, but a band's limits are in plain scores."""
        return not self.score.euclidean and self.band is None

    @cached_property
    def _root(self) -> tuple[Tensor | None, "_Tape"]:
        refs = self.refs if isinstance(self.refs, Tensor) and self.refs is not self.anchors else None
        temperature = self.temperature if self._divides_rows else None
        of_anchors = needs_grad(self.anchors) or needs_grad(temperature)
        wanted = of_anchors, of_anchors if self.refs is self.anchors else needs_grad(self.refs)
        one_pass = (
            self.walk.has_directions
            and not wanted[1]
            and self.layout is Layout.ROWS
            and self.refs is not self.anchors
        )
        tape = _Tape(self.walk.grid, None if one_pass else self.walk, wanted)
        return _Rows.apply(tape, self.anchors, refs, temperature) if any(wanted) else None, tape

    def _sweep(self, reduction: Reduction, tape: "_Tape") -> Sweep:
        wanted = {
            "moment": needs_grad(reduction.gain),
            "slope": needs_grad(reduction.offset),
            "direction" if tape.walk is None else "backward": any(tape.wanted),
        }
        if isinstance(reduction.gain, Tensor) or isinstance(reduction.offset, Tensor):
            reduction = replace(reduction, gain=_plain(reduction.gain), offset=_plain(reduction.offset))
        return Sweep(reduction, self.band, frozenset(name for name, needed in wanted.items() if needed))


def as_number(value: Any) -> Number:
    if isinstance(value, Tensor):
        return value.reshape(()) if value.ndim else value
    return float(value)


def _plain(number: Any) -> Any:
    return number.detach() if isinstance(number, Tensor) else number


def _value(result: Partial) -> Any:
    if result.peak is None or "total" not in result.sums:
        return result.sums.get("total", result.peak)
    return result.sums["total"].log().add_(result.peak)


@dataclass
class _Tape:
    """Backward reaches each reduction first, which leaves its factors here, and the rows last.

    So all the reductions of a loss, however they depend on each other, share the products of one walk.
    """

    grid: Grid
    walk: Walk | None  # None if forward has found the directions
    wanted: tuple[bool, bool]
    factors: dict[int, tuple[Any, Tensor]] = field(default_factory=dict)


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pairs: Pairs, tape: _Tape, *arguments: Any) -> Any:
        ctx.tape, (ctx.sweeps, local, merged, ctx.directions, _, *numbers) = tape, arguments
        ctx.dims = [getattr(number, "ndim", 0) for number in numbers]
        ctx.sums = [
            {k: v for k, v in one.sums.items() if k != "total" or one.peak is not None} for one in merged
        ]
        ctx.boosts = [None] * len(merged)
        if pairs.peers is not None:
            # Each rank counts a share of a shared anchor's term, and is the only one to reach its own cells.
            for number, (own, whole) in enumerate(zip(local, merged, strict=True)):
                boost = (
                    torch.ones_like(whole.sums["total"])
                    if own.peak is None
                    else (own.peak - whole.peak).exp_()
                )
                boost[len(boost) - pairs.shared :] *= pairs.peers.size
                ctx.boosts[number] = boost
        return tuple(map(_value, merged))

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        refuse_double_backward()
        gradients: list[Tensor | None] = []
        for number, (sweep, sums, upstream) in enumerate(zip(ctx.sweeps, ctx.sums, upstreams, strict=True)):
            upstream = upstream / sums["total"] if "total" in sums else upstream
            for name, dims in zip(("moment", "slope"), ctx.dims[2 * number :], strict=False):
                each = upstream * sums[name] if name in sums else None
                gradients.append(each if each is None or dims else each.sum())
            gain, boost = sweep.reduction.gain, ctx.boosts[number]
            factors = upstream * gain if isinstance(gain, Tensor) or gain != 1 else upstream
            source = ctx.directions[number] if ctx.tape.walk is None else sweep
            if source is not None:
                ctx.tape.factors[id(sweep)] = source, factors if boost is None else factors * boost
        return *[None] * 7, *gradients


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: _Tape, anchors: Tensor, refs: Tensor | None, temperature: Any) -> Tensor:
        ctx.tape = tape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(anchors, None if tape.walk is None else refs)  # so that changes are noticed
        return anchors.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        tape, (anchors, refs) = ctx.tape, ctx.saved_tensors
        grid, factors = tape.grid, list(tape.factors.values())
        tape.factors.clear()
        with without_autocast(grid.device):
            if tape.walk is not None:
                to_anchors, to_refs = tape.walk.backward(factors, tape.wanted)
            else:
                to_anchors, to_refs = _along_directions(grid, factors), None
            moment, found = None, [to_anchors, to_refs]
            given = [anchors, anchors if refs is None else refs]
            to_anchors, to_refs = (
                each if each is None or each.dtype == rows.dtype else torch.empty_like(each, dtype=rows.dtype)
                for each, rows in zip(found, given, strict=True)
            )
            if to_anchors is not None:
                moment = grid.finish(found[0], grid.left, to_anchors, ctx.needs_input_grad[3])
            for columns in () if to_refs is None else spans(grid.shape[1], grid.width):
                whole = grid.width >= grid.shape[1]
                part, out = (each if whole else each[columns] for each in (found[1], to_refs))
                grid.finish(part, grid.right(columns), part if to_refs is found[1] else out)
        if moment is not None:  # scores are homogeneous in the anchors, and in one over the temperature
            moment = moment / grid.temperature * (-0.5 if grid.refs is grid.anchors else -1)
        return None, to_anchors, to_refs, moment


def _along_directions(grid: Grid, factors: list[tuple[Tensor, Tensor]]) -> Tensor:
    total = None
    for direction, factor in factors:
        factor = factor[:, None] if grid.left.after is None else factor[:, None] / grid.left.after
        total = direction * factor if total is None else total.addcmul_(direction, factor)
    return torch.zeros_like(grid.anchors, dtype=grid.dtype) if total is None else total
