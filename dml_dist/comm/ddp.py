"""Finds the DDP modules that wrap a given module."""

import gc
from collections.abc import Iterable
from functools import cache
from weakref import WeakSet

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .groups import rank_and_size


def running_ddp() -> DistributedDataParallel | None:
    """The DDP module whose forward is running, as in Lightning's training_step."""
    return DistributedDataParallel._get_active_ddp_module()


def is_inside_a_ddp(module: nn.Module) -> bool:
    """Whether some DDP module reduces its gradients. A module does not know its parent."""
    if rank_and_size()[1] == 1 or not shares_weights(_live_ddps(), module):
        return False
    gc.collect()  # the match may be unreachable already
    return shares_weights(_live_ddps(), module)


def shares_weights(owners: Iterable[DistributedDataParallel], module: nn.Module) -> bool:
    owned = {id(weight) for owner in owners for weight in owner._module_parameters if weight.requires_grad}
    return any(id(weight) in owned for weight in module.parameters())


@cache
def _live_ddps() -> WeakSet[DistributedDataParallel]:
    """The first call searches the heap, and installs a global hook that records later DDP modules."""
    known = WeakSet(each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))

    def note(parent: nn.Module, *_: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            known.add(parent)

    register_module_module_registration_hook(note)
    return known
