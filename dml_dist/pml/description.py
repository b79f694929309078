"""What the choice of a route has to know of a pml loss and its miner, read again only if they change."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pytorch_metric_learning import losses
from torch import Tensor, nn

from ..fused.score import COSINE
from . import catalog, fusing, reducing
from .catalog import MINED_COUNTS, Loss, Miner, Split, Unit, name_of

REMEMBERED = 256


@dataclass(frozen=True, eq=False)
class Description:
    """Each reason is None where there is nothing in the way."""

    name: str
    miner: str
    reducers: tuple[str, ...]
    split: Split | None
    sub_losses: dict[str, type]  # with the type of each one's innermost reducer
    learned: tuple[tuple[str, str], ...]  # attributes, each after the path of its owner
    random: bool
    keeps_statistics: bool
    records_in_forward: bool
    waits: bool  # if it is fused
    on_cosines: bool
    whole_because: str | None
    mined_whole_because: str | None
    not_in_queue: str | None
    not_fused: str | None
    not_triton: str | None
    not_sharded_in_queue: str | None
    not_sharded_by_class: str | None


_PLAIN = {bool, float, int, str, type(None)}
_NOT_SETTINGS = {*vars(nn.Module()), *MINED_COUNTS, "_record_these", "_record_these_stats"}
_known: dict[Any, Description] = {}


def describe(loss: Loss, miner: Miner | None) -> tuple[Description, dict[tuple[nn.Module, str], Any]]:
    """With the tensors that the loss may learn."""
    settings: list[Any] = []
    _add_settings(loss, settings)
    if miner is not None:
        _add_settings(miner, settings)
    if (description := _known.get(key := tuple(settings))) is None:
        if len(_known) >= REMEMBERED:  # a scheduled margin makes a new one in every step
            _known.clear()
        description = _known[key] = _read(loss, miner)
    owners = [(loss.get_submodule(path), name) for path, name in description.learned]
    return description, {(owner, name): getattr(owner, name) for owner, name in owners}


def _add_settings(module: nn.Module, settings: list[Any]) -> None:
    """All that a description may depend on, as values. This runs in every call, so it is kept plain."""
    attributes = vars(module)
    settings += type(module), getattr(type(module), catalog.OPT_IN, None)
    recorded = attributes.get("_record_these_stats", ())
    for name in attributes.keys() - _NOT_SETTINGS:
        if name not in recorded:
            value = attributes[name]
            settings += name, value if type(value) in _PLAIN else _summary(value)
    for name, value in attributes["_parameters"].items():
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
    split = catalog.split_of(loss)
    whole_because = _why_whole(loss, split)
    mined_whole_because = None if miner is None else catalog.why_mined_whole(miner)
    not_fused = fusing.why_not_fused(loss, miner) or whole_because or mined_whole_because
    workers = [*loss.modules(), *([] if miner is None else miner.modules())]
    # A loss that is not known to split may keep last step's results in its attributes, with their graphs.
    learned = [
        (path, name)
        for path, part in loss.named_modules()
        for name, value in (
            *vars(part)["_parameters"].items(),
            *(() if whole_because else vars(part).items()),
        )
        if isinstance(value, Tensor) and value.is_floating_point()
        if value.requires_grad or isinstance(value, nn.Parameter) or name == "temperature"
    ]
    sub_losses = {} if whole_because else reducing.sub_losses(loss)
    keeps_statistics = any(getattr(worker, "collect_stats", False) for worker in workers)
    by_row = split is not None and split.unit is Unit.ROW
    unseen = "collect_stats needs all the references" if keeps_statistics else None
    return Description(
        name=name_of(loss),
        miner="None" if miner is None else name_of(miner),
        reducers=tuple(kind.__name__ for kind in sub_losses.values()),
        split=split,
        sub_losses=sub_losses,
        learned=tuple(learned),
        random=any(map(catalog.may_be_random, workers)),
        keeps_statistics=keeps_statistics,
        records_in_forward=keeps_statistics and (by_row or bool(getattr(loss, "_record_these_stats", ()))),
        waits=not_fused is not None or fusing.waits(loss, miner),
        on_cosines=not_fused is None and fusing.score_of(loss.distance) == COSINE,
        whole_because=whole_because,
        mined_whole_because=mined_whole_because,
        not_in_queue=_why_not_in_queue(loss, whole_because),
        not_fused=not_fused,
        not_triton=not_fused or fusing.why_not_triton(loss, miner),
        not_sharded_in_queue=not_fused or fusing.why_not_merged(loss, miner) or unseen,
        not_sharded_by_class=fusing.why_classes_are_not_sharded(loss) or whole_because or unseen,
    )


def _why_whole(loss: Loss, split: Split | None) -> str | None:
    if split is None:
        return catalog.WHOLE_BECAUSE.get(type(loss), f"it {catalog.not_opted_in()}")
    if getattr(loss, "swap", False):
        return "swap=True needs the distances from positives to negatives"
    return catalog.why_distance_is_whole(loss) or reducing.why_reducer_is_whole(loss, split)


def _why_not_in_queue(loss: Loss, whole_because: str | None) -> str | None:
    misread = "pml reads a positive's queue slot as a row of the batch, which gives a wrong value"
    if not catalog.compares_with_references(loss):
        return "it does not compare anchors with labelled references"
    if getattr(loss, "swap", False):
        return f"with swap=True, {misread}"
    if isinstance(loss, losses.LiftedStructureLoss):
        return misread
    if whole_because and reducing.reduces_per_anchor(loss):
        return f"pml's PerAnchorReducer assumes a square matrix, and {whole_because}"
    return None
