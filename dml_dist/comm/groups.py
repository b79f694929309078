"""Which ranks take part in a call, and how a `group` argument survives copying and pickling."""

import os
import warnings
from dataclasses import dataclass
from functools import cache
from weakref import WeakValueDictionary

import torch.distributed as dist

from ..errors import InputError

DEFAULT_TIMEOUT = 540.0  # below the 600 s at which NCCL's watchdog ends the process

_known: WeakValueDictionary[tuple[str, tuple[int, ...]], dist.ProcessGroup] = WeakValueDictionary()


@dataclass(frozen=True)
class SavedGroup:
    """Replaces a process group, which cannot be copied or pickled, in a copy of a module."""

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
    if isinstance(group, dist.ProcessGroup):
        try:
            dist.get_process_group_ranks(group)
        except (KeyError, ValueError):
            raise InputError("group has been destroyed: pass a live one, or assign `.group` again") from None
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


def default_timeout(group: dist.ProcessGroup | None) -> float:
    """540 s, or a minute less than the group's timeout if the user has set a longer one."""
    if group is None:
        return DEFAULT_TIMEOUT
    timeout = group.get_group_store().timeout  # type: ignore[attr-defined]
    if timeout == dist.default_pg_timeout and "nccl" not in dist.get_backend_config(group):
        return DEFAULT_TIMEOUT  # gloo's default, which the user did not choose
    return max(DEFAULT_TIMEOUT, timeout.total_seconds() - 60)


def rank_and_size(group: Group = None) -> tuple[int, int]:
    members = find_group(group)
    return (0, 1) if members is None else (members.rank(), members.size())


def first_rank(group: Group) -> int:
    """The global rank of the group's first member."""
    members = find_group(group)
    return 0 if members is None else dist.get_process_group_ranks(members)[0]


def warn_if_launched_without_a_group() -> None:
    if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1"):
        _warn_of_missing_group(os.environ["WORLD_SIZE"])


@cache
def _warn_of_missing_group(world_size: str) -> None:
    warnings.warn(
        f"WORLD_SIZE is {world_size}, but there is no process group, so this rank sees only its own rows. "
        "Call torch.distributed.init_process_group first, unless the processes are meant to be independent.",
        stacklevel=2,
    )
