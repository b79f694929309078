"""Support for the modules that issue their own collectives: DDP, FSDP and SyncBatchNorm.

DDP has no public way to run its module many times in one step, so we call its private `_pre_forward` and
`_post_forward`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from ..comm.groups import rank_and_size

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
    """Before backward, resets DDP's list of unused weights, which a later forward may have changed."""
    if ddp.find_unused_parameters and not ddp.static_graph:
        with torch.enable_grad():
            ddp.reducer.prepare_for_backward([weight.view_as(weight) for weight in ddp.parameters()])
