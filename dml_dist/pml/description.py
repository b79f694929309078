"""What the choice of a route has to know of a pml loss and its miner, read again only if they change."""

from dataclasses import dataclass

import numpy as np
from pytorch_metric_learning import losses
from torch import Tensor, nn

from ..base.autograd import Number
from ..objectives.objective import Draws
from . import catalog, fusable, reducers
from .catalog import MINED_COUNTS, Loss, Miner, Splitting, Unit, name_of

REMEMBERED = 256


@dataclass(frozen=True, eq=False)
class Description:
    name: str
    miner: str | None  # its name
    splitting: Splitting | None
    sub_losses: dict[str, type]  # with the type of each one's innermost reducer
    learned: tuple[tuple[str, str], ...]  # tensors that may be learned: the owner's path, and the attribute
    draws: Draws
    keeps_statistics: bool  # True if any part has collect_stats on
    records_in_forward: bool  # True if some of those statistics come only from the loss's own forward
    fused_reads_device: bool  # True if the fused loss makes the host wait for a GPU
    # Reasons, each None where nothing is in the way.
    whole_because: str | None
    mined_whole_because: str | None
    not_in_queue: str | None
    not_fused: str | None
    not_triton: str | None
    not_sharded_in_queue: str | None
    not_sharded_by_class: str | None

    @property
    def is_classifier(self) -> bool:
        """Whether a row's term depends only on that row and on class weights."""
        return self.splitting is not None and self.splitting.unit is Unit.ROW


_PLAIN = {bool, float, int, str, type(None)}
_NOT_SETTINGS = {*vars(nn.Module()), *MINED_COUNTS, "_record_these", "_record_these_stats"}
_known: dict[tuple[object, ...], Description] = {}


def describe(loss: Loss, miner: Miner | None) -> tuple[Description, dict[tuple[nn.Module, str], Number]]:
    """The description, and the tensors that the loss may learn, by their owner and attribute."""
    settings: list[object] = []
    _add_settings(loss, settings)
    if miner is not None:
        _add_settings(miner, settings)
    if (description := _known.get(key := tuple(settings))) is None:
        if len(_known) >= REMEMBERED:  # a scheduled margin makes a new one in every step
            _known.clear()
        description = _known[key] = _read(loss, miner)
    owners = [(loss.get_submodule(path), name) for path, name in description.learned]
    return description, {(owner, name): getattr(owner, name) for owner, name in owners}


def _add_settings(module: nn.Module, settings: list[object]) -> None:
    """All that a description may depend on, as values. This runs in every call, so it is kept plain."""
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


def _read(loss: Loss, miner: Miner | None) -> Description:
    splitting = catalog.splitting_of(loss)
    cannot_split = _why_it_cannot_split(loss, splitting)
    whole_because = cannot_split or catalog.why_replaced(loss)
    mined_whole_because = None if miner is None else catalog.why_mined_whole(miner)
    not_fused = fusable.why_not_fused(loss, miner) or whole_because or mined_whole_because

    parts = [*loss.modules(), *([] if miner is None else miner.modules())]
    keeps_statistics = any(getattr(part, "collect_stats", False) for part in parts)
    is_classifier = splitting is not None and splitting.unit is Unit.ROW
    has_own_statistics = is_classifier or bool(getattr(loss, "_record_these_stats", ()))
    needs_all = "collect_stats needs all the references" if keeps_statistics else None
    return Description(
        name=name_of(loss),
        miner=None if miner is None else name_of(miner),
        splitting=splitting,
        sub_losses={} if cannot_split else reducers.sub_losses(loss),
        learned=_learned(loss, with_attributes=not cannot_split),
        draws=catalog.draws_of(parts, is_row_wise=not (whole_because or mined_whole_because)),
        keeps_statistics=keeps_statistics,
        records_in_forward=keeps_statistics and has_own_statistics,
        fused_reads_device=not_fused is None and fusable.reads_device(loss, miner),
        whole_because=whole_because,
        mined_whole_because=mined_whole_because,
        not_in_queue=_why_not_in_queue(loss, whole_because),
        not_fused=not_fused,
        not_triton=not_fused or fusable.why_not_triton(loss, miner),
        not_sharded_in_queue=not_fused or fusable.why_not_merged(loss, miner) or needs_all,
        not_sharded_by_class=fusable.why_classes_are_not_sharded(loss) or cannot_split or needs_all,
    )


def _learned(loss: Loss, with_attributes: bool) -> tuple[tuple[str, str], ...]:
    """A loss that is not known to split may keep last step's results in attributes, with their graphs."""
    found = []
    for path, part in loss.named_modules():
        candidates = vars(part)["_parameters"] | (vars(part) if with_attributes else {})
        for name, value in candidates.items():
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            if is_float and (value.requires_grad or isinstance(value, nn.Parameter)):
                found.append((path, name))
    return tuple(found)


def _why_it_cannot_split(loss: Loss, splitting: Splitting | None) -> str | None:
    if splitting is None:
        return catalog.WHOLE_BECAUSE.get(type(loss), f"it {catalog.not_opted_in()}")
    if getattr(loss, "swap", False):
        return "swap=True needs the distances from positives to negatives"
    has_cross_entropy = type(loss) in catalog.SPLITS and hasattr(loss, "cross_entropy")
    if has_cross_entropy and not _is_per_row(loss.cross_entropy):
        return 'its cross_entropy is not a CrossEntropyLoss with reduction="none"'
    return catalog.why_distance_is_whole(loss) or reducers.why_reducer_is_whole(loss, splitting)


def _is_per_row(cross_entropy: nn.Module) -> bool:
    return type(cross_entropy) is nn.CrossEntropyLoss and cross_entropy.reduction == "none"


def _why_not_in_queue(loss: Loss, whole_because: str | None) -> str | None:
    misread = "pml reads a positive's queue slot as a row of the batch, which gives a wrong value"
    if not catalog.compares_with_references(loss):
        return "it does not compare anchors with labelled references"
    if getattr(loss, "swap", False):
        return f"with swap=True, {misread}"
    if isinstance(loss, losses.LiftedStructureLoss):
        return misread
    if whole_because and reducers.reduces_per_anchor(loss):
        return f"pml's PerAnchorReducer assumes a square matrix, and {whole_because}"
    return None
