"""The general path: the loss's own `compute_loss` on some anchors, in pieces of bounded size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from pytorch_metric_learning import losses
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from ..base.autograd import GradientSums, Number, needs_grad
from ..base.checks import Indices, as_pairs
from ..base.overrides import Attributes, overriding
from ..errors import UnsupportedError
from ..objectives.objective import Tally
from .anchor_function import AnchorFunction
from .catalog import ROW_WISE_DISTANCES, Gate, Loss, Miner, Split, Unit, name_of
from .comparison import Comparison, as_triplets, between, joined
from .description import Description
from .mining import chunks, mine
from .reducing import mined_counts, reduces_per_anchor, tally_terms


class Piece(NamedTuple):
    start: int
    stop: int
    indices: Indices  # with anchors counted from `start`
    counts: dict[str, Number]  # the first piece of a chunk has those of its tuples


def tally_by_anchor(
    loss: Loss,
    description: Description,
    comparison: Comparison,
    learned: Attributes,
    miner: Miner | None = None,
    mined: Indices | None = None,
    alone: bool = True,
) -> Tally:
    """The tuples are `mined`, or come from the row-wise `miner`, or else from the labels.

    `alone` says that no other rank has other anchors.
    """
    assert description.split is not None
    with overriding(_distances_in_blocks(comparison, loss, miner)):
        pieces = _pieces(loss, description.split, comparison, miner, mined)
        head = list(islice(pieces, 2))
        if len(head) == 1 and not comparison.queue:
            with overriding(learned):
                tally = _tally_piece(loss, description, comparison, head[0])
            if description.random and not alone:
                refuse_other_leaves(loss, tally, [comparison.anchors, comparison.refs, *learned.values()])
            return tally
        # Kept graphs would add up to the whole matrix, and a queue's rows change before backward.
        sums, counts = (
            GradientSums([comparison.anchors, comparison.refs, *learned.values()]),
            dict[str, Number](),
        )
        anchors, refs, *leaves = sums.leaves
        cut = replace(comparison, anchors=anchors, refs=refs)
        with overriding(dict(zip(learned, leaves, strict=True))):
            for piece in chain(head, pieces):
                tally = _tally_piece(loss, description, cut, piece)
                if description.random:
                    refuse_other_leaves(loss, tally, sums.leaves)
                sums.add(tally.sums)
                counts |= {name: counts.get(name, 0) + count for name, count in tally.counts.items()}
                del tally  # with its graph, before the next is made
        return Tally(sums.totals(), counts)


def refuse_other_leaves(loss: Loss, tally: Tally, known: Sequence[Any]) -> None:
    """A user's code may reach a tensor that is neither a row nor the loss's own, and so gets no stand-in."""
    seen = {get_gradient_edge(tensor).node for tensor in known if needs_grad(tensor)}
    nodes: list[Any] = [getattr(total, "grad_fn", None) for total in tally.sums.values()]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if hasattr(node, "variable"):
                raise UnsupportedError(
                    f"{name_of(loss)} uses a tensor of shape {tuple(node.variable.shape)} that is not its "
                    "own, and whose gradient would be wrong. Make the function a module, and the tensor "
                    "its Parameter."
                )
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]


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


def _pieces(
    loss: Loss, split: Split, comparison: Comparison, miner: Miner | None, mined: Indices | None
) -> Iterator[Piece]:
    """List the tuples one chunk at a time."""
    for start, chunk in chunks(comparison, loss, miner):
        given = chunk.indices
        if mined is not None:
            indices = mined if chunk is comparison else between(mined, start, start + len(chunk))
        elif miner is not None:
            indices = mine(miner, chunk)
        elif given is not None and not chunk.queue:
            indices, given = given, None
        elif isinstance(loss, AnchorFunction) and given is None:
            yield Piece(start, start + len(chunk), (), {})
            continue
        else:
            indices = chunk.all_pairs()
        counts, indices = mined_counts(indices), joined(indices, given)
        if split.unit is not Unit.TRIPLET:
            indices = as_pairs(indices)
            counts |= {"positives": len(indices[0]), "negatives": len(indices[2])}
        for piece in _within_budget(loss, split, comparison, Piece(start, start + len(chunk), indices, {})):
            yield piece._replace(counts=counts)
            counts = {}


def _within_budget(loss: Loss, split: Split, comparison: Comparison, piece: Piece) -> Iterator[Piece]:
    """Halve a piece while its positives times its negatives are too many: by anchor, then by positive."""
    start, stop, indices, _ = piece
    if _cells(loss, split, comparison, indices) <= comparison.cell_budget:
        halves = []
    elif stop - start > 1:
        middle = (start + stop) // 2
        halves = [
            Piece(a, b, between(indices, a - start, b - start), {})
            for a, b in ((start, middle), (middle, stop))
        ]
    elif len(indices[0]) > 1 and not reduces_per_anchor(loss):
        positives = zip(indices[0].chunk(2), indices[1].chunk(2), strict=True)
        halves = [Piece(start, stop, (*half, *indices[2:]), {}) for half in positives]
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


def _tally_piece(loss: Loss, description: Description, comparison: Comparison, piece: Piece) -> Tally:
    (start, stop, indices, counts), split = piece, description.split
    assert split is not None
    part = replace(comparison, indices=None).part(start, stop)
    anchors = shown = part.anchors
    labels = shown_labels = part.labels
    if not indices:
        own = None if part.own is None else part.spread(part.own)
        found = loss.of_labels(anchors, labels, part.refs, part.ref_labels, own)
        return tally_terms(loss, description, found, anchors, labels)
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
    tally = tally_terms(loss, description, loss_dict, anchors, labels, padded=shown is not anchors)
    return Tally(tally.sums, tally.counts | counts)
