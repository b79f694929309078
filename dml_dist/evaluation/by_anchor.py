"""The general path: the loss's own `compute_loss` on some anchors, in pieces of bounded size."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from pytorch_metric_learning import losses
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..eager import GradientSums
from ..inputs import Indices, as_pairs
from .catalog import ROW_WISE_DISTANCES, Gate, Loss, Miner, Split, Unit
from .comparison import Comparison, as_triplets, between, joined
from .mining import chunks, mine
from .overrides import Attributes, overriding
from .reducing import Share, Tally, reduces_per_anchor, tally_terms


class Piece(NamedTuple):
    start: int
    stop: int
    indices: Indices  # with anchors counted from `start`


def tally_by_anchor(
    loss: Loss,
    split: Split,
    comparison: Comparison,
    learnables: Attributes,
    miner: Miner | None = None,
    mined: Indices | None = None,
) -> Share:
    """The tuples are `mined`, or come from the row-wise `miner`, or else from the labels."""
    comparison = replace(comparison, refs=comparison.refs.to(comparison.anchors.dtype))
    with overriding(_distances_in_blocks(comparison, loss, miner)):
        return _tally(loss, split, comparison, learnables, miner, mined)


def _distances_in_blocks(
    comparison: Comparison, *owners: Loss | Miner
) -> dict[tuple[nn.Module, str], object]:
    """pml's distances normalise a copy of all the references, and keep it for backward. For a large queue,
    they are given one block at a time, and backward normalises it again.
    """
    rows = max(1, comparison.cell_budget // comparison.refs.shape[1])
    if not comparison.queue or len(comparison.refs) <= 2 * rows:
        return {}

    def in_blocks(forward: Callable[[Tensor, Tensor], Tensor], anchors: Tensor, refs: Tensor) -> Tensor:
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        return torch.cat(
            [checkpoint(forward, anchors, block, **options) for block in refs.split(rows)], dim=1
        )

    known = [
        owner.distance for owner in owners if owner is not None and type(owner.distance) in ROW_WISE_DISTANCES
    ]
    return {(distance, "forward"): partial(in_blocks, distance.forward) for distance in known}


def _tally(
    loss: Loss,
    split: Split,
    comparison: Comparison,
    learnables: Attributes,
    miner: Miner | None,
    mined: Indices | None,
) -> Share:
    share = Share()
    pieces = _pieces(loss, split, comparison, miner, mined, share)
    head = list(islice(pieces, 2))
    if len(head) == 1 and not comparison.queue:
        with overriding(learnables):
            share.add(_tally_piece(loss, split, comparison, head[0]))
        return share
    # Kept graphs would add up to the whole matrix, and a queue's rows change before backward.
    sums = GradientSums([comparison.anchors, comparison.refs, *learnables.values()])
    anchors, refs, *leaves = sums.leaves
    cut = replace(comparison, anchors=anchors, refs=refs)
    with overriding(dict(zip(learnables, leaves, strict=True))):
        share.add_without_graphs(
            (_tally_piece(loss, split, cut, piece) for piece in chain(head, pieces)), sums
        )
    return share


def _pieces(
    loss: Loss,
    split: Split,
    comparison: Comparison,
    miner: Miner | None,
    mined: Indices | None,
    share: Share,
) -> Iterator[Piece]:
    """List the tuples one chunk at a time, counting the pairs into `share`."""
    for start, chunk in chunks(comparison, loss, miner):
        given = chunk.indices
        if mined is not None:
            indices = between(mined, start, start + len(chunk))
        elif miner is not None:
            indices = mine(miner, chunk)
        elif given is not None and not chunk.queue:
            indices, given = given, None
        else:
            indices = chunk.all_pairs()
        indices = joined(indices, given)
        if split.unit is not Unit.TRIPLET:
            indices = as_pairs(indices)
            share.positives += len(indices[0])
            share.negatives += len(indices[2])
        yield from _within_budget(loss, split, comparison, Piece(start, start + len(chunk), indices))


def _within_budget(loss: Loss, split: Split, comparison: Comparison, piece: Piece) -> Iterator[Piece]:
    """Halve a piece while its positives times its negatives are too many: by anchor, then by positive."""
    start, stop, indices = piece
    if _cells(loss, split, comparison, indices) <= comparison.cell_budget:
        halves = []
    elif stop - start > 1:
        middle = (start + stop) // 2
        halves = [
            Piece(a, b, between(indices, a - start, b - start)) for a, b in ((start, middle), (middle, stop))
        ]
    elif len(indices[0]) > 1 and not reduces_per_anchor(loss):
        positives = zip(indices[0].chunk(2), indices[1].chunk(2), strict=True)
        halves = [Piece(start, stop, (*half, *indices[2:])) for half in positives]
    else:
        halves = []
    if not halves:
        yield piece
    for half in halves:
        yield from _within_budget(loss, split, comparison, half)


def _cells(loss: Loss, split: Split, comparison: Comparison, indices: Indices) -> int:
    if len(indices) == 3 or split.unit not in (Unit.POSITIVE, Unit.TRIPLET):
        return 0
    positives, negatives = len(indices[0]), len(indices[2])
    if split.unit is Unit.TRIPLET:
        return positives * min(negatives, len(comparison.refs))
    return positives * (len(comparison.refs) if isinstance(loss, losses.AngularLoss) else negatives)


def _tally_piece(loss: Loss, split: Split, comparison: Comparison, piece: Piece) -> dict[str, Tally]:
    start, stop, indices = piece
    anchors = shown = comparison.anchors[start:stop]
    labels = shown_labels = None if comparison.labels is None else comparison.labels[start:stop]
    if split.unit is Unit.TRIPLET:
        indices = as_triplets(indices)
    elif split.gate is not Gate.NEVER and len(indices[2]) < 2:
        # pml returns zero when it sees too few negative pairs, but that is for the global batch to decide.
        # A padding anchor with two of them keeps it going, and its terms are dropped.
        a1, p, a2, n = indices
        indices = a1, p, torch.cat([a2, a2.new_full((2,), len(anchors))]), torch.cat([n, n.new_zeros(2)])
        shown = torch.cat([anchors, anchors[:1].detach()])
        shown_labels = None if labels is None else torch.cat([labels, labels[:1]])
    loss_dict = loss.compute_loss(shown, shown_labels, indices, comparison.refs, comparison.ref_labels)
    return tally_terms(loss, split, loss_dict, anchors, labels)
