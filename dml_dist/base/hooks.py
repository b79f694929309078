"""Hooks on a user's modules that do not end up in their pickles."""

from collections import OrderedDict
from typing import Any

from torch.utils.hooks import RemovableHandle


def keep_out_of_copies(handle: RemovableHandle) -> None:
    """Pickles and deep copies of the module will lack this hook, so they name none of our functions."""
    hooks: Any = handle.hooks_dict_ref()
    left_out = vars(hooks).setdefault("left_out", set())
    left_out.add(handle.id)
    hooks.__reduce_ex__ = lambda _: (
        OrderedDict,
        ([item for item in hooks.items() if item[0] not in left_out],),
    )
