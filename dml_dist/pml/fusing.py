"""Which pml losses and miners have a fused form, and running it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from pytorch_metric_learning import distances, losses, miners, reducers
from torch import Tensor

from ..base.checks import Indices
from ..base.overrides import Attributes
from ..fused import miners as fused_miners
from ..fused.grid import Layout
from ..fused.losses.circle import circle
from ..fused.losses.contrastive import contrastive
from ..fused.losses.multi_similarity import multi_similarity
from ..fused.losses.ntxent import ntxent
from ..fused.losses.supcon import supcon
from ..fused.losses.triplet import Window, triplet_margin
from ..fused.pairs import Outcome, Pairs, as_number
from ..fused.relations import Labels, Partners
from ..fused.score import COSINE, Score
from ..objectives.objective import Batch, Placement, Tally
from .catalog import Gate, Loss, Miner, name_of, samples_triplets
from .comparison import Comparison, View
from .reducing import reducers_of, sub_losses

if TYPE_CHECKING:
    from .description import Description
    from .losses import PmlLoss


@dataclass(frozen=True)
class Fused:
    function: Callable[..., Outcome]
    arguments: tuple[str, ...]  # the attributes of the loss that it takes, in order
    counts_nonzero: bool = True  # whether it can serve AvgNonZeroReducer
    takes_tensors: bool = True  # whether its arguments may be learnable
    by_sums: bool = True  # whether it is made of plain reductions, which Triton runs and ranks can merge


FUSED: dict[type, Fused] = {
    losses.NTXentLoss: Fused(ntxent, ("temperature",), counts_nonzero=False),
    losses.SupConLoss: Fused(supcon, ("temperature",)),
    losses.ContrastiveLoss: Fused(contrastive, ("pos_margin", "neg_margin")),
    losses.MultiSimilarityLoss: Fused(multi_similarity, ("alpha", "beta", "base"), counts_nonzero=False),
    losses.CircleLoss: Fused(circle, ("gamma", "op", "on", "delta_p", "delta_n"), takes_tensors=False),
    losses.TripletMarginLoss: Fused(triplet_margin, ("margin",), by_sums=False),
}
FUSED_MINERS = (
    miners.MultiSimilarityMiner,
    miners.PairMarginMiner,
    miners.BatchHardMiner,
    miners.TripletMarginMiner,
)


def score_of(distance: Any) -> Score | None:
    if distance.p != 2:
        return None
    if type(distance) in (distances.CosineSimilarity, distances.DotProductSimilarity) and distance.power == 1:
        return Score(distance.normalize_embeddings)
    if type(distance) is distances.LpDistance and distance.power in (1, 2):
        return Score(distance.normalize_embeddings, int(distance.power))
    return None


def why_not_fused(loss: Loss, miner: Miner) -> str | None:
    fused = FUSED.get(type(loss))
    if fused is None:
        return f"only {', '.join(kind.__name__ for kind in FUSED)} are fused, and no subclass of them"
    if getattr(loss, "swap", False) or getattr(loss, "smooth_loss", False) or samples_triplets(loss):
        return "swap, smooth_loss and triplets_per_anchor are not fused"
    if miner is not None and type(miner) not in FUSED_MINERS:
        return f"the miner {name_of(miner)} is not fused"
    if getattr(miner, "allowed_pos_range", None) or getattr(miner, "allowed_neg_range", None):
        return "a miner's allowed ranges are not fused"
    for owner in (loss, miner) if miner is not None else (loss,):
        if score_of(owner.distance) is None:
            return f"the distance of {name_of(owner)} is not cosine, a dot product, or L2 with power 1 or 2"
    if type(miner) is miners.TripletMarginMiner and (
        type(loss) is not losses.TripletMarginLoss or score_of(miner.distance) != score_of(loss.distance)
    ):
        return "TripletMarginMiner is fused only with a TripletMarginLoss that has the same distance"
    counted = (
        reducers.MeanReducer,
        reducers.SumReducer,
        *[reducers.AvgNonZeroReducer] * fused.counts_nonzero,
    )
    for reducer in (reducers_of(loss, name)[0] for name in sub_losses(loss)):
        if type(reducer) not in counted:
            return f"it is not fused with {name_of(reducer)}"
    for name in fused.arguments:
        value = getattr(loss, name)
        if isinstance(value, Tensor) and (value.numel() != 1 or not fused.takes_tensors):
            return f"it is not fused with a tensor of shape {tuple(value.shape)} as {name}"
        if name in ("temperature", "beta", "gamma") and not isinstance(value, Tensor) and not value > 0:
            return f"it is not fused with {name}={value}"
    return None


def why_not_triton(loss: Loss, miner: Miner) -> str | None:
    if not FUSED[type(loss)].by_sums:
        return "it has no Triton kernel"
    return None if miner is None else "the Triton kernels do not mine"


def why_not_merged(loss: Loss, miner: Miner) -> str | None:
    """Why the results of a fused loss over shards of its references do not add up."""
    if not FUSED[type(loss)].by_sums:
        return "each negative is compared with all of its anchor's positives, which other ranks hold"
    if isinstance(miner, miners.BatchHardMiner):
        return "BatchHardMiner picks rows, which other ranks hold"
    return None


def why_classes_are_not_sharded(loss: Loss) -> str | None:
    if type(loss) not in (losses.ArcFaceLoss, losses.CosFaceLoss, losses.NormalizedSoftmaxLoss):
        return (
            "the wrapper shards ArcFaceLoss, CosFaceLoss and NormalizedSoftmaxLoss, and our queues themselves"
        )
    if score_of(loss.distance) != COSINE:
        return "its distance is not the cosine"
    return None if loss.weight_regularizer is None else "a weight_regularizer needs all the classes"


def mirrors(loss: Loss, miner: Miner) -> bool:
    """Whether one walk serves both directions of this fused loss."""
    return miner is None and FUSED[type(loss)].by_sums


def waits(loss: Loss, miner: Miner) -> bool:
    """Whether this fused loss may read from a GPU: to find duplicate rows, or the size of a class."""
    measures = (score_of(owner.distance) for owner in (loss, miner) if owner is not None)
    lists = not FUSED[type(loss)].by_sums or isinstance(miner, miners.BatchHardMiner)
    return lists or any(score is None or score.euclidean for score in measures)


def counts_each_direction(loss: Loss, description: "Description") -> bool:
    """A count of pairs is the same in both directions, but not a count of the anchors with a term."""
    return (
        type(loss) is not losses.ContrastiveLoss
        and reducers.AvgNonZeroReducer in description.sub_losses.values()
    )


def arguments_of(loss: Loss, learned: Attributes) -> list[Any]:
    return [as_number(learned.get((loss, name), getattr(loss, name))) for name in FUSED[type(loss)].arguments]


def tally_fused(objective: "PmlLoss", batch: Batch, comparison: Comparison, learned: Attributes) -> Tally:
    loss, miner, description = objective.loss, objective.miner, objective.description
    fused, pairs = FUSED[type(loss)], _pairs(objective, batch, comparison, loss.distance)
    arguments = arguments_of(loss, learned)
    if isinstance(miner, miners.TripletMarginMiner):
        arguments.append(_window(miner))
    elif miner is not None:
        score: Any = score_of(miner.distance)
        judge = replace(pairs, score=score)
        if isinstance(miner, miners.MultiSimilarityMiner):
            pairs.band = fused_miners.multi_similarity(judge, miner.epsilon)
        else:
            pairs.band = fused_miners.pair_margin(judge, miner.pos_margin, miner.neg_margin)
    outcome, tally = fused.function(pairs, *arguments), Tally()

    apart = objective.view is View.BOTH and counts_each_direction(loss, description)
    for name, terms in outcome.terms.items():
        count: Any = (
            terms.nonzero if description.sub_losses[name] is reducers.AvgNonZeroReducer else terms.size
        )
        for key, mirror in ((name, False), (f"{name} mirror", True)) if apart else ((name, None),):
            tally.sums[key], tally.counts[key] = (
                pairs.total(terms.total, mirror),
                pairs.count(count, bool(mirror)),
            )
    gate, (rows, columns) = description.split.gate, pairs.walk.grid.shape  # type: ignore[union-attr]
    if miner is None and gate is Gate.FEW_PAIRS and rows * (columns - 1) > 2:
        tally.counts["positives"] = 2  # one side has so many, whatever the labels, and that opens the gate
    elif miner is not None or gate is not Gate.NEVER:
        tally.counts |= {
            "positives": pairs.count(outcome.positives),
            "negatives": pairs.count(outcome.negatives),
        }
    if isinstance(miner, miners.TripletMarginMiner):
        tally.counts["num_triplets"] = pairs.count(outcome.terms["loss"].size)
    elif miner is not None:
        tally.counts |= {
            "num_pos_pairs": tally.counts["positives"],
            "num_neg_pairs": tally.counts["negatives"],
        }
    return tally


def mine_batch_hard(objective: "PmlLoss", batch: Batch, comparison: Comparison) -> tuple[Comparison, Indices]:
    """The triplets, against only the references that they use: few enough for the loss's own code."""
    miner: Miner = objective.miner
    anchors, positives, negatives = fused_miners.batch_hard(
        _pairs(objective, batch, comparison, miner.distance)
    )
    # One reference more keeps the set from being empty.
    used, places = torch.cat([positives, negatives, positives.new_zeros(1)]).unique(return_inverse=True)
    ref_labels = None if comparison.partners else comparison.ref_labels[used]
    few = replace(comparison, refs=comparison.refs[used], ref_labels=ref_labels, own=None)
    return few, (anchors, places[: len(anchors)], places[len(anchors) : -1])


def _window(miner: Miner) -> Window:
    margin = float(miner.margin)
    windows = {"easy": (margin, math.inf), "hard": (-math.inf, min(margin, 0)), "semihard": (0, margin)}
    return windows.get(miner.type_of_triplets, (-math.inf, margin))


def _pairs(objective: "PmlLoss", batch: Batch, c: Comparison, distance: Any) -> Pairs:
    score = score_of(distance)
    assert score is not None
    if c.partners and FUSED[type(objective.loss)].by_sums:
        relation: Any = Partners(c.positions)
    elif c.partners:
        relation = Labels(c.spread(c.positions), torch.arange(len(c.refs), device=c.anchors.device))
    else:
        relation = Labels(c.labels, c.ref_labels)
    pairs = objective.pairs(batch, c.anchors, c.refs, score, relation, own=c.own)
    if objective.view is View.BOTH:
        pairs.layout, pairs.peers, pairs.shared = Layout.BOTH, batch.peers, len(c.refs)
    elif objective.route.placement is Placement.OWN_REFERENCES:
        pairs.peers, pairs.shared = batch.peers, len(c)
    elif c.refs is c.anchors and c.ref_labels is c.labels and not c.partners:
        pairs.layout = Layout.SYMMETRIC
    return pairs
