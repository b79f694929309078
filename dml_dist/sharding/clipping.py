"""Clipping by the global norm, where some parameters are sharded."""

from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from ..base.checks import check_number, require_tensor
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..errors import UnsupportedError
from .state_tensor import is_shard


@torch.compiler.disable
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    *,
    group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> Tensor:
    """torch's `clip_grad_norm_`, for any mix of replicated weights, FSDP2's, and sharded class weights.

    Returns the 2-norm that all the gradients have in one process, a scalar, on every rank. `group` is the
    sharded heads'. Collectives: one handshake, and on a GPU one all-reduce.
    """
    weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    with Communicator("clip_grad_norm_", group, timeout, next(iter(weights), None)) as comm:
        with handshake(comm) as header:
            check_number("max_norm", max_norm)
            for weight in weights:
                require_tensor("each of parameters", weight)
                if hasattr(weight, "_fsdp_flattened") or hasattr(weight, "_is_flat_param"):
                    raise UnsupportedError("FSDP1's weights need its own clip_grad_norm_: use fully_shard")
            shards = [weight for weight in weights if is_shard(weight)]
            header.must_match |= {"max_norm": float(max_norm), "sharded parameters": len(shards)}
            header.summands = {"squared norm": _squared_norm(shards, comm.device)}
        of_shards = header.sums()["squared norm"]
    others = [weight for weight in weights if not is_shard(weight)]
    dtype = reduce(torch.promote_types, (weight.dtype for weight in weights), torch.float32)
    norm = (_squared_norm(others, comm.device) + of_shards).sqrt().to(dtype)
    for kind in _by_kind(weights):
        torch.nn.utils.clip_grads_with_norm_(kind, max_norm, norm)
    return norm


def _by_kind(weights: Sequence[Tensor]) -> list[list[Tensor]]:
    """The weights with a gradient, grouped into plain ones and each mesh's, which torch cannot mix."""
    kinds: dict[object, list[Tensor]] = {}
    for weight in weights:
        if weight.grad is not None:
            kinds.setdefault(weight.device_mesh if isinstance(weight, DTensor) else None, []).append(weight)
    return list(kinds.values())


def _squared_norm(weights: Sequence[Tensor], device: torch.device) -> Tensor:
    """The squared norm of the gradients, in float64. Collectives: one all-reduce for FSDP2's weights."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for kind in _by_kind(weights):
        norm = get_total_norm([weight.grad for weight in kind if weight.grad is not None])
        total += (norm.full_tensor() if isinstance(norm, DTensor) else norm).to(total).square()
    return total
