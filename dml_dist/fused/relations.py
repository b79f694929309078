"""Which cells of the grid are positives, which are negatives, and which are left out."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..base.checks import comparable
from ..base.cuts import run_of
from .grid import Grid, Layout, column
from .large_tiles import summable
from .score import Places

# Masks are numbers, added or multiplied in: on a CPU that is many times faster than masked_fill.
MASKED = -1e30
LISTED_SHARE = 32  # positives are listed if no anchor has more than one in this many references


class Side(Enum):
    POSITIVES = 0
    NEGATIVES = 1


class Cells(NamedTuple):
    """Some of the scores of a run of anchors, on one side."""

    anchors: slice
    scores: Tensor
    dropped: Tensor | None = None  # 1 where a cell does not count. A negative may be MASKED instead
    is_spare: bool = False  # whether the scores may be overwritten
    zeros: Places | None = None  # if it is known which cells may be at distance 0


class Split(NamedTuple):
    """A tile's scores, by side. Positives are masked in the tile, or else taken out of it and `listed`."""

    scores: Tensor
    not_negative: Tensor | None = None
    not_positive: Tensor | None = None
    listed: Tensor | None = None
    zeros: Places = ()  # the cells that may be at distance 0


class Relation:
    """Every reference is a negative."""

    lists_positives = False

    def arranged(self, grid: Grid, must_list: bool = False) -> "Relation":
        """This relation in the form that is cheapest on `grid`."""
        return self

    def split(self, grid: Grid, rows: slice, columns: slice, scores: Tensor) -> Split:
        return Split(scores)

    def members(self, grid: Grid, side: Side) -> Tensor | int:
        """The cells of each anchor. An integer counts the references of all ranks."""
        return 0

    def listed(self, grid: Grid, read: Tensor) -> Cells:
        """All the positives side by side, from what `split` took out of the tiles, in their order."""
        raise NotImplementedError

    def add_listed(self, grid: Grid, rows: slice, columns: slice, tile: Tensor, listed: Tensor) -> None:
        """Add values that are laid out like the listed positives to their cells of `tile`."""
        raise NotImplementedError

    def slots(self, grid: Grid) -> Tensor:
        """The reference in each listed cell."""
        raise NotImplementedError


@dataclass
class Partners(Relation):
    """Anchor i's only positive is reference `first + i`."""

    first: int
    lists_positives = True

    def split(self, grid: Grid, rows: slice, columns: slice, scores: Tensor) -> Split:
        diagonal = scores.diagonal(self.first + rows.start - columns.start)
        listed = diagonal.clone()
        diagonal.fill_(MASKED * grid.score.sign)
        return Split(scores, listed=listed)

    def members(self, grid: Grid, side: Side) -> int:
        return 1 if side is Side.POSITIVES else grid.shape[1] - 1

    def listed(self, grid: Grid, read: Tensor) -> Cells:
        scores, (anchors, references) = read, grid.shape
        if grid.layout is not Layout.BOTH or anchors == references:
            scores = torch.cat([scores, scores]) if grid.layout is Layout.BOTH else scores
            return Cells(slice(0, grid.size), scores[:, None])
        margins, none = (self.first, references - self.first - anchors), torch.zeros_like(scores)
        dropped = torch.cat([none, pad(none, margins, value=1)])
        return Cells(
            slice(0, grid.size), torch.cat([scores, pad(scores, margins)])[:, None], dropped[:, None]
        )

    def add_listed(self, grid: Grid, rows: slice, columns: slice, tile: Tensor, listed: Tensor) -> None:
        diagonal = tile.diagonal(self.first + rows.start - columns.start)
        start = max(rows.start, columns.start - self.first)
        listed, count = listed.view(-1), diagonal.shape[0]
        for first in (start, grid.shape[0] + self.first + start) if grid.layout is Layout.BOTH else (start,):
            diagonal.add_(listed[first : first + count])

    def slots(self, grid: Grid) -> Tensor:
        return torch.arange(self.first, self.first + grid.shape[0], device=grid.device)[:, None]


