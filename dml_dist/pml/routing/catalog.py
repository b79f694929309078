"""What is known about each of pml's losses and miners. A subclass is not assumed to behave like its base."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

from pytorch_metric_learning import distances, losses, miners, reducers
from torch import Tensor, nn

from ...base.autograd import Number
from ...base.modules import uses_method
from ...base.settings import Settings, flatten_settings
from ...errors import InputTypeError
from ...fused.losses.margins import circle, contrastive, listed_contrastive, multi_similarity
from ...fused.losses.softmax import listed_ntxent, ntxent, supcon
from ...fused.losses.triplet import listed_triplet_margin, triplet_margin
from ...fused.pairs import FusedTerms
from ...fused.score import Score
from ...sharding.class_weights import refuse_partial_result
from ..anchor_loss import AnchorLoss

# pml ships no type information.
Loss = Any
Miner = Any

OPT_IN = "splits_by_anchor"
NOT_OPTED_IN = f"is not known to treat each anchor on its own (a subclass says so with `{OPT_IN} = True`)"
MINED_COUNTS = ("num_triplets", "num_pos_pairs", "num_neg_pairs")  # what every miner records
# Packages that keep functions in a module's attributes: pml its `loss_method`, and ZeRO-3 `all_parameters`.
KNOWN_HELPERS = ("pytorch_metric_learning.", "deepspeed.")
TAKES_TWO_VIEWS = (losses.SelfSupervisedLoss, losses.VICRegLoss)
HAVE_CLASS_WEIGHTS = (losses.WeightRegularizerMixin, losses.P2SGradLoss, reducers.ClassWeightedReducer)
ROW_WISE_DISTANCES = (
    distances.CosineSimilarity,
    distances.DotProductSimilarity,
    distances.LpDistance,
    distances.SNRDistance,
)


class ZeroLossRule(Enum):
    """When pml returns zero without evaluating the loss. The pair counts of the global batch decide."""

    NEVER = auto()
    FEW_PAIRS = auto()  # at most one positive and at most one negative pair
    ONE_SIDED = auto()  # no positive or no negative pair
    EITHER = auto()  # both of those cases

    def has_enough_pairs(self, positives: Number, negatives: Number) -> bool | Tensor:
        """Returns a tensor if the counts are tensors, which avoids a device sync."""
        if self is ZeroLossRule.NEVER:
            return True
        if self is ZeroLossRule.FEW_PAIRS:
            return (positives > 1) | (negatives > 1)
        return positives * negatives > (1 if self is ZeroLossRule.EITHER else 0)


class TermType(Enum):
    """What one term of the loss belongs to."""

    PAIR = auto()
    POSITIVE = auto()  # a positive pair, with all the negatives of its anchor
    ANCHOR = auto()
    TRIPLET = auto()
    ROW = auto()  # a row against the loss's own class weights: no other row is involved
    PROXY = auto()  # a class's proxy against all the rows


class Formula(NamedTuple):
    """A loss's fused form, in fused/losses/."""

    function: Callable[..., FusedTerms]
    arguments: tuple[str, ...]  # the attributes of the loss that it takes, in order
    # Given tuples go to pml's own code, unless one of these two is set.
    listed: Callable[..., dict[str, Tensor]] | None = None  # the formula for given tuples
    ignores_repeats: bool = False  # True if a repeated tuple counts once, so that `function` can run on masks
    counts_nonzero: bool = True  # False if it cannot serve AvgNonZeroReducer
    takes_tensors: bool = True  # False if its arguments cannot be learned
    needs_whole_rows: bool = False  # True if it compares each negative with all of its anchor's positives


