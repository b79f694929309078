"""One rank's piece of a sharded tensor, as it stands in a state dict."""

from collections import OrderedDict
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner

from ..comm.groups import restore_group
from ..errors import CheckpointError
from .spec import COLLECT, Cut

SAVED = "dml_dist piece"
# Attributes of a sharded parameter.
CUT = "_dml_dist_cut"
GROUP = "_dml_dist_group"
LABEL = "_dml_dist_part"  # of a plain tensor: a Cut as a plain tuple, which loads with weights_only=True


def is_shard(weight: Tensor) -> bool:
    return hasattr(weight, CUT)


def group_of(shard: Tensor) -> Any:
    return restore_group(getattr(shard, GROUP))


def label(local: Tensor, cut: Cut) -> None:
    setattr(local, LABEL, tuple(cut))


def own_part(cut: Cut, saved: Any, key: str) -> Tensor:
    """Of a state dict's entry, which must be the whole tensor or this very piece."""
    found, tensor = unpacked(saved)
    if found is not None and found != cut:
        raise CheckpointError(
            f"{key} holds only one rank's part of a sharded tensor, not what is needed here. {COLLECT}"
        )
    if found is None and tensor.shape[cut.dim : cut.dim + 1] != (cut.length,):
        raise CheckpointError(
            f"{key} has shape {tuple(tensor.shape)}, but its axis {cut.dim} is {cut.length} here"
        )
    return tensor if found is not None else cut.taken_from(tensor)


def unpacked(saved: Any) -> tuple[Cut | None, Any]:
    """Which part of a sharded tensor a state dict's entry is, if any, and its values."""
    if isinstance(saved, Piece):
        return saved.cut, saved.local
    if isinstance(saved, Tensor) and hasattr(saved, LABEL):
        return Cut(*getattr(saved, LABEL)), saved
    if isinstance(saved, Mapping) and SAVED in saved:
        return Cut(saved["dim"], saved["length"], tuple(map(tuple, saved["runs"]))), saved[SAVED]
    return None, saved


class Piece(Tensor):
    """It has the whole tensor's shape, so torch.distributed.checkpoint saves it, and loads it at any number
    of ranks. It can be copied and moved, and nothing else. Pickled, it is a dict that says what it holds.
    """

    local: Tensor
    cut: Cut
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, local: Tensor, cut: Cut) -> "Piece":
        shape = [*local.shape[: cut.dim], cut.length, *local.shape[cut.dim + 1 :]]
        piece = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        piece.local, piece.cut = local, cut
        return piece

    def __init__(self, local: Tensor, cut: Cut) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten, piece = torch.ops.aten, args[0]
        if func.overloadpacket in (aten.detach, aten.alias, aten.clone, aten._to_copy):
            return Piece(func(piece.local, *args[1:], **(kwargs or {})), piece.cut)
        # The rest is for staging an asynchronous save, which first makes an empty copy on the CPU.
        if func.overloadpacket in (aten.new_empty, aten.empty_like, aten.zeros_like):
            device = (kwargs or {}).get("device")
            return Piece(torch.zeros_like(piece.local, device=device), piece.cut)
        if func is aten.copy_.default and unpacked(args[0])[0] == unpacked(args[1])[0]:
            piece.local.copy_(args[1].local)
            return piece
        raise CheckpointError(f"{func} was given one rank's part of a sharded tensor. {COLLECT}")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Piece({tuple(self.local.shape)} of {tuple(self.shape)})"

    def __deepcopy__(self, memo: Any) -> "Piece":
        return Piece(self.local.clone(), self.cut)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, (), None, None, iter({SAVED: self.local, **self.cut._asdict()}.items())

    def blocks(self) -> dict[torch.Size, Tensor]:
        """Views of the runs, by their offsets in the whole."""
        dim, runs = self.cut.dim, self.cut.runs
        parts = self.local.split([length for _, length in runs], dim)
        offsets = (torch.Size(start * (axis == dim) for axis in range(self.ndim)) for start, _ in runs)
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


# An asynchronous save may hand its state dict to another process, where a piece must still be one.
ForkingPickler.register(Piece, lambda piece: (Piece, (piece.local, piece.cut)))
