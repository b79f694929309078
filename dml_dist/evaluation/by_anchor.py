"""The general path: the loss's own `compute_loss` on some anchors, in pieces of bounded size."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import torch
from pytorch_metric_learning import losses
from torch import Tensor

from ..eager import needs_grad, with_gradients
from ..inputs import Indices, as_pairs
from .catalog import Gate, Loss, Miner, Split, Unit
from .comparison import Comparison, as_triplets, between, joined
from .mining import chunks, mine
from .overrides import Attributes, mapped, overriding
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
    share = Share()
    comparison = replace(comparison, refs=comparison.refs.to(comparison.anchors.dtype))
    pieces = _pieces(loss, split, comparison, miner, mined, share)
    head = list(islice(pieces, 2))
    if len(head) == 1 and not comparison.queue:
        with overriding(learnables):
            share.add(_tally_piece(loss, split, comparison, head[0]))
    else:
        _tally_without_graphs(loss, split, comparison, learnables, chain(head, pieces), share)
    return share


def _tally_without_graphs(
    loss: Loss,
    split: Split,
    comparison: Comparison,
    learnables: Attributes,
    pieces: Iterator[Piece],
    share: Share,
) -> None:
    """Take each piece's gradients at once: kept graphs would add up to the whole matrix, and a queue's
    rows change before backward. Sub-losses stay apart, because their global counts are not yet known.
    """
    sources = [comparison.anchors, comparison.refs, *learnables.values()]
    cut = replace(comparison, anchors=_leaf(comparison.anchors), refs=_leaf(comparison.refs))
    cut_learnables = mapped(learnables, _leaf)
    leaves = list(filter(needs_grad, [cut.anchors, cut.refs, *cut_learnables.values()]))
    sums: dict[str, list[Tensor]] = {}
    for piece in pieces:
        with overriding(cut_learnables):
            tallies = _tally_piece(loss, split, cut, piece)
        for name, tally in tallies.items():
            if tally.total.requires_grad:
                gradients = torch.autograd.grad(
                    tally.total, leaves, retain_graph=True, materialize_grads=True
                )
                if name not in sums:
                    sums[name] = [torch.zeros_like(leaf) for leaf in leaves]
                for total, gradient in zip(sums[name], gradients, strict=True):
                    total += gradient
                tally.total = tally.total.detach()
        share.add(tallies)
    for name, totals in sums.items():
        tally = share.tallies[name]
        tally.total = with_gradients(tally.total, list(filter(needs_grad, sources)), totals)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(needs_grad(tensor))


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
