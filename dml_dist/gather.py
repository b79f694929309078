"""A differentiable gather for losses written by hand."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .base.autograd import needs_grad
from .base.checks import require_axis_to_pad, require_tensor, tensor_facts
from .base.cuts import padded_to
from .comm.agreement import agreement
from .comm.channel import Channel
from .comm.gradients import for_split_use, requiring_grad
from .comm.payload import Shard, gather_rows


@torch.compiler.disable
def all_gather(
    tensor: Tensor, *, pad: bool = False, group: ProcessGroup | None = None, timeout: float | None = None
) -> Tensor:
    """Concatenate every rank's rows in rank order, keeping the gradient.

    (rows, ...) -> (all rows, ...); rows may differ between ranks. A 0-dim tensor gathers to (W,).
    With `pad`, axis 1 may differ between ranks too, and is filled with zeros at its end to the longest.
    A row's gradient is the sum of what every rank's backward gives it, so DDP's average is the
    single-process gradient whether each rank computes the whole loss or a mean over its equal share.

    Collectives: one header and one gather forward; one header and one reduce-scatter backward.
    """
    with Channel("all_gather", group, timeout, tensor) as channel:
        with agreement(channel) as header:
            require_tensor("tensor", tensor)
            rows = tensor.unsqueeze(0) if tensor.ndim == 0 else tensor
            if pad:
                require_axis_to_pad("tensor", tensor)
            header.facts |= {"pad": bool(pad), "grad mode": torch.is_grad_enabled()}
            header.facts |= tensor_facts("tensor", tensor, is_padded=pad)
            header.numbers = len(rows), needs_grad(tensor), rows.shape[1] if pad else 0
        if channel.size == 1:
            return rows
        counts, trained, lengths = header.integer_columns()
        if pad:
            rows = padded_to(rows, max(lengths))
        gathered = gather_rows(channel, [Shard(rows, counts)])
    if not any(trained):
        return gathered[0]
    return for_split_use(channel, [Shard(requiring_grad(rows), counts)], gathered)[0][0]
