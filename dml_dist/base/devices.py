"""Helpers for behaviour that depends on the device."""

import torch
from torch import Tensor


def move_to(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor` on `device`. The copy is asynchronous, except to MPS, which could read the source too late."""
    return tensor.to(device, dtype, non_blocking=tensor.is_cpu and device.type != "mps")


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of an accelerator's matrix products under autocast. A CPU's stay in float32."""
    is_on = device.type != "cpu" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def predates_ampere(device: torch.device) -> bool:
    """Whether it is a CUDA device without bfloat16 products, as the T4 and the V100 are."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0)
