"""Which pml losses and miners have a fused form, and why the others do not."""

from collections.abc import Callable
from dataclasses import dataclass

from pytorch_metric_learning import distances, losses, miners, reducers
from torch import Tensor, nn

from ..fused.losses import listed
from ..fused.losses.circle import circle
from ..fused.losses.contrastive import contrastive
from ..fused.losses.multi_similarity import multi_similarity
from ..fused.losses.ntxent import ntxent
from ..fused.losses.supcon import supcon
from ..fused.losses.triplet import triplet_margin
from ..fused.pairs import Outcome
from ..fused.score import COSINE, Score
from .catalog import Loss, Miner, name_of, samples_triplets, why_replaced
from .reducers import reducers_of, sub_losses


@dataclass(frozen=True)
class Formula:
    """A pml loss in fused/losses/."""

    function: Callable[..., Outcome]
    arguments: tuple[str, ...]  # the attributes of the loss that it takes, in order
    # For given tuples, if a repeated one counts again. Otherwise `function` serves, through masks.
    listed: Callable[..., dict[str, Tensor]] | None = None
    counts_nonzero: bool = True  # False if it cannot serve AvgNonZeroReducer
    takes_tensors: bool = True  # False if its arguments cannot be learned
    needs_whole_rows: bool = False  # True if it compares each negative with all of its anchor's positives


FORMULAS: dict[type, Formula] = {
    losses.NTXentLoss: Formula(ntxent, ("temperature",), listed.ntxent, counts_nonzero=False),
    losses.SupConLoss: Formula(supcon, ("temperature",)),
    losses.ContrastiveLoss: Formula(contrastive, ("pos_margin", "neg_margin"), listed.contrastive),
    losses.MultiSimilarityLoss: Formula(multi_similarity, ("alpha", "beta", "base"), counts_nonzero=False),
    losses.CircleLoss: Formula(circle, ("gamma", "op", "on", "delta_p", "delta_n"), takes_tensors=False),
    losses.TripletMarginLoss: Formula(
        triplet_margin, ("margin",), listed.triplet_margin, needs_whole_rows=True
    ),
}
FUSED_MINERS = (
    miners.MultiSimilarityMiner,
    miners.PairMarginMiner,
    miners.BatchHardMiner,
    miners.TripletMarginMiner,
)
SHARDED_HEADS = (
    losses.ArcFaceLoss,
    losses.SubCenterArcFaceLoss,
    losses.CosFaceLoss,
    losses.NormalizedSoftmaxLoss,
)
MUST_BE_POSITIVE = ("temperature", "beta", "gamma")  # of the formulas' arguments


def score_of(owner: Loss | Miner) -> Score:
    """That of its distance, which must have a fused form."""
    score = _score_if_fused(owner)
    assert score is not None
    return score


def why_not_fused(loss: Loss, miner: Miner | None) -> str | None:
    formula = FORMULAS.get(type(loss))
    if formula is None:
        return f"only {', '.join(kind.__name__ for kind in FORMULAS)} are fused, and no subclass of them"
    if getattr(loss, "swap", False) or getattr(loss, "smooth_loss", False) or samples_triplets(loss):
        return "swap, smooth_loss and triplets_per_anchor are not fused"
    return (
        _why_distance_is_not_fused(loss)
        or (None if miner is None else _why_miner_is_not_fused(loss, miner))
        or _why_reducer_is_not_fused(loss, formula)
        or _why_arguments_are_not_fused(loss, formula)
    )


def why_not_triton(loss: Loss, miner: Miner | None) -> str | None:
    if FORMULAS[type(loss)].needs_whole_rows:
        return "it has no Triton kernel"
    return None if miner is None else "the Triton kernels do not mine"


def why_not_merged(loss: Loss, miner: Miner | None) -> str | None:
    """Why the results of a fused loss over shards of its references do not add up."""
    if FORMULAS[type(loss)].needs_whole_rows:
        return "each negative is compared with all of its anchor's positives, which other ranks hold"
    if isinstance(miner, miners.BatchHardMiner):
        return "BatchHardMiner picks rows, which other ranks hold"
    return None


