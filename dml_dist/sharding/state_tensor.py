"""One rank's shard in a state dict: as a tensor subclass, or gathered whole."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner

from ..comm.communicator import Communicator
from ..comm.groups import Group, restore_group
from ..comm.handshake import handshake
from ..comm.payload import copy_from_first_rank, send_rows
from ..errors import CheckpointError
from .spec import COLLECT, ShardSpec

TORCH_STATE_DICT = "torch.distributed.checkpoint.state_dict"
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


def gather_to_first_rank(comm: Communicator, shard: ShardedStateTensor) -> Tensor | None:
    """The full tensor on rank 0's CPU, else None. Collectives: a handshake, and an all-to-all per rank."""
    with handshake(comm, "(a tensor)") as header:
        header.must_match["tensor"] = tuple(shard.shape), shard.dtype
        header.vector = [number for block in shard.spec.ranges for number in block]
        whole = torch.empty(shard.shape, dtype=shard.dtype, device="cpu") if comm.rank == 0 else None
    rows = shard.local.movedim(shard.spec.dim, 0).cpu()
    for sender, numbers in enumerate(header.gathered_vectors()):
        starts, lengths = numbers[::2], numbers[1::2]
        received, sends = rows, comm.rank == sender
        if sender:
            send = [len(rows) * (sends and rank == 0) for rank in range(comm.size)]
            receive = [sum(lengths) * (whole is not None and rank == sender) for rank in range(comm.size)]
            received = send_rows(comm, rows[: sum(send)], send, receive)
        if whole is not None:
            for start, block in zip(starts, received.split(lengths), strict=True):
                whole.movedim(shard.spec.dim, 0)[start : start + len(block)] = block
    return whole


def for_state_dict(local: Tensor, spec: ShardSpec, group: Group) -> Tensor:
    """A ShardedStateTensor, or the full tensor for a caller that needs that, and that runs on all ranks."""
    shard = ShardedStateTensor(local, spec)
    of_torch = locals_of_caller(TORCH_STATE_DICT, "_get_model_state_dict", "_get_optim_state_dict")
    is_full = of_torch is not None and of_torch["info"].full_state_dict
    # DeepSpeed's engine saves the state dict of one rank alone.
    if not is_full and locals_of_caller("deepspeed.runtime.engine", "module_state_dict") is None:
        return shard
    with Communicator("state_dict", group, None, local) as comm:
        whole = gather_to_first_rank(comm, shard)
        if of_torch is None or of_torch["info"].cpu_offload:  # then only the first rank's is kept
            return shard if whole is None else whole
        with handshake(comm, "(sharing a tensor)"):
            whole = local.new_empty(shard.shape) if whole is None else whole.to(local.device)
        return copy_from_first_rank(comm, whole)


def locals_of_caller(module: str, *functions: str) -> dict[str, Any] | None:
    """The local variables of one of these functions, if it is running.

    A checkpointing library tells a module nothing of what it needs, so this searches the call stack.
    """
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == module and frame.f_code.co_name in functions:
            return frame.f_locals
    return None
