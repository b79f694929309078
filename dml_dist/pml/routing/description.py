"""The properties of a pml loss and its miner that decide the route. They are cached by the settings."""

from dataclasses import dataclass

import numpy as np
from pytorch_metric_learning import losses, miners, reducers
from pytorch_metric_learning.reducers.per_anchor_reducer import aggregation_func
from torch import Tensor, nn

from ...base.autograd import Number
from ...fused.score import COSINE
from . import catalog
from .catalog import Formula, Loss, LossInfo, Miner, TermType, name_of
from .reducers import ADDITIVE_REDUCERS, reducers_of, reduces_per_anchor, sub_losses

CACHE_SIZE = 256
MUST_BE_POSITIVE = ("temperature", "beta", "gamma")  # among the arguments of a fused formula
FUSED_HEADS = ", ".join(kind.__name__ for kind, info in catalog.LOSSES.items() if info.is_fused_head)
FUSED_PAIR_LOSSES = ", ".join(kind.__name__ for kind, info in catalog.LOSSES.items() if info.formula)
ONLY_SOME_ARE_FUSED = f"only {FUSED_PAIR_LOSSES}, {FUSED_HEADS} are fused, and no subclass of them"


@dataclass(frozen=True, eq=False)
class LossDescription:
    name: str
    miner: str | None  # its name
    info: LossInfo
    sub_losses: dict[str, type]  # with the type of each one's innermost reducer
    parameters: tuple[tuple[str, str], ...]  # (submodule path, attribute) of each learnable tensor
    uses_rng: bool
    keeps_statistics: bool  # True if any part has collect_stats on
    records_in_forward: bool  # True if some of those statistics come only from the loss's own forward
    fused_syncs_device: bool  # True if the fused loss syncs the device
    # Why each route is unavailable, or None if it is available.
    whole_because: str | None
    mined_whole_because: str | None
    not_in_queue: str | None
    not_fused: str | None
    not_fused_as_head: str | None
    not_triton: str | None
    not_sharded_in_queue: str | None
    not_sharded_by_class: str | None

    @property
    def is_classifier(self) -> bool:
        """Whether a row's term depends only on that row and on class weights."""
        return self.info.term_type is TermType.ROW


_PLAIN = {bool, float, int, str, type(None)}
_NOT_SETTINGS = {*vars(nn.Module()), *catalog.MINED_COUNTS, "_record_these", "_record_these_stats"}
_cache: dict[tuple[object, ...], LossDescription] = {}


def describe(loss: Loss, miner: Miner | None) -> tuple[LossDescription, dict[tuple[nn.Module, str], Number]]:
    """Returns the description, and the loss's learnable tensors by (owner, attribute)."""
    settings: list[object] = []
    _add_settings(loss, settings)
    if miner is not None:
        _add_settings(miner, settings)
    if (description := _cache.get(key := tuple(settings))) is None:
        if len(_cache) >= CACHE_SIZE:  # a scheduled margin makes a new one in every step
            _cache.clear()
        description = _cache[key] = _read(loss, miner)
    owners = [(loss.get_submodule(path), name) for path, name in description.parameters]
    return description, {(owner, name): getattr(owner, name) for owner, name in owners}


def _add_settings(module: nn.Module, settings: list[object]) -> None:
    """Appends everything that a description may depend on. It runs in every call, so it must be fast."""
    attributes = vars(module)
    settings += type(module), getattr(type(module), catalog.OPT_IN, None)
    recorded = attributes.get("_record_these_stats", ())
    for name in attributes.keys() - _NOT_SETTINGS:
        if name not in recorded:
            value = attributes[name]
            settings += name, value if type(value) in _PLAIN else _summary(value)
    for name, value in (*attributes["_parameters"].items(), *attributes["_buffers"].items()):
        settings += name, _summary(value)
    for name, child in attributes["_modules"].items():
        settings.append(name)
        if child is not None:
            _add_settings(child, settings)
    settings.append(None)


def _summary(value: object) -> object:
    if isinstance(value, Tensor):
        return type(value), value.shape, value.requires_grad
    return value if isinstance(value, np.number) else getattr(value, "__code__", type(value))


