"""An index of where each anchor's few positives lie in the tiles.

With it, the tiled backend gathers the positives into a narrow matrix, and needs no mask for the negatives.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..masks import Partners, SameLabel
from ..score import Positions
from ..score_matrix import Layout, ScoreMatrix
from .tiles import Tile, Tiling, limits_of

INDEXED_SHARE = 32  # the index pays off if at most 1 in this many references matches any one anchor


class TileEntries(NamedTuple):
    """An entry that counts for both its row and its column is listed twice."""

    in_tile: Tensor  # indices into the flattened tile
    in_narrow: Tensor  # indices of the same entries in the flattened narrow matrix


class PositiveIndex:
    """Maps tiles to a narrow matrix of each anchor's matches: its positives, and its own copy."""

    slots: Tensor  # the reference index of each entry of the narrow matrix
    excluded: Tensor | None  # 1 for padding and own copies
    matches: Tensor  # (anchors,): the number of matches
    others_are_negatives = True

    def __init__(self, matrix: ScoreMatrix) -> None:
        self.matrix = matrix
        self.entries: dict[int, TileEntries] = {}  # by tile number, for the tiles that have any

    def zeros(self) -> Tensor:
        return self.matrix.anchors.new_zeros(self.slots.shape)

    def indices_in(self, tile: Tile) -> Tensor | None:
        return self.entries[tile.number].in_tile if tile.number in self.entries else None

    def read(self, tile: Tile, block: Tensor, narrow: Tensor) -> None:
        if entries := self.entries.get(tile.number):
            narrow.view(-1).index_copy_(0, entries.in_narrow, block.take(entries.in_tile))

    def add(self, tile: Tile, block: Tensor, narrow: Tensor) -> None:
        """Adds the entries of `narrow` to their positions in `block`."""
        if entries := self.entries.get(tile.number):
            block.view(-1).index_add_(0, entries.in_tile, narrow.take(entries.in_narrow))


