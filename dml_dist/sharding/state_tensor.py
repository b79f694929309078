"""The tensor subclass that stands for one rank's shard in a state dict."""

from collections import OrderedDict
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner

from ..comm.groups import restore_group
from ..errors import CheckpointError
from .spec import COLLECT, ShardSpec

SAVED = "dml_dist piece"
# Attributes of a sharded parameter. Like the keys here, their names are part of the saved format.
SHARD_SPEC = "_dml_dist_cut"
GROUP = "_dml_dist_group"
# An attribute of an optimizer's tensors: a ShardSpec as a plain tuple, which loads with weights_only=True.
LABEL = "_dml_dist_part"


def is_shard(weight: Tensor) -> bool:
    return hasattr(weight, SHARD_SPEC)


def group_of(shard: Tensor) -> Any:
    return restore_group(getattr(shard, GROUP))


def tag_with_spec(local: Tensor, spec: ShardSpec) -> None:
    setattr(local, LABEL, tuple(spec))


def local_part(spec: ShardSpec, saved: Any, key: str) -> Tensor:
    """This rank's shard of a state dict's entry, which must be the full tensor or exactly that shard."""
    saved_spec, tensor = unpack_state(saved)
    if saved_spec is not None and saved_spec != spec:
        raise CheckpointError(
            f"{key} holds only one rank's part of a sharded tensor, not what is needed here. {COLLECT}"
        )
    if saved_spec is None and tensor.shape[spec.dim : spec.dim + 1] != (spec.length,):
        raise CheckpointError(
            f"{key} has shape {tuple(tensor.shape)}, but its axis {spec.dim} is {spec.length} here"
        )
    return tensor if saved_spec is not None else spec.take_local(tensor)


def unpack_state(saved: Any) -> tuple[ShardSpec | None, Any]:
    """Returns the ShardSpec of a state dict's entry (None unless it is a shard), and its values."""
    if isinstance(saved, ShardedStateTensor):
        return saved.spec, saved.local
    if isinstance(saved, Tensor) and hasattr(saved, LABEL):
        return ShardSpec(*getattr(saved, LABEL)), saved
    if isinstance(saved, Mapping) and SAVED in saved:
        return ShardSpec(saved["dim"], saved["length"], tuple(map(tuple, saved["runs"]))), saved[SAVED]
    return None, saved


class ShardedStateTensor(Tensor):
    """A shard with the full tensor's shape, which torch.distributed.checkpoint saves and reshards.

    It supports only copying and moving. It pickles as a dict that says which shard it holds.
    """

    local: Tensor
    spec: ShardSpec
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, local: Tensor, spec: ShardSpec) -> "ShardedStateTensor":
        shape = [*local.shape[: spec.dim], spec.length, *local.shape[spec.dim + 1 :]]
        shard = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        shard.local, shard.spec = local, spec
        return shard

    def __init__(self, local: Tensor, spec: ShardSpec) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten, shard = torch.ops.aten, args[0]
        if func.overloadpacket in (aten.detach, aten.alias, aten.clone, aten._to_copy):
            return ShardedStateTensor(func(shard.local, *args[1:], **(kwargs or {})), shard.spec)
        # The rest is for staging an asynchronous save, which first makes an empty copy on the CPU.
        if func.overloadpacket in (aten.new_empty, aten.empty_like, aten.zeros_like):
            device = (kwargs or {}).get("device")
            return ShardedStateTensor(torch.zeros_like(shard.local, device=device), shard.spec)
        if func is aten.copy_.default and unpack_state(args[0])[0] == unpack_state(args[1])[0]:
            shard.local.copy_(args[1].local)
            return shard
        raise CheckpointError(f"{func} was given one rank's part of a sharded tensor. {COLLECT}")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedStateTensor({tuple(self.local.shape)} of {tuple(self.shape)})"

    def __deepcopy__(self, memo: Any) -> "ShardedStateTensor":
        return ShardedStateTensor(self.local.clone(), self.spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        saved = {
            SAVED: self.local,
            "dim": self.spec.dim,
            "length": self.spec.length,
            "runs": self.spec.ranges,
        }
        return OrderedDict, (), None, None, iter(saved.items())

    def blocks(self) -> dict[torch.Size, Tensor]:
        """Views of the local ranges, keyed by their offsets in the full tensor."""
        dim, ranges = self.spec.dim, self.spec.ranges
        parts = self.local.split([length for _, length in ranges], dim)
        offsets = (torch.Size(start * (axis == dim) for axis in range(self.ndim)) for start, _ in ranges)
        return {offset: part for offset, part in zip(offsets, parts, strict=True) if part.numel()}

    def __create_chunk_list__(self) -> list[metadata.ChunkStorageMetadata]:
        return [metadata.ChunkStorageMetadata(offset, block.shape) for offset, block in self.blocks().items()]

    def __create_write_items__(self, name: str, _: object) -> list[planner.WriteItem]:
        properties = metadata.TensorProperties.create_from_tensor(self.local)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.blocks()[index.offset]


# An asynchronous save may send the state dict to another process, where a shard must keep its type.
ForkingPickler.register(ShardedStateTensor, lambda shard: (ShardedStateTensor, (shard.local, shard.spec)))