def _read(loss: Loss, miner: Miner | None) -> LossDescription:
    info = catalog.loss_info(loss)
    cannot_split = info.whole_because or _why_options_prevent_splitting(loss, info)
    whole_because = cannot_split or _find_replaced_method(loss)
    mined_whole_because = None if miner is None else why_mined_whole(miner)
    not_fused = _why_not_fused(loss, info.formula, miner) or whole_because or mined_whole_because
    needs_whole_rows = info.formula is not None and info.formula.needs_whole_rows
    parts = [*loss.modules(), *([] if miner is None else miner.modules())]
    keeps_statistics = any(getattr(part, "collect_stats", False) for part in parts)
    has_own_statistics = info.term_type in (TermType.ROW, TermType.PROXY) or bool(
        getattr(loss, "_record_these_stats", ())
    )
    owners = [] if not_fused else [owner for owner in (loss, miner) if owner is not None]
    # Finding the size of the largest class, or duplicate rows, syncs the device.
    finds_rows = needs_whole_rows or any(catalog.score_of(owner).euclidean for owner in owners)
    not_fused_as_head = _why_not_fused_as_head(loss, info) or cannot_split

    not_triton = not_fused
    not_sharded = "collect_stats needs all the references" if keeps_statistics else None
    not_sharded_in_queue = not_fused
    if not not_fused and needs_whole_rows:
        not_triton = "it has no Triton kernel"
        not_sharded_in_queue = "it needs all of an anchor's positives, which other ranks hold"
    elif not not_fused and miner is not None:
        not_triton = "the Triton kernels do not mine"
        if isinstance(miner, miners.BatchHardMiner):
            not_sharded_in_queue = "BatchHardMiner picks rows, which other ranks hold"
    return LossDescription(
        name=name_of(loss),
        miner=None if miner is None else name_of(miner),
        info=info,
        sub_losses={}
        if cannot_split
        else dict.fromkeys(info.own_means, reducers.MeanReducer) or sub_losses(loss),
        parameters=_learnable_tensors(loss, with_attributes=not cannot_split),
        uses_rng=catalog.uses_rng(parts),
        keeps_statistics=keeps_statistics,
        records_in_forward=keeps_statistics and has_own_statistics,
        fused_syncs_device=finds_rows or keeps_statistics,
        whole_because=whole_because,
        mined_whole_because=mined_whole_because,
        not_in_queue=_why_not_in_queue(loss, info, whole_because),
        not_fused=not_fused,
        not_fused_as_head=not_fused_as_head,
        not_triton=not_triton,
        not_sharded_in_queue=not_sharded_in_queue or not_sharded,
        not_sharded_by_class=_why_not_sharded_by_class(loss, info) or not_fused_as_head or not_sharded,
    )


def _learnable_tensors(loss: Loss, with_attributes: bool) -> tuple[tuple[str, str], ...]:
    """Without `with_attributes`, only parameters: an unknown loss may keep old results in attributes."""
    result = []
    for path, part in loss.named_modules():
        candidates = vars(part)["_parameters"] | (vars(part) if with_attributes else {})
        for name, value in candidates.items():
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            if is_float and (value.requires_grad or isinstance(value, nn.Parameter)):
                result.append((path, name))
    return tuple(result)


def why_mined_whole(miner: Miner) -> str | None:
    return (
        catalog.miner_info(miner).whole_because
        or _find_replaced_method(miner)
        or _find_unknown_distance(miner)
    )


def _find_replaced_method(owner: nn.Module, allowed: tuple[str, ...] = ()) -> str | None:
    """A method replaced on `owner` or a submodule is as unknown to us as a subclass's method."""
    for part in owner.modules():
        arguments = ["aggregation_func"] if isinstance(part, reducers.PerAnchorReducer) else []
        if names := sorted(set(catalog.replaced_methods(part)) - {*allowed, *arguments}):
            return f"{name_of(part)}.{names[0]} has been replaced"
    return None


def _find_unknown_distance(owner: Loss | Miner) -> str | None:
    is_row_wise = type(owner.distance) in catalog.ROW_WISE_DISTANCES or catalog.opted_in(owner.distance)
    return None if is_row_wise else f"its distance {name_of(owner.distance)} {catalog.NOT_OPTED_IN}"


def _why_options_prevent_splitting(loss: Loss, info: LossInfo) -> str | None:
    if getattr(loss, "swap", False):
        return "swap=True needs the distances from positives to negatives"
    entropy = getattr(loss, "cross_entropy", None) if type(loss) in catalog.LOSSES else None
    if entropy is not None and (type(entropy) is not nn.CrossEntropyLoss or entropy.reduction != "none"):
        return 'its cross_entropy is not a CrossEntropyLoss with reduction="none"'
    if reason := _find_unknown_distance(loss):
        return reason
    if info.needs_cosine and catalog.fused_score(loss) != COSINE:
        return "its distance is not the cosine"
    for name in loss.sub_loss_names():
        *per_anchor, reducer = reducers_of(loss, name)
        if any(outer.aggregation_func is not aggregation_func for outer in per_anchor):
            return "its PerAnchorReducer has its own aggregation_func"
        has_column_of_positives = info.term_type is TermType.POSITIVE and info.column_terms
        if per_anchor and (info.term_type is TermType.TRIPLET or has_column_of_positives):
            return "pml's PerAnchorReducer cannot reduce its terms"
        if type(reducer) not in ADDITIVE_REDUCERS:
            return f"its reducer {name_of(reducer)} is not a sum over a count"
        if type(reducer) is reducers.ClassWeightedReducer and info.term_type is TermType.PROXY:
            return "pml's ClassWeightedReducer reads the index of a proxy as that of a row"
    return None