class Labels(Relation):
    """Positives share the anchor's label, and its own copy is left out. Labels keep their own dtype."""

    def __init__(self, labels: Tensor, ref_labels: Tensor) -> None:
        self.labels, self.ref_labels = comparable(labels, ref_labels)
        self._matches: Tensor | None = None
        self._same: Tensor | None = None  # the mask of the only tile

    def arranged(self, grid: Grid, must_list: bool = False) -> Relation:
        # Listing asks for the size of the largest class, which would make a GPU wait.
        if grid.shape[0] * grid.shape[1] <= grid.sizes.unlisted and len(grid.tiles) <= 1:
            return self
        if not must_list and (not grid.anchors.is_cpu or 0 in grid.shape):
            return self
        runs = [class_runs(*pair) for pair in self._directions(grid)]
        self._matches = _joined([count for _, _, count in runs])
        longest = max(1, int(self._matches.max()))
        fits = is_sparse(longest, grid) and longest * grid.size <= grid.sizes.cells
        if fits or must_list:
            return Listed(self, grid, runs, longest)
        if not self.labels.is_floating_point():
            narrow = self.labels.int(), self.ref_labels.int()
            if all(map(torch.equal, narrow, (self.labels, self.ref_labels))):
                self.labels, self.ref_labels = narrow
        return self

    def split(self, grid: Grid, rows: slice, columns: slice, scores: Tensor) -> Split:
        labels, ref_labels = column(self.labels, rows), run_of(self.ref_labels, columns)
        if scores.is_cpu:  # which compares many times faster into the labels' own dtype

            def mask(name: str, dtype: torch.dtype = scores.dtype) -> Tensor:
                spare = grid.scratch(name, scores.shape, dtype)
                return torch.empty_like(scores, dtype=dtype) if spare is None else spare

            same = mask("same").copy_(torch.eq(labels, ref_labels, out=mask("equal", labels.dtype)))
            others = torch.eq(same, 0, out=mask("others"))
        else:  # which reads a mask of bytes faster
            same, others = (
                (labels == ref_labels).view(torch.uint8),
                (labels != ref_labels).view(torch.uint8),
            )
        if len(grid.tiles) == 1 and grid.layout is not Layout.BOTH:
            self._same = same
        grid.add_to_own(others, rows, columns, 1)
        return Split(scores, same, others)

    def matches(self, grid: Grid) -> Tensor:
        """For each anchor, the references with its label."""
        if self._matches is None and self._same is not None:
            self._matches = summable(self._same).sum(1)
        elif self._matches is None:
            self._matches = _joined([class_runs(*pair)[2] for pair in self._directions(grid)])
        return self._matches

    def members(self, grid: Grid, side: Side) -> Tensor:
        matches, (anchors, references) = self.matches(grid), grid.shape
        if side is Side.POSITIVES:
            copies = (grid.own >= 0).long() if isinstance(grid.own, Tensor) else int(grid.own is not None)
            return matches - copies
        if grid.layout is Layout.BOTH:
            return torch.cat([references - matches[:anchors], anchors - matches[anchors:]])
        return references - matches

    def _directions(self, grid: Grid) -> list[tuple[Tensor, Tensor]]:
        return [(self.labels, self.ref_labels), (self.ref_labels, self.labels)][
            : 1 + (grid.layout is Layout.BOTH)
        ]


