"""The modules that issue collectives of their own: DDP, FSDP and SyncBatchNorm.

DDP has no public way to run its module many times within one step, so its two halves are called by name.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from ..base.interpreter import any_live_instance
from .groups import rank_and_size

SHARDING = (FSDPModule, FullyShardedDataParallel)
_outside_any_ddp: WeakSet[nn.Module] = WeakSet()


def calls_ranks_in_forward(module: nn.Module) -> bool:
    return isinstance(module, SHARDING) or (isinstance(module, nn.SyncBatchNorm) and module.training)


def without_collectives(ddp: DistributedDataParallel) -> Callable[..., Any]:
    """A forward for `ddp` that only runs its module."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        if ddp.device_ids:
            device = torch.device(ddp.device_type, ddp.device_ids[0])
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return ddp.module(*args, **kwargs)

    return forward


def as_output_of(ddp: DistributedDataParallel, outputs: Sequence[Tensor]) -> list[Tensor]:
    """`outputs`, as if one forward of `ddp` had returned them: their backward reduces its gradients."""
    ddp._pre_forward(None)
    return list(ddp._post_forward(list(outputs)))


def running_ddp() -> DistributedDataParallel | None:
    """The module whose forward this is called from, as in Lightning's training_step."""
    return DistributedDataParallel._get_active_ddp_module()


def is_inside_a_ddp(module: nn.Module) -> bool:
    """Whether some DDP module reduces its gradients. It knows no parent, so one is searched for, once."""
    if rank_and_size()[1] == 1 or module in _outside_any_ddp:
        return False

    def reduces_it(ddp: DistributedDataParallel) -> bool:
        return "_module_parameters" in vars(ddp) and shares_weights([ddp], module)

    if any_live_instance(DistributedDataParallel, reduces_it):
        return True
    _outside_any_ddp.add(module)
    return False


def is_reduced(module: nn.Module) -> bool:
    running = running_ddp()
    return (running is not None and shares_weights([running], module)) or is_inside_a_ddp(module)


def shares_weights(owners: Iterable[DistributedDataParallel], module: nn.Module) -> bool:
    owned = {id(weight) for owner in owners for weight in owner._module_parameters if weight.requires_grad}
    return any(id(weight) in owned for weight in module.parameters())