def _why_not_fused(loss: Loss, formula: Formula | None, miner: Miner | None) -> str | None:
    if formula is None:
        return ONLY_SOME_ARE_FUSED
    if getattr(loss, "swap", False) or getattr(loss, "smooth_loss", False) or catalog.samples_triplets(loss):
        return "swap, smooth_loss and triplets_per_anchor are not fused"
    if miner is not None and not catalog.miner_info(miner).is_fused:
        return f"the miner {name_of(miner)} is not fused"
    if getattr(miner, "allowed_pos_range", None) or getattr(miner, "allowed_neg_range", None):
        return "a miner's allowed ranges are not fused"
    for owner in (loss, miner):
        if owner is not None and catalog.fused_score(owner) is None:
            return f"the distance of {name_of(owner)} is not cosine, a dot product, or L2 with power 1 or 2"
    is_triplet_loss = type(loss) is losses.TripletMarginLoss
    is_triplet_miner = type(miner) is miners.TripletMarginMiner
    if is_triplet_miner and not (is_triplet_loss and catalog.score_of(miner) == catalog.score_of(loss)):
        return "TripletMarginMiner is fused only with a TripletMarginLoss that has the same distance"
    served = [reducers.MeanReducer, reducers.SumReducer]
    if formula.counts_nonzero:
        served.append(reducers.AvgNonZeroReducer)
    for name in sub_losses(loss):
        if type(reducer := reducers_of(loss, name)[0]) not in served:
            return f"it is not fused with {name_of(reducer)}"
    for name in formula.arguments:
        value = getattr(loss, name)
        if isinstance(value, Tensor):
            if value.numel() != 1 or not formula.takes_tensors:
                return f"it is not fused with a tensor of shape {tuple(value.shape)} as {name}"
        elif name in MUST_BE_POSITIVE and not value > 0:
            return f"it is not fused with {name}={value}"
    return None


def _why_not_fused_as_head(loss: Loss, info: LossInfo) -> str | None:
    if not info.is_fused_head:
        return ONLY_SOME_ARE_FUSED
    if catalog.fused_score(loss) != COSINE:
        return "its distance is not the cosine"
    name = "temperature" if info.has_temperature else "scale"
    value = getattr(loss, name)
    if not (value.numel() == 1 if isinstance(value, Tensor) else value > 0):
        return f"its {name} is not one positive number"
    # The fused softmax calls none of the loss's own code except the margin.
    reason = _find_replaced_method(loss, allowed=("modify_cosine_of_target_classes",))
    entropy = loss.cross_entropy
    is_plain = isinstance(entropy, nn.CrossEntropyLoss) and entropy.weight is None
    if not is_plain or entropy.label_smoothing != 0 or entropy.ignore_index >= 0:
        reason = reason or "its cross_entropy has been changed"
    return reason and f"{reason}, which the fused softmax would ignore. Undo that, or drop that option"


def _why_not_sharded_by_class(loss: Loss, info: LossInfo) -> str | None:
    if not info.is_fused_head:
        return f"the wrapper shards {FUSED_HEADS}, and our queues shard themselves"
    if loss.weight_regularizer is not None:
        return "a weight_regularizer needs all the classes"
    return None


def _why_not_in_queue(loss: Loss, info: LossInfo, whole_because: str | None) -> str | None:
    misread = "pml reads a positive's queue slot as a row of the batch, which gives a wrong value"
    is_chunked_pair_loss = info.is_chunked and info.term_type is not TermType.PROXY
    if not (catalog.compares_with_references(loss) or is_chunked_pair_loss):
        return "it does not compare anchors with labelled references"
    if getattr(loss, "swap", False):
        return f"with swap=True, {misread}"
    if isinstance(loss, losses.LiftedStructureLoss):
        return misread
    if whole_because and reduces_per_anchor(loss):
        return f"pml's PerAnchorReducer assumes a square matrix, and {whole_because}"
    return None