class Listed(Relation):
    """Labels with few positives: they are read out of each tile by index, and no mask is made."""

    lists_positives = True

    def __init__(self, source: Labels, grid: Grid, runs: list[Any], longest: int) -> None:
        self.source, steps = source, torch.arange(longest, device=grid.device)
        self._slots = _joined(
            [pad(order, (0, longest)).take(first[:, None] + steps) for order, first, _ in runs]
        )
        present = steps < source.matches(grid)[:, None]
        own: Any = grid.own
        own = torch.arange(own, own + grid.size, device=grid.device) if isinstance(own, int) else own
        self.dropped = (~present if own is None else ~present | (self._slots == own[:, None])).to(grid.dtype)

        (self.places,) = torch.where(present.view(-1))
        rows, columns = self.places // longest, self._slots.take(self.places)
        if grid.layout is Layout.BOTH:
            mirrored = rows >= grid.shape[0]
            rows, columns = columns.where(mirrored, rows), (rows - grid.shape[0]).where(mirrored, columns)
        if len(grid.tiles) == 1:
            self.by_tile = [(columns.add_(rows, alpha=grid.shape[1]), self.places)]
            return
        if grid.layout is Layout.SYMMETRIC:
            mirrored = rows // grid.height > columns // grid.width
            rows, columns = columns.where(mirrored, rows), rows.where(mirrored, columns)
        # Tiles are walked column block by column block, and the cells are put in the same order.
        tiles, order = (columns // grid.width * len(grid.row_spans) + rows // grid.height).sort(stable=True)
        self.places, rows, columns = self.places[order], rows[order], columns[order]
        widths = (grid.shape[1] - columns + columns % grid.width).clamp_(max=grid.width)
        cells = rows % grid.height * widths + columns % grid.width
        counts = tiles.bincount(minlength=len(grid.row_spans) * -(-grid.shape[1] // grid.width)).tolist()
        self.by_tile = list(zip(cells.split(counts), self.places.split(counts), strict=True))

    def split(self, grid: Grid, rows: slice, columns: slice, scores: Tensor) -> Split:
        cells, _ = self._of_tile(grid, rows, columns)
        listed = scores.view(-1).index_select(0, cells)
        scores.view(-1).index_fill_(0, cells, MASKED * grid.score.sign)
        return Split(scores, listed=listed)

    def members(self, grid: Grid, side: Side) -> Tensor:
        return self.source.members(grid, side)

    def listed(self, grid: Grid, read: Tensor) -> Cells:
        scores = torch.zeros_like(self.dropped)
        scores.view(-1).index_copy_(0, self.places, read)
        return Cells(slice(0, grid.size), scores, self.dropped)

    def add_listed(self, grid: Grid, rows: slice, columns: slice, tile: Tensor, listed: Tensor) -> None:
        cells, places = self._of_tile(grid, rows, columns)
        tile.view(-1).index_add_(0, cells, listed.view(-1).index_select(0, places))

    def slots(self, grid: Grid) -> Tensor:
        return self._slots

    def _of_tile(self, grid: Grid, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        return self.by_tile[columns.start // grid.width * len(grid.row_spans) + rows.start // grid.height]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def is_sparse(positives: int, grid: Grid) -> bool:
    return positives == 1 or positives * LISTED_SHARE <= grid.shape[1]


def class_runs(labels: Tensor, ref_labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(order, first, count): anchor i's class is the references order[first[i] : first[i] + count[i]]."""
    labels, ref_labels, matched = labels.contiguous(), ref_labels.contiguous(), None
    if labels.is_cpu and 0 < 4 * len(labels) < len(ref_labels):  # most of a queue need not be sorted
        ordered = labels.sort().values
        nearest = torch.searchsorted(ordered, ref_labels, out_int32=True).clamp_(max=len(labels) - 1)
        (matched,) = torch.where(ordered.index_select(0, nearest) == ref_labels)
        ref_labels = ref_labels[matched]
    ordered, order = ref_labels.sort(stable=True)
    first = torch.searchsorted(ordered, labels)
    count = torch.searchsorted(ordered, labels, right=True) - first
    return order if matched is None else matched[order], first, count


@dataclass
class Band:
    """A miner's choice: of each anchor's cells, those on the hard side of its limits, as `judge` sees them.

    The limits are in the units of its tiles, so for a distance, "below" is farther.
    """

    judge: Any  # a Walk over the same rows, maybe under another score
    positives_below: Tensor | None = None
    negatives_above: Tensor | None = None
    negatives_up_to: Tensor | None = None

    def narrowed(self, side: Side, cells: Cells, judged: Tensor) -> Cells:
        le, gt, ge = (
            (torch.ge, torch.lt, torch.le)
            if self.judge.grid.score.euclidean
            else (torch.le, torch.gt, torch.ge)
        )
        tests = [(le, self.negatives_above), (gt, self.negatives_up_to)]
        for fails, limits in [(ge, self.positives_below)] if side is Side.POSITIVES else tests:
            if limits is not None:
                outside = fails(judged, limits[cells.anchors, None], out=torch.empty_like(judged))
                cells = cells._replace(
                    dropped=outside if cells.dropped is None else outside.clamp_(min=cells.dropped)
                )
        return cells
