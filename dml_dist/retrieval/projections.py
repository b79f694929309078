"""Random projections, by which ranks can tell equal rows without sending them."""

from collections.abc import Sequence

import torch
from torch import Tensor

# A row that is embedded in two batches is rounded differently. These are relative to the rows' spread.
FLOAT32_TOLERANCE = 2e-5
HALF_PRECISION_TOLERANCE = 0.02


def project(parts: Sequence[Tensor], chosen: Tensor, count: int = 8) -> Tensor:
    """(len(chosen), count) on the CPU: the `chosen` rows of `parts`, side by side, along fixed directions."""
    generator, device = torch.Generator().manual_seed(0), parts[0].device
    # One output for all blocks: small results between the large copies would fragment the heap.
    projections = torch.zeros(len(chosen), count, dtype=torch.float64, device=device)
    for rows in parts:
        directions = torch.randn(rows.shape[1], count, dtype=torch.float64, generator=generator).to(device)
        for block, out in zip(chosen.to(rows.device).split(1024), projections.split(1024), strict=True):
            out.addmm_(rows[block].to(directions), directions)
    return projections.cpu()


def spread_of(projections: Tensor) -> Tensor:
    """The root mean square distance from the mean, and never less than float64's rounding of a projection."""
    spread = projections.std(0, correction=0).norm()
    return spread + 1e-9 * projections.abs().max()