class LossInfo(NamedTuple):
    """A loss either has a `term_type`, and can be split by anchor, or says why it is evaluated whole."""

    term_type: TermType | None = None
    zero_rule: ZeroLossRule = ZeroLossRule.NEVER
    whole_because: str | None = None
    column_terms: bool = False  # True if the terms have shape (n, 1)
    formula: Formula | None = None
    is_chunked: bool = False  # True if it has a formula in pml/chunked/
    is_fused_head: bool = False  # True if it is a softmax over cosines, whose class weights can be sharded
    takes_references: bool = True  # False if pml's code refuses or misreads a ref_emb
    takes_tuples: bool = True
    needs_labels: bool = False  # True if given tuples only weight its rows, as they do a classifier's
    needs_cosine: bool = False  # True if it splits with no other distance
    own_means: tuple[str, ...] = ()  # if it ignores its reducer: the names of the means that it adds up
    has_temperature: bool = False
    uses_rng: bool = False


class MinerInfo(NamedTuple):
    whole_because: str | None = None  # None if it treats each anchor on its own
    is_fused: bool = False
    uses_rng: bool = False
    # The method that must not see an anchor's own copy. None if such tuples can be dropped afterwards.
    selects_in: str | None = None


LOSSES: dict[type, LossInfo] = {
    losses.NTXentLoss: LossInfo(
        TermType.POSITIVE,
        ZeroLossRule.EITHER,
        formula=Formula(ntxent, ("temperature",), listed_ntxent, counts_nonzero=False),
        has_temperature=True,
    ),
    losses.SupConLoss: LossInfo(
        TermType.ANCHOR,
        ZeroLossRule.EITHER,
        formula=Formula(supcon, ("temperature",), ignores_repeats=True),
        has_temperature=True,
    ),
    losses.ContrastiveLoss: LossInfo(
        TermType.PAIR,
        ZeroLossRule.FEW_PAIRS,
        formula=Formula(contrastive, ("pos_margin", "neg_margin"), listed_contrastive),
    ),
    losses.MultiSimilarityLoss: LossInfo(
        TermType.ANCHOR,
        ZeroLossRule.FEW_PAIRS,
        column_terms=True,
        formula=Formula(
            multi_similarity, ("alpha", "beta", "base"), ignores_repeats=True, counts_nonzero=False
        ),
    ),
    losses.CircleLoss: LossInfo(
        TermType.ANCHOR,
        ZeroLossRule.FEW_PAIRS,
        column_terms=True,
        formula=Formula(
            circle, ("gamma", "op", "on", "delta_p", "delta_n"), ignores_repeats=True, takes_tensors=False
        ),
    ),
    losses.TripletMarginLoss: LossInfo(
        TermType.TRIPLET,
        formula=Formula(triplet_margin, ("margin",), listed_triplet_margin, needs_whole_rows=True),
    ),
    losses.SignalToNoiseRatioContrastiveLoss: LossInfo(TermType.PAIR, ZeroLossRule.FEW_PAIRS),
    losses.TupletMarginLoss: LossInfo(TermType.POSITIVE, ZeroLossRule.EITHER, column_terms=True),
    losses.AngularLoss: LossInfo(TermType.POSITIVE, ZeroLossRule.ONE_SIDED, column_terms=True),
    losses.GeneralizedLiftedStructureLoss: LossInfo(
        TermType.ANCHOR, ZeroLossRule.FEW_PAIRS, column_terms=True
    ),
    losses.MarginLoss: LossInfo(TermType.TRIPLET),
    losses.NCALoss: LossInfo(TermType.ANCHOR, is_chunked=True, needs_labels=True),
    losses.IntraPairVarianceLoss: LossInfo(TermType.PAIR, ZeroLossRule.FEW_PAIRS, is_chunked=True),
    losses.LiftedStructureLoss: LossInfo(
        TermType.POSITIVE, ZeroLossRule.EITHER, column_terms=True, is_chunked=True
    ),
    losses.FastAPLoss: LossInfo(TermType.ANCHOR, is_chunked=True, takes_references=False, needs_labels=True),
    losses.RankedListLoss: LossInfo(
        TermType.ANCHOR, is_chunked=True, takes_references=False, takes_tuples=False
    ),
    losses.PNPLoss: LossInfo(
        TermType.ANCHOR, is_chunked=True, takes_references=False, takes_tuples=False, own_means=("loss",)
    ),
    losses.HistogramLoss: LossInfo(
        TermType.PAIR, is_chunked=True, takes_references=False, needs_cosine=True, own_means=("loss",)
    ),
    losses.ThresholdConsistentMarginLoss: LossInfo(
        TermType.PAIR,
        is_chunked=True,
        takes_references=False,
        needs_cosine=True,
        own_means=("pos_loss", "neg_loss"),
    ),
    losses.ProxyAnchorLoss: LossInfo(
        TermType.PROXY, is_chunked=True, takes_references=False, needs_labels=True
    ),
    losses.ArcFaceLoss: LossInfo(TermType.ROW, is_fused_head=True),
    losses.SubCenterArcFaceLoss: LossInfo(TermType.ROW, is_fused_head=True),
    losses.CosFaceLoss: LossInfo(TermType.ROW, is_fused_head=True),
    losses.NormalizedSoftmaxLoss: LossInfo(TermType.ROW, is_fused_head=True, has_temperature=True),
    losses.SphereFaceLoss: LossInfo(TermType.ROW),
    losses.LargeMarginSoftmaxLoss: LossInfo(TermType.ROW),
    losses.SoftTripleLoss: LossInfo(TermType.ROW),
    losses.ProxyNCALoss: LossInfo(TermType.ROW),
    losses.DynamicSoftMarginLoss: LossInfo(
        whole_because="it weighs its terms by a histogram of the whole batch"
    ),
    losses.InstanceLoss: LossInfo(whole_because="it depends on the order of all the rows"),
    losses.ManifoldLoss: LossInfo(whole_because="it inverts a matrix over the whole batch", uses_rng=True),
    losses.NPairsLoss: LossInfo(whole_because="it takes the first pair of each class in the whole batch"),
    losses.P2SGradLoss: LossInfo(whole_because="it reduces its terms itself"),
    losses.SmoothAPLoss: LossInfo(whole_because="it groups the rows by their position in the whole batch"),
    losses.VICRegLoss: LossInfo(whole_because="its variance and covariance span the whole batch"),
    # The bases of subclasses that opt in to splitting.
    AnchorLoss: LossInfo(TermType.ANCHOR),
    losses.GenericPairLoss: LossInfo(TermType.PAIR, ZeroLossRule.FEW_PAIRS),
    losses.BaseMetricLossFunction: LossInfo(TermType.PAIR),
}

