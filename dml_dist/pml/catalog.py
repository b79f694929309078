"""What is known about each of pml's losses, miners and distances. Look-ups are by exact type."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pytorch_metric_learning import distances, losses, miners, reducers
from torch import Tensor, nn

from ..base.autograd import Number
from ..base.overrides import runs
from ..base.settings import Settings, flatten_settings
from ..errors import InputTypeError
from ..objectives.objective import Draws
from ..pipeline.class_shard import refuse_partial_result
from .anchor_loss import AnchorLoss

# pml ships no type information.
Loss = Any
Miner = Any

OPT_IN = "splits_by_anchor"
MINED_COUNTS = ("num_triplets", "num_pos_pairs", "num_neg_pairs")  # what every miner records

# For the public modules, which tell these apart.
PLAIN_LOSS = losses.BaseMetricLossFunction
SUM_OF_LOSSES = losses.MultipleLosses
QUEUE = losses.CrossBatchMemory
SELF_SUPERVISED = losses.SelfSupervisedLoss
TAKES_TWO_VIEWS = (losses.SelfSupervisedLoss, losses.VICRegLoss)
TAKES_INDICES_PER_ROW = losses.ManifoldLoss

HAVE_CLASS_WEIGHTS = (losses.WeightRegularizerMixin, losses.P2SGradLoss, reducers.ClassWeightedReducer)
# Those that divide their logits by an attribute `temperature`.
HAVE_A_TEMPERATURE = (losses.NTXentLoss, losses.SupConLoss, losses.NormalizedSoftmaxLoss)


class Gate(Enum):
    """When pml returns zero without evaluating. It is decided by the pair counts of the global batch."""

    NEVER = auto()
    FEW_PAIRS = auto()  # at most one positive and at most one negative pair
    ONE_SIDED = auto()  # no positive or no negative pair
    EITHER = auto()  # both of those cases

    def is_open(self, positives: Number, negatives: Number) -> bool | Tensor:
        """A tensor if the counts are tensors, so that the host need not wait for them."""
        if self is Gate.NEVER:
            return True
        if self is Gate.FEW_PAIRS:
            return (positives > 1) | (negatives > 1)
        return positives * negatives > (1 if self is Gate.EITHER else 0)


class Unit(Enum):
    """What one term of the loss belongs to."""

    PAIR = auto()
    POSITIVE = auto()  # a positive pair, with all the negatives of its anchor
    ANCHOR = auto()
    TRIPLET = auto()
    ROW = auto()  # a row against the loss's own class weights: no other row is involved


@dataclass(frozen=True)
class Splitting:
    """How a loss splits by anchor."""

    unit: Unit
    gate: Gate = Gate.NEVER
    column_terms: bool = False  # its terms have shape (n, 1)


SPLITS: dict[type, Splitting] = {
    losses.ContrastiveLoss: Splitting(Unit.PAIR, Gate.FEW_PAIRS),
    losses.SignalToNoiseRatioContrastiveLoss: Splitting(Unit.PAIR, Gate.FEW_PAIRS),
    losses.NTXentLoss: Splitting(Unit.POSITIVE, Gate.EITHER),
    losses.TupletMarginLoss: Splitting(Unit.POSITIVE, Gate.EITHER, column_terms=True),
    losses.AngularLoss: Splitting(Unit.POSITIVE, Gate.ONE_SIDED, column_terms=True),
    losses.SupConLoss: Splitting(Unit.ANCHOR, Gate.EITHER),
    losses.MultiSimilarityLoss: Splitting(Unit.ANCHOR, Gate.FEW_PAIRS, column_terms=True),
    losses.CircleLoss: Splitting(Unit.ANCHOR, Gate.FEW_PAIRS, column_terms=True),
    losses.GeneralizedLiftedStructureLoss: Splitting(Unit.ANCHOR, Gate.FEW_PAIRS, column_terms=True),
    losses.TripletMarginLoss: Splitting(Unit.TRIPLET),
    losses.MarginLoss: Splitting(Unit.TRIPLET),
    losses.ArcFaceLoss: Splitting(Unit.ROW),
    losses.SubCenterArcFaceLoss: Splitting(Unit.ROW),
    losses.CosFaceLoss: Splitting(Unit.ROW),
    losses.SphereFaceLoss: Splitting(Unit.ROW),
    losses.LargeMarginSoftmaxLoss: Splitting(Unit.ROW),
    losses.NormalizedSoftmaxLoss: Splitting(Unit.ROW),
    losses.SoftTripleLoss: Splitting(Unit.ROW),
    losses.ProxyNCALoss: Splitting(Unit.ROW),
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


def replaced_methods(module: nn.Module) -> list[str]:
    """The names under which this one object has been given code that its class does not have."""
    kind = type(module)
    names = []
    for name, value in vars(module).items():
        if not callable(value) or name == "weight_init_func":  # an argument that only the constructor calls
            continue
        hides_a_method = callable(getattr(kind, name, None))
        # pml keeps some of its own functions in attributes, such as GenericPairLoss.loss_method.
        is_foreign = not str(getattr(value, "__module__", "")).startswith("pytorch_metric_learning.")
        if hides_a_method or (is_pml_type(kind) and is_foreign and not name.startswith("_")):
            names.append(name)
    return names


def why_replaced(owner: nn.Module, honoured: Iterable[str] = ()) -> str | None:
    """Nothing is known of a method that was replaced on `owner` or on a part of it, as of a subclass."""
    for part in owner.modules():
        if isinstance(part, reducers.PerAnchorReducer):
            honoured = (*honoured, "aggregation_func")  # an argument, which reducers.py looks at
        replaced = {name for name in replaced_methods(part) if vars(part)[name] is not refuse_partial_result}
        if names := sorted(replaced - set(honoured)):
            return f"{name_of(part)}.{names[0]} has been replaced"
    return None


def is_stock(module: nn.Module, kind: type) -> bool:
    """Whether `module` runs exactly the code of `kind`."""
    return type(module) is kind and not replaced_methods(module)


def compares_with_references(loss: Loss) -> bool:
    ancestor = pml_ancestor(loss)
    known = (*losses.CrossBatchMemory.supported_losses(), "BaseMetricLossFunction", "GenericPairLoss")
    return ancestor is not None and ancestor.__name__ in known


def splitting_of(loss: Loss) -> Splitting | None:
    if type(loss) in SPLITS:
        return SPLITS[type(loss)]
    if not opted_in(loss) or type(loss).forward is not losses.BaseMetricLossFunction.forward:
        return None
    if isinstance(loss, AnchorLoss):
        return Splitting(Unit.ANCHOR)
    ancestor = pml_ancestor(loss)
    generic = {
        losses.GenericPairLoss: Splitting(Unit.PAIR, Gate.FEW_PAIRS),
        losses.BaseMetricLossFunction: Splitting(Unit.PAIR),
    }
    return (SPLITS | generic).get(ancestor)


def why_distance_is_whole(owner: Loss | Miner) -> str | None:
    distance = owner.distance
    if type(distance) in ROW_WISE_DISTANCES or opted_in(distance):
        return None
    return f"its distance {name_of(distance)} {not_opted_in()}"


def why_mined_whole(miner: Miner) -> str | None:
    if type(miner) in ROW_WISE_MINERS or opted_in(miner):
        return why_replaced(miner) or why_distance_is_whole(miner)
    return MINED_WHOLE_BECAUSE.get(type(miner), f"it {not_opted_in()}")


def not_opted_in() -> str:
    return f"is not known to treat each anchor on its own (a subclass says so with `{OPT_IN} = True`)"


def samples_triplets(loss: Loss) -> bool:
    return getattr(loss, "triplets_per_anchor", "all") != "all"


def draws_of(modules: Iterable[nn.Module], is_row_wise: bool) -> Draws:
    """Of a loss or miner with all its parts. A user's code may draw."""
    random = (losses.ManifoldLoss, miners.DistanceWeightedMiner, miners.UniformHistogramMiner)
    found = Draws.NEVER
    for module in modules:
        if isinstance(module, random) or samples_triplets(module):
            return Draws.ALWAYS
        is_known = is_pml_type(type(module)) or type(module).__module__.startswith("torch.nn.")
        if not is_known or replaced_methods(module):
            found = Draws.PERHAPS if is_row_wise else Draws.ALWAYS
    return found


