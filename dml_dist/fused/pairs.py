"""Differentiable reductions over anchors x references: what a fused loss is written in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number, needs_grad
from ..base.reading import Reading
from .grid import Grid, Layout
from .merging import Peers, merge_across
from .reductions import LogSumExp, Partial, Reduction
from .relations import Band, Relation, Side
from .score import Score
from .tape import Aligned, Reduce, Rows, Tape, value_of
from .walk import Sweep, Walk

LARGEST_LOGIT = 30  # its exponential, times or over any sum of such, is far from the limits of float32

Count = Tensor | int  # one for each anchor, or the same for all
Members = Callable[[], Count]  # the cells that took part, which are counted only if that is asked for


class Reduced(NamedTuple):
    value: Tensor  # one for each anchor
    members: Members
    counts: dict[str, Tensor]


class Terms(NamedTuple):
    """One sub-loss. For each anchor: the sum of its terms, their number, and the number above zero."""

    total: Tensor
    size: Count | Members
    nonzero: Count | None = None


class Outcome(NamedTuple):
    """A fused loss on some anchors, with the pairs that took part."""

    terms: dict[str, Terms]
    positives: Members
    negatives: Members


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
    reading: Reading | None = None

    def over(self, temperature: Number) -> "Pairs":
        """From now on, every score is divided by `temperature`. Call this before `reduce`."""
        self.temperature = temperature
        return self

    def reduce(self, *reductions: Reduction) -> list[Reduced]:
        """One walk for all of them."""
        if self.score.euclidean:
            reductions = tuple(replace(one, gain=-one.gain) for one in reductions)
        if self.temperature is not None and not self._divides_rows:
            reductions = tuple(replace(one, gain=one.gain / self.temperature) for one in reductions)
        token, tape = self._root
        numbers = [number for one in reductions for number in (one.gain, one.offset)]
        sweeps = [self._sweep(self._bounded(one), tape) for one in reductions]
        merged = local = self.walk.forward(sweeps)
        if self.score.unit_refs and any(map(_has_left_bounds, sweeps, local)):  # a user can assign any rows
            sweeps = [self._sweep(one, tape) for one in reductions]
            merged = local = self.walk.forward(sweeps)
        directions = [result.sums.pop("direction", None) for result in local]
        if self.peers is not None:
            merged = merge_across(self.peers, self.walk, sweeps, local, self.shared)
        if token is None and not any(map(needs_grad, numbers)):
            values = [value_of(result) for result in merged]
        else:
            values = Reduce.apply(
                (self.peers, self.shared), tape, sweeps, local, merged, directions, token, *numbers
            )
        return [
            Reduced(value, partial(self._members, result, one), result.counts)
            for value, result, one in zip(values, merged, reductions, strict=True)
        ]

    def aligned(self, others: Tensor) -> Tensor:
        """Each anchor's score with its own row of `others`, which are unit rows. For a dot product, where
        neither they nor the references need a gradient.
        """
        (token, tape), anchors = self._root, self.walk.grid.left
        scores = (anchors.rows * others).sum(1)
        scores = scores if anchors.after is None else scores.div_(anchors.after[:, 0])
        return scores if token is None else Aligned.apply(tape, scores, others, token)

    def closest(self) -> Number | None:
        """Each anchor's score with its own copy, where there is one: the closest cell, though of no pair."""
        if self.own is None:
            return None
        if self.score.euclidean or self.score.normalized:
            return int(self.score.is_cosine)
        return self.anchors.to(self.dtype).square().sum(1)

    def total(self, values: Tensor, mirror: bool | None = None) -> Tensor:
        """This rank's part of the sum over all the anchors, or over the rows or their `mirror` alone."""
        if self.peers is None and mirror is None:
            return values.sum()
        own, shared = values.split([len(values) - self.shared, self.shared])
        share = 1 if self.peers is None else 1 / self.peers.size
        if mirror is None:
            return torch.add(own.sum(), shared.sum(), alpha=share)
        return shared.sum() * share if mirror else own.sum()

    def count(self, counts: Count | Members, mirror: bool = False) -> Count:
        """This rank's part of a count over the rows, or with `mirror` over the columns."""
        rows = self.anchors.shape[0]
        if self.peers is not None and self.peers.rank and (mirror or self.layout is not Layout.BOTH):
            return 0
        counts = counts() if callable(counts) else counts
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
        grid.reading = self.reading
        return self.backend(grid, self.relation, self.must_list)

    @property
    def _divides_rows(self) -> bool:
        """Dividing the anchors saves a pass over the cells, but a band's limits are in plain scores."""
        return not self.score.euclidean and self.band is None

    @cached_property
    def _root(self) -> tuple[Tensor | None, Tape]:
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
        tape = Tape(self.walk.grid, None if one_pass else self.walk, wanted)
        return Rows.apply(tape, self.anchors, refs, temperature) if any(wanted) else None, tape

    def _members(self, result: Partial, reduction: Reduction) -> Count:
        return result.counts["members"] if "members" in result.counts else self.walk.members(reduction.side)

    def _bounded(self, reduction: Reduction) -> Reduction:
        """At a mild temperature, a CPU saves two passes over cosines. A GPU would have to be asked for it."""
        if type(reduction) is not LogSumExp or reduction.side is Side.POSITIVES or self.backend is not Walk:
            return reduction
        gain, offset, temperature = _plain(reduction.gain), reduction.offset, self.walk.grid.temperature
        if not (self.anchors.is_cpu and self.score.is_cosine) or isinstance(offset, Tensor) or offset:
            return reduction
        is_mild = abs(float(gain)) <= LARGEST_LOGIT * (1 if temperature is None else abs(float(temperature)))
        return LogSumExp(reduction.side, reduction.gain, is_bounded=is_mild)

    def _sweep(self, reduction: Reduction, tape: Tape) -> Sweep:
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


def _has_left_bounds(sweep: Sweep, result: Partial) -> bool:
    is_bounded = isinstance(sweep.reduction, LogSumExp) and sweep.reduction.is_bounded
    return is_bounded and not result.sums["total"].sum().item() < math.exp(2 * LARGEST_LOGIT)