def why_classes_are_not_sharded(loss: Loss) -> str | None:
    if type(loss) not in SHARDED_HEADS:
        names = ", ".join(kind.__name__ for kind in SHARDED_HEADS)
        return f"the wrapper shards {names}, and our queues shard themselves"
    if _score_if_fused(loss) != COSINE:
        return "its distance is not the cosine"
    if loss.weight_regularizer is not None:
        return "a weight_regularizer needs all the classes"
    # The sharded softmax is ours, and of the loss's own code it calls only the margin.
    reason = why_replaced(loss, honoured=["modify_cosine_of_target_classes"])
    if hasattr(loss, "cross_entropy") and not _is_plain(loss.cross_entropy):
        reason = reason or "its cross_entropy has been changed"
    return reason and f"{reason}, which the sharded softmax would ignore. Undo that, or pass sharded=False"


def has_one_pass_for_both_directions(loss: Loss, miner: Miner | None) -> bool:
    return miner is None and not FORMULAS[type(loss)].needs_whole_rows


def reads_device(loss: Loss, miner: Miner | None) -> bool:
    """Whether this fused loss may wait for a GPU: to find duplicate rows, or the size of a class."""
    has_distance = any(score_of(owner).euclidean for owner in (loss, miner) if owner is not None)
    return has_distance or FORMULAS[type(loss)].needs_whole_rows


def _score_if_fused(owner: Loss | Miner) -> Score | None:
    distance = owner.distance
    if distance.p != 2:
        return None
    if type(distance) in (distances.CosineSimilarity, distances.DotProductSimilarity) and distance.power == 1:
        return Score(distance.normalize_embeddings)
    if type(distance) is distances.LpDistance and distance.power in (1, 2):
        return Score(distance.normalize_embeddings, int(distance.power))
    return None


def _is_plain(cross_entropy: nn.Module) -> bool:
    if not isinstance(cross_entropy, nn.CrossEntropyLoss):
        return False
    ignores_a_class = cross_entropy.ignore_index >= 0
    return cross_entropy.weight is None and cross_entropy.label_smoothing == 0 and not ignores_a_class


def _why_distance_is_not_fused(owner: Loss | Miner) -> str | None:
    if _score_if_fused(owner) is None:
        return f"the distance of {name_of(owner)} is not cosine, a dot product, or L2 with power 1 or 2"
    return None


def _why_miner_is_not_fused(loss: Loss, miner: Miner) -> str | None:
    if type(miner) not in FUSED_MINERS:
        return f"the miner {name_of(miner)} is not fused"
    if getattr(miner, "allowed_pos_range", None) or getattr(miner, "allowed_neg_range", None):
        return "a miner's allowed ranges are not fused"
    if reason := _why_distance_is_not_fused(miner):
        return reason
    suits_triplet_miner = type(loss) is losses.TripletMarginLoss and score_of(miner) == score_of(loss)
    if type(miner) is miners.TripletMarginMiner and not suits_triplet_miner:
        return "TripletMarginMiner is fused only with a TripletMarginLoss that has the same distance"
    return None


def _why_reducer_is_not_fused(loss: Loss, formula: Formula) -> str | None:
    served = [reducers.MeanReducer, reducers.SumReducer]
    if formula.counts_nonzero:
        served.append(reducers.AvgNonZeroReducer)
    for name in sub_losses(loss):
        outermost = reducers_of(loss, name)[0]
        if type(outermost) not in served:
            return f"it is not fused with {name_of(outermost)}"
    return None


def _why_arguments_are_not_fused(loss: Loss, formula: Formula) -> str | None:
    for name in formula.arguments:
        value = getattr(loss, name)
        if isinstance(value, Tensor):
            if value.numel() != 1 or not formula.takes_tensors:
                return f"it is not fused with a tensor of shape {tuple(value.shape)} as {name}"
        elif name in MUST_BE_POSITIVE and not value > 0:
            return f"it is not fused with {name}={value}"
    return None
