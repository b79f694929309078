"""Puts a shard into a state dict, as a ShardedStateTensor or gathered whole."""

import inspect
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from ..comm.communicator import Communicator
from ..comm.groups import Group
from ..comm.handshake import handshake
from ..comm.payload import copy_from_first_rank, send_rows
from .spec import ShardSpec
from .state_tensor import ShardedStateTensor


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
    """A ShardedStateTensor, or the full tensor under `get_state_dict` with `full_state_dict=True`."""
    shard, options = ShardedStateTensor(local, spec), _full_state_options()
    if options is None:
        return shard
    with Communicator("get_state_dict", group, None, local) as comm:
        whole = gather_to_first_rank(comm, shard)
        if options.cpu_offload:  # then torch keeps only the first rank's
            return shard if whole is None else whole
        with handshake(comm, "(sharing a tensor)"):
            whole = local.new_empty(shard.shape) if whole is None else whole.to(local.device)
        return copy_from_first_rank(comm, whole)


def _full_state_options() -> Any:
    """The options of a calling `get_state_dict`, if it wants whole tensors.

    It gathers only torch's own sharded types, and tells a module nothing, so this searches the call stack.
    """
    for frame, _ in walk_stack(inspect.currentframe()):
        is_torchs = frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
        if is_torchs and frame.f_code.co_name in ("_get_model_state_dict", "_get_optim_state_dict"):
            return frame.f_locals["info"] if frame.f_locals["info"].full_state_dict else None
    return None