def is_plain_queue(module: nn.Module) -> bool:
    """Whether this is pml's CrossBatchMemory, or a subclass that leaves its step alone."""
    steps = ("forward", "add_to_memory", "create_indices_tuple")
    return isinstance(module, QUEUE) and all(runs(module, getattr(QUEUE, name)) for name in steps)


def require_miner(miner: object) -> None:
    if not isinstance(miner, miners.BaseMiner):
        raise InputTypeError(f"miner must extend pml's BaseMiner, not be a {name_of(miner)}")


def dot_product_ntxent() -> Loss:
    """Cross-entropy of the rows' plain dot products, for rows that their model has normalised."""
    return losses.NTXentLoss(distance=distances.DotProductSimilarity(normalize_embeddings=False))


def settings_of(name: str, module: nn.Module | None) -> Settings:
    """The constructor arguments of a loss or miner, and of its distance, reducers and regularizers."""
    return flatten_settings(name, module, ("pytorch_metric_learning.", "dml_dist"))


def takes_class_indices(loss: Loss) -> bool:
    """Whether the loss looks up something by each row's label, such as a class weight."""
    for part in loss.modules():
        has_class_margins = isinstance(part, losses.MarginLoss) and part.beta.numel() > 1
        if has_class_margins or isinstance(part, HAVE_CLASS_WEIGHTS):
            return True
    return False