MINERS: dict[type, MinerInfo] = {
    miners.AngularMiner: MinerInfo(),
    miners.PairMarginMiner: MinerInfo(is_fused=True),
    miners.TripletMarginMiner: MinerInfo(is_fused=True),
    miners.MultiSimilarityMiner: MinerInfo(is_fused=True, selects_in="mine"),
    miners.BatchHardMiner: MinerInfo(is_fused=True, selects_in="get_positives"),
    miners.BatchEasyHardMiner: MinerInfo(selects_in="get_positives"),
    miners.DistanceWeightedMiner: MinerInfo("it makes one random draw for the whole batch", uses_rng=True),
    miners.EmbeddingsAlreadyPackagedAsTriplets: MinerInfo("its triplets are positions in the whole batch"),
    miners.HDCMiner: MinerInfo("it keeps a share of all the pairs in the batch", selects_in="set_idx"),
    miners.UniformHistogramMiner: MinerInfo(
        "it draws from a histogram of all the pairs",
        uses_rng=True,
        selects_in="get_uniformly_distributed_pairs",
    ),
}


def loss_info(loss: Loss) -> LossInfo:
    ancestor = AnchorLoss if isinstance(loss, AnchorLoss) else pml_ancestor(loss)
    base = LOSSES.get(ancestor or object, LossInfo())
    if type(loss) in LOSSES and is_pml_type(type(loss)):
        return base
    keeps_forward = type(loss).forward is losses.BaseMetricLossFunction.forward
    if base.term_type is not None and not base.is_chunked and opted_in(loss) and keeps_forward:
        return LossInfo(base.term_type, base.zero_rule, column_terms=base.column_terms)
    return LossInfo(whole_because=f"it {NOT_OPTED_IN}")


