"""One walk over the tiles, in plain PyTorch, feeds any number of reductions along rows and columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .grid import Grid, Layout, Operand, column, folded, spans
from .reductions import Partial, Reduction, row_sums
from .relations import Band, Cells, Relation, Side, Split, is_sparse

Place = tuple[slice, slice] | None  # a tile's rows and columns, or None for the listed positives


class Slopes(NamedTuple):
    """Of some cells, as weights on their dot products, in units of exp(`peak`)."""

    anchors: slice
    values: Tensor
    peak: Tensor | None
    mirrored: bool


@dataclass
class Sweep:
    """A reduction under way: what is wanted of it beside its value, and what backward will need."""

    reduction: Reduction
    band: Band | None = None
    wanted: frozenset[str] = frozenset()  # of "slope", "moment", "direction" and "backward"
    kept: dict[Any, list[Slopes]] = field(default_factory=dict)
    peak: Tensor | None = None  # the final one, unless no slopes have another


class Walk:
    """The blockwise backend. Beside the "total", a sweep may want these sums over an anchor's cells:

    "slope" of the slopes, "moment" of slope * score, and "direction" of slope * d score / d anchor. The
    last makes backward unnecessary where the references need no gradient, so a queue is free to change.
    """

    has_directions = True

    def __init__(self, grid: Grid, relation: Relation, must_list: bool = False) -> None:
        self.grid, self.relation = grid, relation.arranged(grid, must_list)
        self._only_tile: Split | None = None
        self._listed: Cells | None = None
        self._members: dict[Side, Tensor | int] = {}

    def forward(self, sweeps: Sequence[Sweep]) -> list[Partial]:
        grid, found = self.grid, [dict[int, Partial]() for _ in sweeps]
        in_tiles = [sweep for sweep in sweeps if not self._is_listed(sweep)]
        cells = grid.shape[0] * grid.shape[1] * (1 + (grid.layout is Layout.BOTH))
        keeps = cells * len(in_tiles) <= grid.sizes.kept and any(
            "backward" in each.wanted for each in in_tiles
        )
        last = in_tiles[-1] if in_tiles else None
        # A single tile is kept while a miner looks at it, or its positives may be asked for.
        if len(grid.tiles) == 1 and not (last and last.wanted and self.relation.lists_positives):
            last = None
        for place, split in self._walk(bool(in_tiles), passing=not keeps):
            for sweep, partials in zip(sweeps, found, strict=True):
                for partial, slopes in self.reduced(sweep, place, split, is_last=sweep is last):
                    if "direction" in sweep.wanted:
                        partial.sums["direction"] = self._direction(sweep, place, slopes)
                    elif "backward" in sweep.wanted and (keeps or place is None):
                        sweep.kept.setdefault(_key(place), []).append(slopes)
                    self.add(sweep, partials, slopes.anchors, partial)
        self._only_tile = self._only_tile if last is None else None
        return [self.joined(sweep, partials) for sweep, partials in zip(sweeps, found, strict=True)]

    def backward(self, sweeps: Sequence[tuple[Sweep, Tensor]], wanted: Sequence[bool]) -> list[Any]:
        """The gradients, not yet finished, of the sum of factor * slope * score for anchors and references.

        Where they are the same rows, the first holds both.
        """
        grid, listed = self.grid, self.weights(sweeps, None)
        same = grid.refs is grid.anchors
        gradients: list[Any] = [None, None]
        if len(grid.tiles) != 1:
            gradients = [
                torch.zeros_like(rows, dtype=grid.dtype) if needed else None
                for rows, needed in ((grid.anchors, wanted[0]), (grid.refs, wanted[1] and not same))
            ]
        for rows, columns in grid.tiles:
            anchors, refs = grid.left.part(rows), grid.right(columns)
            weights = self.weights(sweeps, (rows, columns))
            if weights is None:
                weights = anchors.rows.new_zeros(len(anchors.rows), len(refs.rows), dtype=grid.dtype)
            if listed is not None:
                self.relation.add_listed(grid, rows, columns, weights, listed)
            is_folded = same and rows == columns
            weights = folded(weights) if is_folded else weights
            weights, unit = grid.weighed(weights, anchors.after, refs.after)
            if wanted[0]:
                gradients[0] = self._pulled(gradients[0], rows, weights, unit, anchors, refs)
            if wanted[1] and not is_folded:
                side = 0 if same else 1
                gradients[side] = self._pulled(gradients[side], columns, weights.T, unit, refs, anchors)
        return gradients

    def members(self, side: Side) -> Tensor | int:
        if side not in self._members:
            self._members[side] = self.relation.members(self.grid, side)
        return self._members[side]

    def split(self, rows: slice, columns: slice, passing: bool = True) -> Split:
        if self._only_tile is not None:
            return self._only_tile
        scores, zeros = self.grid.scores(rows, columns, passing)
        split = self.relation.split(self.grid, rows, columns, scores)
        split = split._replace(zeros=zeros) if zeros else split
        self._only_tile = split if len(self.grid.tiles) == 1 else None
        return split

    def cells(self, side: Side, band: Band | None) -> Iterator[tuple[Place, Cells]]:
        """All the cells of a side, piece by piece."""
        for place, split in self._walk(in_tiles=side is Side.NEGATIVES or not self.relation.lists_positives):
            for cells, _ in self._cells(side, band, place, split):
                yield place, cells

    def listed(self) -> Cells:
        if self._listed is None:
            list(self._walk(in_tiles=False))
        assert self._listed is not None
        return self._listed

    def _walk(self, in_tiles: bool, passing: bool = True) -> Iterator[tuple[Place, Any]]:
        """Tiles are skipped if only listed positives are wanted, and an earlier walk has read them."""
        grid, reads = self.grid, self.relation.lists_positives and self._listed is None
        collects, filled = reads and len(grid.tiles) != 1, 0
        # A small tensor kept from each tile would keep malloc from using that tile's memory again.
        read: Any = None
        if collects:
            read = torch.empty(self.relation.slots(grid).numel(), dtype=grid.dtype, device=grid.device)
        for rows, columns in grid.tiles if in_tiles or reads else ():
            split = self.split(rows, columns, passing)
            if not collects:
                read = split.listed
            elif split.listed is not None and (count := len(split.listed)):
                read[filled : filled + count] = split.listed
                filled += count
            if in_tiles:
                yield (rows, columns), split
        if reads:
            self._listed = self.relation.listed(grid, read[:filled] if collects else read)
        if self.relation.lists_positives and self.grid.size:
            yield None, None

    def _is_listed(self, sweep: Sweep) -> bool:
        return sweep.reduction.side is Side.POSITIVES and self.relation.lists_positives

    def _cells(self, side: Side, band: Band | None, place: Place, split: Any) -> Iterator[tuple[Cells, bool]]:
        """A tile's cells on one side, then the same for its mirror image."""
        judge = self if band is None else band.judge
        if place is None:
            if side is Side.POSITIVES:
                cells = self.listed()
                yield cells if band is None else band.narrowed(side, cells, judge.listed().scores), False
            return
        dropped = split.not_negative if side is Side.NEGATIVES else split.not_positive
        if side is Side.POSITIVES and dropped is None:
            return
        judged = split.scores if judge is self else judge.split(*place).scores
        cells = Cells(place[0], split.scores, dropped, False, split.zeros)
        yield cells if band is None else band.narrowed(side, cells, judged), False
        if (mirror := self.grid.mirror(*place)) is not None:
            cells = Cells(
                mirror, split.scores.T, None if dropped is None else dropped.T, False, split.zeros[::-1]
            )
            yield cells if band is None else band.narrowed(side, cells, judged.T), True

    def reduced(
        self, sweep: Sweep, place: Place, split: Any, is_last: bool = False
    ) -> Iterator[tuple[Partial, Slopes]]:
        """The last sweep of a tile may overwrite its scores."""
        is_last = is_last and not self.grid.score.euclidean and "moment" not in sweep.wanted
        for cells, mirrored in self._cells(sweep.reduction.side, sweep.band, place, split):
            if is_last and place is not None and (mirrored or self.grid.mirror(*place) is None):
                cells = cells._replace(is_spare=True)
            partial, slopes = sweep.reduction.reduce(cells)
            if sweep.band is not None and cells.dropped is not None:
                partial.counts["members"] = cells.scores.shape[1] - cells.dropped.sum(1)
            if "slope" in sweep.wanted:
                is_kept_apart = place is None and not self.grid.score.euclidean  # or it is overwritten
                partial.sums["slope"] = (
                    row_sums(slopes) if is_kept_apart else slopes.sum(1, dtype=self.grid.dtype)
                )
            if "moment" in sweep.wanted:
                partial.sums["moment"] = (slopes * cells.scores).sum(1)
            if "direction" in sweep.wanted or "backward" in sweep.wanted:
                slopes = self.grid.score.product_weights(slopes, cells.scores, cells.zeros)
            yield partial, Slopes(cells.anchors, slopes, partial.peak, mirrored)

    def add(self, sweep: Sweep, partials: dict[int, Partial], anchors: slice, partial: Partial) -> None:
        earlier = partials.get(anchors.start)
        partials[anchors.start] = partial if earlier is None else sweep.reduction.add(earlier, partial)

    def joined(self, sweep: Sweep, partials: dict[int, Partial]) -> Partial:
        """One result for all the anchors, from those of their runs."""
        grid, parts = self.grid, [partials[start] for start in sorted(partials)]
        if not parts:
            zeros = torch.zeros(grid.size, dtype=grid.dtype, device=grid.device)
            start = sweep.reduction.start(zeros)
            start.sums |= dict.fromkeys(sweep.wanted & {"slope", "moment"}, zeros)
            start.counts |= {"members": zeros} if sweep.band is not None else {}
            return start
        first = parts[0]
        if len(parts) > 1:
            first = Partial(
                {name: torch.cat([part.sums[name] for part in parts]) for name in first.sums},
                None if first.peak is None else torch.cat([part.peak for part in parts]),  # type: ignore[misc]
                {name: torch.cat([part.counts[name] for part in parts]) for name in first.counts},
            )
        sweep.peak = first.peak if len(grid.tiles) > 1 else None
        return sweep.reduction.completed(first)

    def _direction(self, sweep: Sweep, place: Place, slopes: Slopes) -> Tensor:
        """Not yet over the anchors' own divisors."""
        grid = self.grid
        if place is not None:
            refs = grid.right(place[1])
            weights, unit = grid.weighed(slopes.values, None, refs.after)
            return self._pulled(None, place[0], weights, unit, grid.left.part(place[0]), refs)
        slots, pulled = self.relation.slots(grid), []
        if not is_sparse(slots.shape[1], grid):  # too many to fetch one by one
            return self._direction_by_tiles(Sweep(sweep.reduction, kept={None: [slopes]}))
        for rows in spans(len(slots), max(1, grid.sizes.cells // (slots.shape[1] * grid.anchors.shape[1]))):
            refs, weights = grid.fetch(slots[rows]), slopes.values[rows]
            direction = (weights[:, None] @ refs.divided().to(grid.dtype))[:, 0]
            if grid.score.euclidean and not grid.score.normalized:
                direction.addcmul_(grid.left.rows[rows], weights.sum(1, keepdim=True), value=-1)
            pulled.append(direction.mul_(grid.score.product_factor))
        return torch.cat(pulled)

    def _direction_by_tiles(self, sweep: Sweep) -> Tensor:
        own = self.grid.left.after
        factors = torch.ones(self.grid.size, dtype=self.grid.dtype, device=self.grid.device)
        return self.backward([(sweep, factors if own is None else factors * own[:, 0])], (True, False))[0]

    def weights(
        self, sweeps: Sequence[tuple[Sweep, Tensor]], place: Place, split: Any = None
    ) -> Tensor | None:
        """The sum of all the sweeps' slopes at one place, each times its anchor's factor."""
        weights = None
        for sweep, factors in sweeps:
            if self._is_listed(sweep) != (place is None):
                continue
            found = sweep.kept.pop(_key(place), None)  # a second backward computes them again
            if found is None:
                split = split or (place and self.split(*place))
                again = Sweep(sweep.reduction, sweep.band, frozenset(["backward"]))
                found = [slopes for _, slopes in self.reduced(again, place, split)]
            for anchors, slopes, peak, mirrored in found:
                factor = column(factors, anchors)
                if sweep.peak is not None and peak is not None:
                    factor = factor * (peak - sweep.peak[anchors]).exp_()[:, None]
                slopes, factor = (slopes.T, factor.T) if mirrored else (slopes, factor)
                if weights is not None:
                    weights.addcmul_(slopes, factor)
                else:  # the listed ones may be their own sums
                    weights = slopes * factor if place is None else slopes.mul_(factor)
        return weights

    def _pulled(
        self, total: Any, span: slice, weights: Tensor, unit: Any, own: Operand, others: Operand
    ) -> Any:
        """`total`, with one tile's part added to its rows `span`."""
        if total is None or unit is not None:
            part = self.grid.pull(weights, own, others)
            part = part if unit is None else part.mul_(unit)
            if total is None:
                return part
            total[span] += part
        else:
            self.grid.pull(weights, own, others, total[span])
        return total


def _key(place: Place) -> tuple[int, int] | None:
    return place and (place[0].start, place[1].start)
