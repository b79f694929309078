"""Which ranks take part in a call, and how a `group` argument survives copying and pickling."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch.distributed as dist

from ..errors import InputError

_known: WeakValueDictionary[tuple[str, tuple[int, ...]], dist.ProcessGroup] = WeakValueDictionary()


@dataclass(frozen=True)
class SavedGroup:
    """Stands for a process group, which can be neither copied nor pickled, in a module's copy."""

    name: str
    ranks: tuple[int, ...]


Group = dist.ProcessGroup | SavedGroup | None


def save_group(group: Group) -> Group:
    if not isinstance(group, dist.ProcessGroup):
        return group
    saved = SavedGroup(group.group_name, tuple(dist.get_process_group_ranks(group)))
    _known[saved.name, saved.ranks] = group
    return saved


def restore_group(group: Group) -> Group:
    return _known.get((group.name, group.ranks), group) if isinstance(group, SavedGroup) else group


def find_group(group: Group) -> dist.ProcessGroup | None:
    """The group whose ranks take part in a call made now, or None without torch.distributed."""
    if not dist.is_initialized():
        return None
    if group is None:
        return dist.group.WORLD
    if isinstance(group, SavedGroup):
        raise InputError(
            f"this module was pickled in another process with a group of ranks {list(group.ranks)}; "
            "assign its `.group` again"
        )
    if not isinstance(group, dist.ProcessGroup):
        raise InputError(f"group is {group!r}, not a process group that includes rank {dist.get_rank()}")
    return group


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
