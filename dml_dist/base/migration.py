"""Opening the pickles of earlier releases. No other file knows of an old name.

A pickle names each class and function by its module, and holds each object's attributes as they were then.
`register_old_names` makes those names importable, and `Migrating` brings the attributes up to date.
State dicts need nothing from here: their format has not changed.
"""

import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

REMOVED_HOOK = "base.migration:_removed_hook"
OLD_RINGS = {
    "OwnRing": "queues.storage:QueueStorage",
    "BorrowedRing": "queues.pml_names:PmlStorage",
    "_Unbuffered": "queues.storage:_Column",
}

# For each old module: what pickles name in it, and where that is now. Both are relative to the package.
OLD_NAMES = {
    "anchor_loss": {"AnchorLoss": ":AnchorLoss"},
    "base.cuts": {"Cut": "sharding.spec:ShardSpec"},
    "has_queue": {"_before_load": REMOVED_HOOK},
    "infonce": {"InfoNCELoss": ":InfoNCELoss"},
    "integrations.their_losses": {"TheirLoss": "integrations.sentence_transformers.their_losses:TheirLoss"},
    "integrations.transformers": {"_follow": REMOVED_HOOK},
    "memory": {"CrossBatchMemory": ":CrossBatchMemory"},
    "miner": {"DistributedMinerWrapper": ":DistributedMinerWrapper"},
    "moco": {"MoCoLoss": ":MoCoLoss"},
    "pipeline.class_shard": {
        "_after_save": REMOVED_HOOK,
        "_before_load": REMOVED_HOOK,
        "refuse_partial_result": "sharding.class_weights:refuse_partial_result",
    },
    "pipeline.has_queue": {"_before_load": REMOVED_HOOK},
    "pipeline.settling": {"count_load": REMOVED_HOOK},
    "queues.ring": OLD_RINGS,
    "queues.sharded": {"ShardedRing": "queues.sharded_storage:ShardedStorage"},
    "ring": OLD_RINGS,
    "row_loss": {"RowLoss": ":RowLoss"},
    "sampler": {"DistributedMPerClassSampler": ":DistributedMPerClassSampler"},
    "siglip": {"SigLIPLoss": ":SigLIPLoss"},
    "two_tower": {"TwoTowerLoss": ":TwoTowerLoss"},
    "wrapper": {"DistributedLossWrapper": ":DistributedLossWrapper", "_before_load": REMOVED_HOOK},
}

# By the name of a class: its attributes that have been renamed, and those that old pickles lack.
RENAMED_ATTRIBUTES = {
    "QueueStorage": {"queue_idx": "next_slot", "has_been_filled": "is_full", "cut": "spec"},
    "TheirLoss": {"settled": "synced_version"},
}
MISSING_ATTRIBUTES: dict[str, dict[str, object]] = {
    "DistributedLossWrapper": {"miner": None, "sharded": False, "sample_rate": 1.0},
    "DistributedMPerClassSampler": {"_is_epoch_set": False},
    "InfoNCELoss": {"collect_stats": False},
    "Loss": {"tokens": False, "_theirs": None, "constants": {}},
    "MoCoLoss": {"collect_stats": False},
}
REMOVED_ATTRIBUTES = {
    "_dml_dist_hooked",
    "_dml_dist_loads",
    "_dml_dist_unseen_load",
    "_seen_to_draw",
    "_settled",
}


class Migrating:
    """A base for the classes whose attributes have changed since a release."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        for base in type(self).__mro__:
            if base.__module__.partition(".")[0] == "dml_dist":
                state = _upgrade(base.__name__, state)
        if not isinstance(self, nn.Module):
            vars(self).update(state)
            return
        nn.Module.__setstate__(self, state)
        for module in self.modules():
            _remove_leftovers(module)


def register_old_names() -> None:
    for old_module, names in OLD_NAMES.items():
        path = f"dml_dist.{old_module}"
        module = sys.modules.setdefault(path, ModuleType(path))
        vars(module)["__getattr__"] = partial(_resolve, path, names)


def _resolve(module: str, names: dict[str, str], name: str) -> object:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"dml_dist.{names[name]}".replace(".:", ":"))


def _upgrade(class_name: str, state: dict[str, Any]) -> dict[str, Any]:
    renamed = RENAMED_ATTRIBUTES.get(class_name, {})
    defaults = MISSING_ATTRIBUTES.get(class_name, {})
    missing = {name: value for name, value in defaults.items() if name not in state.get("_modules", ())}
    return missing | {renamed.get(name, name): value for name, value in state.items()}


def _remove_leftovers(module: nn.Module) -> None:
    for name in REMOVED_ATTRIBUTES & vars(module).keys():
        del vars(module)[name]
    for name, hooks in vars(module).items():
        if name.endswith("_hooks") and isinstance(hooks, dict):
            for key in [key for key, hook in hooks.items() if _is_removed(hook)]:
                del hooks[key]


def _is_removed(hook: Callable[..., object]) -> bool:
    """torch wraps some hooks in an object with `.hook`, and we wrapped one in a partial."""
    return getattr(hook, "hook", getattr(hook, "func", hook)) is _removed_hook


def _removed_hook(*_: object) -> None:
    """Stands for a hook that old pickles hold. Today's modules register their own."""
