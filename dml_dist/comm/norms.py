"""The norm of gradients that the ranks hold in different ways."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm


def by_kind(weights: Sequence[Tensor]) -> list[list[Tensor]]:
    """The weights with a gradient: plain ones, and FSDP2's for each mesh. torch's functions take no mix."""
    kinds: dict[object, list[Tensor]] = {}
    for weight in weights:
        if weight.grad is not None:
            kinds.setdefault(weight.device_mesh if isinstance(weight, DTensor) else None, []).append(weight)
    return list(kinds.values())


def squared_norm(weights: Sequence[Tensor], device: torch.device) -> Tensor:
    """Of their gradients, in float64. Collectives: for FSDP2's weights, one all-reduce."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for kind in by_kind(weights):
        norm = get_total_norm([weight.grad for weight in kind if weight.grad is not None])
        total += (norm.full_tensor() if isinstance(norm, DTensor) else norm).to(total).square()
    return total
