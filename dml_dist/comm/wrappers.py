"""The modules that issue collectives of their own: DDP, FSDP and SyncBatchNorm.

DDP has no public way to run its module many times within one step, so its two halves are called by name.
"""

import gc
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from .groups import rank_and_size

SHARDING = (FSDPModule, FullyShardedDataParallel)


def groups_called_in_forward(modules: Iterable[nn.Module]) -> list[ProcessGroup | None]:
    """The groups on which FSDP and SyncBatchNorm among `modules` communicate. None is all the ranks."""
    groups: list[Any] = []
    for module in modules:
        shares_statistics = isinstance(module, nn.SyncBatchNorm) and module.training
        if isinstance(module, FSDPModule):
            groups += _mesh_groups(module)
        elif isinstance(module, FullyShardedDataParallel) or shares_statistics:
            groups.append(module.process_group)
    everyone = rank_and_size()[1]
    return list(dict.fromkeys(None if rank_and_size(group)[1] == everyone else group for group in groups))


def _mesh_groups(module: Any) -> list[ProcessGroup]:
    if not any(isinstance(weight, DTensor) for weight in module.parameters()):
        module.reshard()  # a forward without a backward leaves the root's weights gathered
    meshes = dict.fromkeys(each.device_mesh for each in module.parameters() if isinstance(each, DTensor))
    return [group for mesh in meshes for group in mesh.get_all_groups()]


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


def expect_every_weight(ddp: DistributedDataParallel) -> None:
    """Call this before any gradient reaches `ddp`: a later forward may have told it of unused weights."""
    if ddp.find_unused_parameters and not ddp.static_graph:
        with torch.enable_grad():
            ddp.reducer.prepare_for_backward([weight.view_as(weight) for weight in ddp.parameters()])


def running_ddp() -> DistributedDataParallel | None:
    """The module whose forward this is called from, as in Lightning's training_step."""
    return DistributedDataParallel._get_active_ddp_module()


def is_inside_a_ddp(module: nn.Module) -> bool:
    """Whether some DDP module reduces its gradients."""
    return rank_and_size()[1] > 1 and any_live_ddp(lambda ddp: shares_weights([ddp], module))


def trains_unreduced(model: nn.Module) -> bool:
    """Whether it has weights to train, and no part of it is under DDP, FSDP or tensor parallelism."""
    if any(isinstance(part, (DistributedDataParallel, *SHARDING)) for part in model.modules()):
        return False
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return bool(trained) and not any(isinstance(weight, DTensor) for weight in trained)


def shares_weights(owners: Iterable[DistributedDataParallel], module: nn.Module) -> bool:
    owned = {id(weight) for owner in owners for weight in owner._module_parameters if weight.requires_grad}
    return any(id(weight) in owned for weight in module.parameters())


def any_live_ddp(condition: Callable[[DistributedDataParallel], bool]) -> bool:
    """Whether any DDP module of this process meets `condition`. A module does not know its parent."""
    if not any(map(condition, _live_ddps())):
        return False
    gc.collect()  # the match may be garbage
    return any(map(condition, _live_ddps()))


@cache
def _live_ddps() -> WeakSet[DistributedDataParallel]:
    """The first call searches the heap. From then on, a global hook notes each DDP module as it is built."""
    known = WeakSet(each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))

    def note(parent: nn.Module, *_: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            known.add(parent)

    register_module_module_registration_hook(note)
    return known
