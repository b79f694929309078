"""Tiles on which a GPU spends its time moving bytes, not launching kernels."""

import torch
from torch import Tensor

# From so many cells on, a GPU gains by fewer passes more than it loses by more kernels.
BOUND_BY_MEMORY = 2**22
BYTE_RUN = 128  # so many ones can be added up in a byte


def is_bound_by_memory(cells: Tensor) -> bool:
    return not cells.is_cpu and cells.numel() >= BOUND_BY_MEMORY


def summable(mask: Tensor) -> Tensor:
    """Something with the same row sums. A sum copies all that it is given to int64 first."""
    if mask.element_size() > 1 or not is_bound_by_memory(mask) or mask.shape[1] % BYTE_RUN:
        return mask
    return mask.view(torch.uint8).unflatten(1, (-1, BYTE_RUN)).sum(2, dtype=torch.uint8)
