"""A loss that could be fused, on a call's own tuples."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pytorch_metric_learning import losses, reducers
from torch import Tensor

from ..base.checks import Indices, as_pairs, groups
from ..base.overrides import Attributes, overriding
from ..fused.losses import listed
from ..fused.masked import MaskedPairs
from ..fused.matrix import cells_at, flat, matrix
from ..fused.relations import Side
from ..fused.score import Score
from ..objectives.objective import Tally
from .anchor_function import of_anchors
from .by_anchor import tally_by_anchor
from .catalog import Loss
from .comparison import Comparison
from .description import Description
from .fusing import FUSED, arguments_of, score_of

# The other losses turn their tuples into masks, in which a repeated pair counts once.
FORMULAS: dict[type, Callable[..., dict[str, Tensor]]] = {
    losses.ContrastiveLoss: listed.contrastive,
    losses.NTXentLoss: listed.ntxent,
    losses.TripletMarginLoss: listed.triplet_margin,
}


def tally_listed(
    loss: Loss, description: Description, c: Comparison, learned: Attributes, alone: bool
) -> Tally:
    """`alone` says that no other rank has other tuples."""
    score, formula = score_of(loss.distance), FORMULAS.get(type(loss))
    assert score is not None and c.indices is not None and description.split is not None
    a1, p, a2, n = as_pairs(c.indices)
    pairs = p.shape[0], n.shape[0]
    if alone and not (any(pairs) and description.split.gate.is_open(*pairs)):
        return Tally()  # too few for pml, as a miner's often are late in training
    if formula is None:
        with overriding({(loss, "compute_loss"): partial(_through_masks, loss, score)}):
            return tally_by_anchor(loss, description, c, learned)
    if formula is listed.triplet_margin and len(c.indices) == 4:  # they may be too many to list at once
        with overriding({(loss.distance, "forward"): partial(matrix, score)}):
            return tally_by_anchor(loss, description, c, learned)

    positives, negatives = cells_at(score, c.anchors, c.refs, (a1, p), (a2, n))
    given = listed.Given(positives, negatives, score.sign, a1, a2, len(c))
    tally = Tally(counts={"positives": pairs[0], "negatives": pairs[1]})
    for name, terms in formula(given, *arguments_of(loss, learned)).items():
        skips_zeros = description.sub_losses[name] is reducers.AvgNonZeroReducer
        tally.sums[name] = terms.sum()
        tally.counts[name] = terms.count_nonzero() if skips_zeros else terms.shape[0]
    return tally


def _through_masks(
    loss: Loss, score: Score, anchors: Tensor, labels: Any, pairs: Indices, refs: Tensor, ref_labels: Any
) -> Any:
    """The loss's `compute_loss`, by its fused formula."""
    places = [flat(side, refs) for side in groups(pairs)]
    cells = matrix(score, anchors, refs)
    dropped = [cells.new_ones(cells.numel()).scatter_(0, each, 0) for each in places]
    if not dropped[1].index_select(0, places[0]).all():  # pml says that a pair cannot be on both sides
        return type(loss).compute_loss(loss, anchors, labels, pairs, refs, ref_labels)
    masked = MaskedPairs(cells, score, {side: dropped[side.value].view_as(cells) for side in Side})
    terms, _, nonzero = FUSED[type(loss)].function(masked, *arguments_of(loss, {})).terms["loss"]
    terms = terms * nonzero if isinstance(nonzero, Tensor) else terms
    return of_anchors(terms)
