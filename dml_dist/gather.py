"""A differentiable gather for losses written by hand."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .base.checks import require_tensor, tensor_facts
from .comm.agreement import agreement
from .comm.channel import Channel
from .comm.gradients import for_split_use, requiring_grad
from .comm.payload import Shard, gather_rows


@torch.compiler.disable
def all_gather(tensor: Tensor, *, group: ProcessGroup | None = None, timeout: float | None = None) -> Tensor:
    """Concatenate every rank's rows in rank order, keeping the gradient.

    (rows, ...) -> (all rows, ...); rows may differ between ranks. A 0-dim tensor gathers to (W,).
    A row's gradient is the sum of what every rank's backward gives it, so DDP's average is the
    single-process gradient whether each rank computes the whole loss or a mean over its equal share.

    Collectives: one header and one gather forward; one header and one all-to-all backward.
    """
    with Channel("all_gather", group, timeout, tensor) as channel:
        with agreement(channel) as header:
            require_tensor("tensor", tensor)
            rows = tensor.unsqueeze(0) if tensor.ndim == 0 else tensor
            header.facts |= tensor_facts("tensor", tensor) | {"grad mode": torch.is_grad_enabled()}
            header.numbers = len(rows), tensor.requires_grad and torch.is_grad_enabled()
        if channel.size == 1:
            return rows
        counts = [int(count) for count, _ in header.by_rank]
        gathered = gather_rows(channel, [Shard(rows, counts)])
    if not any(needs_grad for _, needs_grad in header.by_rank):
        return gathered[0]
    return for_split_use(channel, [Shard(requiring_grad(rows), counts)], gathered)[0][0]
