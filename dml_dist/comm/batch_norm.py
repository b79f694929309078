"""BatchNorm over every rank's rows, for a layer of any BatchNorm class, on any device."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import batch_norm
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ..base.tensors import widen_dtype
from .collectives import all_gather
from .communicator import is_padding_only


def local_forward(layer: _BatchNorm) -> Callable[..., Tensor]:
    """The layer's forward, which for a SyncBatchNorm is that of the plain layer."""
    return _BatchNorm.forward.__get__(layer) if isinstance(layer, nn.SyncBatchNorm) else layer.forward


class GlobalStatistics(TorchFunctionMode):
    """In its body, `batch_norm` in training mode uses the statistics of all ranks' rows."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_global_batch_norm if function is batch_norm else function)(*args, **(kwargs or {}))


def _global_batch_norm(
    rows: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """(rows, channels, ...). Collectives: a gather of the moments forward, and their gradient's backward."""
    if not training:
        return batch_norm(rows, running_mean, running_var, weight, bias, False, momentum, eps)
    real = rows[:0] if is_padding_only() else rows
    if rows.is_cuda:
        world = dist.group.WORLD, dist.get_world_size()
        output = SyncBatchNorm.apply(real, weight, bias, running_mean, running_var, eps, momentum, *world)
        return output if real is rows else torch.cat([output, rows])

    others = [0, *range(2, rows.ndim)]  # all dimensions but the channels
    wide = rows.to(widen_dtype(rows.dtype))
    local_mean = wide.mean(others, keepdim=True)
    centred = wide - local_mean
    local_variance = centred.square().mean(others)
    count = torch.full_like(local_variance, real.numel() // rows.shape[1])
    moments = torch.stack([count, local_mean.flatten(), local_variance])
    counts, means, variances = all_gather(moments[None]).unbind(1)
    total = counts.sum(0)
    mean = (counts * means).sum(0) / total
    variance = (counts * (variances + (means - mean).square())).sum(0) / total
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (local_mean.flatten() - mean) * scale + (0 if bias is None else bias)
    return torch.addcmul(shift.view_as(local_mean), centred, scale.view_as(local_mean)).to(rows.dtype)