def miner_info(miner: Miner) -> MinerInfo:
    return MINERS.get(type(miner)) or MinerInfo(None if opted_in(miner) else f"it {NOT_OPTED_IN}")


def uses_rng(modules: Iterable[nn.Module]) -> bool:
    """Whether any of these parts of a loss or miner may draw random numbers. A user's code always may."""
    for module in modules:
        kind = type(module)
        info = LOSSES.get(kind) or MINERS.get(kind)
        is_known = is_pml_type(kind) or kind.__module__.startswith("torch.nn.")
        is_users = not is_known or replaced_methods(module)
        if is_users or samples_triplets(module) or (info is not None and info.uses_rng):
            return True
    return False


def fused_score(owner: Loss | Miner) -> Score | None:
    """The fused form of the owner's distance, if it has one."""
    distance = owner.distance
    if distance.p != 2:
        return None
    if type(distance) in (distances.CosineSimilarity, distances.DotProductSimilarity) and distance.power == 1:
        return Score(distance.normalize_embeddings)
    if type(distance) is distances.LpDistance and distance.power in (1, 2):
        return Score(distance.normalize_embeddings, int(distance.power))
    return None


def score_of(owner: Loss | Miner) -> Score:
    """`fused_score`, for an owner that is known to have one."""
    score = fused_score(owner)
    assert score is not None
    return score


def formula_of(loss: Loss) -> Formula:
    """For a loss that is known to be fused."""
    formula = LOSSES[type(loss)].formula
    assert formula is not None
    return formula


def name_of(module: object) -> str:
    return type(module).__name__


def opted_in(module: nn.Module) -> bool:
    return getattr(module, OPT_IN, False) is True


def is_pml_type(kind: type) -> bool:
    return kind.__module__.startswith("pytorch_metric_learning.")


def pml_ancestor(module: nn.Module) -> type | None:
    return next(filter(is_pml_type, type(module).__mro__), None)


def replaced_methods(module: nn.Module) -> list[str]:
    """The names of the methods and functions that the user has replaced on this instance."""
    kind = type(module)
    names = []
    for name, value in vars(module).items():
        if not callable(value) or name == "weight_init_func" or value is refuse_partial_result:
            continue
        hides_a_method = callable(getattr(kind, name, None))
        is_foreign = not str(getattr(value, "__module__", "")).startswith(KNOWN_HELPERS)
        if hides_a_method or (is_pml_type(kind) and is_foreign and not name.startswith("_")):
            names.append(name)
    return names


def is_stock(module: nn.Module, kind: type) -> bool:
    """Whether `module` runs exactly the code of `kind`."""
    return type(module) is kind and not replaced_methods(module)


def compares_with_references(loss: Loss) -> bool:
    ancestor = pml_ancestor(loss)
    known = (*losses.CrossBatchMemory.supported_losses(), "BaseMetricLossFunction", "GenericPairLoss")
    return ancestor is not None and ancestor.__name__ in known


def samples_triplets(loss: Loss) -> bool:
    return getattr(loss, "triplets_per_anchor", "all") != "all"


def is_plain_queue(module: nn.Module) -> bool:
    """Whether this is pml's CrossBatchMemory, or a subclass that does not override its step."""
    queue = losses.CrossBatchMemory
    steps = ("forward", "add_to_memory", "create_indices_tuple")
    return isinstance(module, queue) and all(uses_method(module, getattr(queue, name)) for name in steps)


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