def index_positives(matrix: ScoreMatrix, tiling: Tiling, max_numel: int | None) -> PositiveIndex | None:
    """None if masks are faster, or if the narrow matrix would have more than `max_numel` entries."""
    if type(matrix.relation) is Partners:
        return PartnerIndex(matrix, tiling, matrix.relation)
    if type(matrix.relation) is not SameLabel:
        return None
    if max_numel is None:
        return LabelIndex(matrix, tiling, _directions(matrix, matrix.relation))
    if not matrix.anchors.is_cpu:  # reading the size of the largest class would sync the device
        return None
    directions = _directions(matrix, matrix.relation)
    most = max(each.most for each in directions)
    is_sparse = most <= max(1, matrix.shape[1] // INDEXED_SHARE)
    return LabelIndex(matrix, tiling, directions) if is_sparse and most * matrix.size <= max_numel else None


def anchors_that_fit(matrix: ScoreMatrix) -> int:
    """The number of anchors whose positives fit in a tile's memory, given the largest class."""
    assert isinstance(matrix.relation, SameLabel)
    return max(1, limits_of(matrix).numel // 2 // Matches(matrix.relation).most)


class PartnerIndex(PositiveIndex):
    """The positives are a diagonal, so building the index needs no device sync."""

    def __init__(self, matrix: ScoreMatrix, tiling: Tiling, relation: Partners) -> None:
        super().__init__(matrix)
        rows, columns = matrix.shape
        first = relation.first
        self.others_are_negatives = relation.ids is None
        self.slots = (torch.arange(matrix.size, device=matrix.anchors.device) + first).unsqueeze(1)
        self.matches = self.slots.new_ones(matrix.size)
        self.excluded = None
        if matrix.layout is Layout.BOTH:
            self.slots[rows:] -= rows + 2 * first
        if matrix.layout is Layout.BOTH and columns > rows:  # the other columns' partners are on other ranks
            self.matches[rows:] = pad(self.matches[:rows], (first, columns - first - rows))
            self.excluded = (1 - self.matches).unsqueeze(1).to(matrix.anchors.dtype)
        for tile in tiling.tiles:
            start = max(tile.rows.start, tile.columns.start - first)
            stop = min(tile.rows.stop, tile.columns.stop - first)
            if start < stop:
                self.entries[tile.number] = self._diagonal(tile, first, start, stop)

    def _diagonal(self, tile: Tile, first: int, start: int, stop: int) -> TileEntries:
        """The entries of the rows from `start` to `stop`."""
        width, device = tile.shape[1], self.slots.device
        corner = (start - tile.rows.start) * width + start + first - tile.columns.start
        in_tile = torch.arange(corner, corner + (stop - start) * (width + 1), width + 1, device=device)
        rows = torch.arange(start, stop, device=device)
        if self.matrix.layout is not Layout.BOTH:
            return TileEntries(in_tile, rows)
        columns = rows + (self.matrix.shape[0] + first)
        return TileEntries(torch.cat([in_tile, in_tile]), torch.cat([rows, columns]))


class Matches:
    """The references that have each anchor's label."""

    def __init__(self, relation: SameLabel) -> None:
        self.relation = relation
        self.classes = relation.classes.of_anchors.long()
        # Most of a queue matches no anchor, and is dropped before sorting.
        (self.matched,) = torch.where(relation.classes.of_references < len(self.classes))
        self.matched_classes = relation.classes.of_references.take(self.matched).long()
        self.class_sizes = self.matched_classes.bincount(minlength=len(self.classes))
        self.counts = self.class_sizes.take(self.classes)

    @cached_property
    def most(self) -> int:
        return max(1, int(self.counts.max()))

    def slots(self, steps: Tensor) -> Tensor:
        """(anchors, steps): each anchor's matches in ascending order, padded with arbitrary references."""
        by_class = self.matched.take(self.matched_classes.argsort(stable=True))
        firsts = self.class_sizes.cumsum(0).take(self.classes).sub_(self.counts)
        return pad(by_class, (0, len(steps))).take(firsts.unsqueeze(1) + steps)


class LabelIndex(PositiveIndex):
    def __init__(self, matrix: ScoreMatrix, tiling: Tiling, directions: list[Matches]) -> None:
        super().__init__(matrix)
        steps = torch.arange(max(each.most for each in directions), device=matrix.anchors.device)
        self.slots = torch.cat([each.slots(steps) for each in directions])
        self.matches = torch.cat([each.counts for each in directions])
        is_match = steps < self.matches.unsqueeze(1)
        self_index = directions[0].relation.self_indices()
        is_positive = is_match if self_index is None else is_match & (self.slots != self_index.unsqueeze(1))
        self.excluded = (~is_positive).to(matrix.anchors.dtype)

        anchors, ordinals = torch.where(is_match)
        in_narrow = ordinals.add_(anchors, alpha=len(steps))
        self._group_by_tile(tiling, anchors, self.slots.take(in_narrow), in_narrow)

    def _group_by_tile(self, tiling: Tiling, anchors: Tensor, references: Tensor, in_narrow: Tensor) -> None:
        """Groups the entries by tile."""
        rows, columns = _tile_coordinates(self.matrix, tiling, anchors, references)
        numbers, in_tile = tiling.locate(rows, columns)
        if numbers is None:
            self.entries[0] = TileEntries(in_tile, in_narrow)
            return
        order = numbers.argsort(stable=True)
        sizes = numbers.bincount().tolist()
        by_tile = zip(in_tile[order].split(sizes), in_narrow[order].split(sizes), strict=True)
        for number, entries in enumerate(by_tile):
            if sizes[number]:
                self.entries[number] = TileEntries(*entries)


def _directions(matrix: ScoreMatrix, relation: SameLabel) -> list[Matches]:
    if matrix.layout is Layout.BOTH:
        return [Matches(relation), Matches(SameLabel(relation.reference_labels, relation.labels))]
    return [Matches(relation)]


def _tile_coordinates(matrix: ScoreMatrix, tiling: Tiling, anchors: Tensor, references: Tensor) -> Positions:
    """The rows and columns at which the computed tiles hold the scores of these pairs."""
    if all(tile.mirror is None for tile in tiling.tiles):
        return anchors, references
    if matrix.layout is Layout.BOTH:
        is_mirrored = anchors >= matrix.shape[0]
        mirrored_columns = anchors - matrix.shape[0]
    else:
        is_mirrored = anchors // tiling.height > references // tiling.width
        mirrored_columns = anchors
    return references.where(is_mirrored, anchors), mirrored_columns.where(is_mirrored, references)
