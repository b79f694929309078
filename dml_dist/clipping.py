"""Clipping by the global norm, where some parameters are sharded."""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .base.checks import check_number, require_tensor
from .comm.agreement import agreement
from .comm.channel import Channel
from .comm.norms import by_kind, squared_norm
from .comm.pieces import is_shard
from .comm.sums import add_up, described
from .errors import UnsupportedError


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
    sharded heads'. Collectives: one header, and on a GPU one all-reduce.
    """
    weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    with Channel("clip_grad_norm_", group, timeout, next(iter(weights), None)) as channel:
        with agreement(channel) as header:
            check_number("max_norm", max_norm)
            for weight in weights:
                require_tensor("each of parameters", weight)
                if hasattr(weight, "_fsdp_flattened") or hasattr(weight, "_is_flat_param"):
                    raise UnsupportedError("FSDP1's weights need its own clip_grad_norm_: use fully_shard")
            shards = [weight for weight in weights if is_shard(weight)]
            header.facts |= {"max_norm": float(max_norm), "sharded parameters": len(shards)}
            own = [squared_norm(shards, channel.device)]
            header.numbers = described(own)
        (of_shards,) = add_up(channel, own, header.by_rank) if channel.size > 1 else own
    others = [weight for weight in weights if not is_shard(weight)]
    dtype = reduce(torch.promote_types, (weight.dtype for weight in weights), torch.float32)
    norm = (squared_norm(others, channel.device) + of_shards).sqrt().to(dtype)
    for kind in by_kind(weights):
        torch.nn.utils.clip_grads_with_norm_(kind, max_norm, norm)
    return norm
