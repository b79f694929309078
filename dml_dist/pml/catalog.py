"""What is known about each of pml's losses, miners and distances. Look-ups are by exact type."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pytorch_metric_learning import distances, losses, miners, reducers
from pytorch_metric_learning.reducers.per_anchor_reducer import aggregation_func
from torch import nn

from ..errors import InputTypeError
from .anchor_function import AnchorFunction

# pml ships no type information.
Loss = Any
Miner = Any

OPT_IN = "splits_by_anchor"
MINED_COUNTS = ("num_triplets", "num_pos_pairs", "num_neg_pairs")  # what every miner records

# For the public modules, which tell these apart.
PLAIN_LOSS, SUM_OF_LOSSES = losses.BaseMetricLossFunction, losses.MultipleLosses
QUEUE, SELF_SUPERVISED = losses.CrossBatchMemory, losses.SelfSupervisedLoss
TAKES_TWO_VIEWS = (losses.SelfSupervisedLoss, losses.VICRegLoss)
TAKES_INDICES_PER_ROW = losses.ManifoldLoss


class Gate(Enum):
    """When pml returns zero without evaluating. It is decided by the pair counts of the global batch."""

    NEVER = auto()
    FEW_PAIRS = auto()  # at most one positive and at most one negative pair
    ONE_SIDED = auto()  # no positive or no negative pair
    EITHER = auto()

    def is_open(self, positives: Any, negatives: Any) -> Any:
        """Of numbers, or of tensors that are not to be read."""
        if self is Gate.FEW_PAIRS:
            return (positives > 1) | (negatives > 1)
        return self is Gate.NEVER or positives * negatives > (self is Gate.EITHER)


class Unit(Enum):
    """What one term of the loss belongs to."""

    PAIR = auto()
    POSITIVE = auto()  # a positive pair, with all the negatives of its anchor
    ANCHOR = auto()
    TRIPLET = auto()
    ROW = auto()  # a row against the loss's own class weights: no other row is involved


@dataclass(frozen=True)
class Split:
    """How a loss splits by anchor."""

    unit: Unit
    gate: Gate = Gate.NEVER
    column_terms: bool = False  # its terms have shape (n, 1)


SPLITS: dict[type, Split] = {
    losses.ContrastiveLoss: Split(Unit.PAIR, Gate.FEW_PAIRS),
    losses.SignalToNoiseRatioContrastiveLoss: Split(Unit.PAIR, Gate.FEW_PAIRS),
    losses.NTXentLoss: Split(Unit.POSITIVE, Gate.EITHER),
    losses.TupletMarginLoss: Split(Unit.POSITIVE, Gate.EITHER, column_terms=True),
    losses.AngularLoss: Split(Unit.POSITIVE, Gate.ONE_SIDED, column_terms=True),
    losses.SupConLoss: Split(Unit.ANCHOR, Gate.EITHER),
    losses.MultiSimilarityLoss: Split(Unit.ANCHOR, Gate.FEW_PAIRS, column_terms=True),
    losses.CircleLoss: Split(Unit.ANCHOR, Gate.FEW_PAIRS, column_terms=True),
    losses.GeneralizedLiftedStructureLoss: Split(Unit.ANCHOR, Gate.FEW_PAIRS, column_terms=True),
    losses.TripletMarginLoss: Split(Unit.TRIPLET),
    losses.MarginLoss: Split(Unit.TRIPLET),
    losses.ArcFaceLoss: Split(Unit.ROW),
    losses.SubCenterArcFaceLoss: Split(Unit.ROW),
    losses.CosFaceLoss: Split(Unit.ROW),
    losses.SphereFaceLoss: Split(Unit.ROW),
    losses.LargeMarginSoftmaxLoss: Split(Unit.ROW),
    losses.NormalizedSoftmaxLoss: Split(Unit.ROW),
    losses.SoftTripleLoss: Split(Unit.ROW),
    losses.ProxyNCALoss: Split(Unit.ROW),
}

WHOLE_BECAUSE: dict[type, str] = {
    losses.DynamicSoftMarginLoss: "it weighs its terms by a histogram of the whole batch",
    losses.FastAPLoss: "pml's implementation takes no references",
    losses.HistogramLoss: "it compares two histograms of the whole batch",
    losses.InstanceLoss: "it depends on the order of all the rows",
    losses.IntraPairVarianceLoss: "its terms depend on the mean over all pairs",
    losses.LiftedStructureLoss: "a pair's term depends on the negatives of both its rows",
    losses.ManifoldLoss: "it inverts a matrix over the whole batch",
    losses.NCALoss: "pml's implementation masks an anchor's own row only in a square matrix",
    losses.NPairsLoss: "it takes the first pair of each class in the whole batch",
    losses.P2SGradLoss: "it reduces its terms itself",
    losses.PNPLoss: "it reduces its terms itself, and takes no references",
    losses.ProxyAnchorLoss: "its terms belong to proxies and span all the rows",
    losses.RankedListLoss: "pml's implementation takes no references",
    losses.SmoothAPLoss: "it depends on the order of all the rows",
    losses.ThresholdConsistentMarginLoss: "it reduces its terms itself",
    losses.VICRegLoss: "its variance and covariance span the whole batch",
}

# Miners that judge each tuple alone, so that an anchor's own copy can be dropped afterwards.
TUPLE_WISE_MINERS = (miners.PairMarginMiner, miners.TripletMarginMiner, miners.AngularMiner)
ROW_WISE_MINERS = (
    *TUPLE_WISE_MINERS,
    miners.BatchEasyHardMiner,
    miners.BatchHardMiner,
    miners.MultiSimilarityMiner,
)
MINED_WHOLE_BECAUSE: dict[type, str] = {
    miners.DistanceWeightedMiner: "it makes one random draw for the whole batch",
    miners.EmbeddingsAlreadyPackagedAsTriplets: "its triplets are positions in the whole batch",
    miners.HDCMiner: "it keeps a share of all the pairs in the batch",
    miners.UniformHistogramMiner: "it draws from a histogram of all the pairs",
}

ROW_WISE_DISTANCES = (
    distances.CosineSimilarity,
    distances.DotProductSimilarity,
    distances.LpDistance,
    distances.SNRDistance,
)


def name_of(module: object) -> str:
    return type(module).__name__


def opted_in(module: nn.Module) -> bool:
    return getattr(module, OPT_IN, False) is True


def is_pml_type(kind: type) -> bool:
    return kind.__module__.startswith("pytorch_metric_learning.")


def pml_ancestor(module: nn.Module) -> type | None:
    return next(filter(is_pml_type, type(module).__mro__), None)


def compares_with_references(loss: Loss) -> bool:
    ancestor = pml_ancestor(loss)
    known = (*losses.CrossBatchMemory.supported_losses(), "BaseMetricLossFunction", "GenericPairLoss")
    return ancestor is not None and ancestor.__name__ in known


def split_of(loss: Loss) -> Split | None:
    if type(loss) in SPLITS:
        return SPLITS[type(loss)]
    if not opted_in(loss) or type(loss).forward is not losses.BaseMetricLossFunction.forward:
        return None
    if isinstance(loss, AnchorFunction):
        return Split(Unit.ANCHOR)
    ancestor = pml_ancestor(loss)
    generic = {
        losses.GenericPairLoss: Split(Unit.PAIR, Gate.FEW_PAIRS),
        losses.BaseMetricLossFunction: Split(Unit.PAIR),
    }
    return (SPLITS | generic).get(ancestor)


def why_distance_is_whole(owner: Loss | Miner) -> str | None:
    distance = owner.distance
    if type(distance) in ROW_WISE_DISTANCES or opted_in(distance):
        return None
    return f"its distance {name_of(distance)} {not_opted_in()}"


def why_mined_whole(miner: Miner) -> str | None:
    if type(miner) in ROW_WISE_MINERS or opted_in(miner):
        return why_distance_is_whole(miner)
    return MINED_WHOLE_BECAUSE.get(type(miner), f"it {not_opted_in()}")


def not_opted_in() -> str:
    return f"is not known to treat each anchor on its own (a subclass says so with `{OPT_IN} = True`)"


def samples_triplets(loss: Loss) -> bool:
    return getattr(loss, "triplets_per_anchor", "all") != "all"


def may_be_random(module: nn.Module) -> bool:
    """Of the module itself, not of its parts. Whatever is a user's code may be."""
    if isinstance(module, reducers.PerAnchorReducer) and module.aggregation_func is not aggregation_func:
        return True
    random = (losses.ManifoldLoss, miners.DistanceWeightedMiner, miners.UniformHistogramMiner)
    known = is_pml_type(type(module)) or type(module).__module__.startswith("torch.nn.")
    return isinstance(module, random) or samples_triplets(module) or not known


def is_plain_queue(module: nn.Module) -> bool:
    """Whether this is pml's CrossBatchMemory, or a subclass that leaves its step alone."""
    return isinstance(module, losses.CrossBatchMemory) and all(
        getattr(type(module), name) is getattr(losses.CrossBatchMemory, name)
        for name in ("forward", "add_to_memory", "create_indices_tuple")
    )


def require_miner(miner: object) -> None:
    if not isinstance(miner, miners.BaseMiner):
        raise InputTypeError(f"miner must extend pml's BaseMiner, not be a {name_of(miner)}")
