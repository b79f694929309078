"""Which ranks take part in a call, and how a `group` argument survives copying and pickling."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from ..errors import InputError

DEFAULT_TIMEOUT = 540.0  # below the 600 s at which NCCL's watchdog ends the process

_is_alone = ContextVar("is_alone", default=False)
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


@contextmanager
def as_one_process(enabled: bool = True) -> Iterator[None]:
    """Our calls in the body see no other ranks. It is for code that every rank runs on the global batch."""
    token = _is_alone.set(enabled)
    try:
        yield
    finally:
        _is_alone.reset(token)


def find_group(group: Group) -> dist.ProcessGroup | None:
    """The group whose ranks take part in a call made now, or None without torch.distributed."""
    if isinstance(group, dist.ProcessGroup):
        try:
            dist.get_process_group_ranks(group)
        except (KeyError, ValueError):
            raise InputError("group has been destroyed: pass a live one, or assign `.group` again") from None
    if not dist.is_initialized() or _is_alone.get():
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


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """By device type, as in {"cuda": "nccl"}."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def default_timeout(group: dist.ProcessGroup, is_given: bool) -> float:
    """540 s, or a minute less than a longer timeout that the user has given the group.

    If our collectives run on the group itself, it also precedes that group's watchdog.
    """
    backends = backends_of(group)
    device = next((kind for kind, name in backends.items() if name == "nccl"), None)
    seconds = _own_timeout(group, device or "cpu")
    if seconds is None or (device is None and seconds == dist.default_pg_timeout.total_seconds()):
        return DEFAULT_TIMEOUT  # gloo's default, which the user did not choose
    earlier = seconds - min(60, seconds / 10)
    return earlier if is_given and device is not None else max(DEFAULT_TIMEOUT, earlier)


def _own_timeout(group: Any, device_type: str) -> float | None:
    """None for a backend without options, such as MPI. The group's store has the default group's timeout."""
    try:
        backend = group._get_backend(torch.device(device_type))
        return getattr(backend, "wrapped_pg", backend).options._timeout.total_seconds()
    except (AttributeError, RuntimeError):
        return None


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
