"""Concatenates an encoder's outputs over the chunks, and checks that the replay reproduces them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..base.tensors import widen_dtype
from ..errors import InputError

# The relative error allowed between the first pass and the replay. Kernels differ with and without a graph,
# and an encoder may use half precision internally. A different dropout mask gives a much larger error.
TOLERANCE = 0.01
HALF_PRECISION_TOLERANCE = 0.05


@dataclass
class ChunkedOutput:
    parts: Sequence[Tensor]  # one per chunk, from the first pass
    is_shared: bool  # True if it has no rows, like CLIP's scale; the first chunk's value then stands for all
    distances: list[Tensor] = field(default_factory=list)  # of the replayed parts from `parts`

    def whole(self) -> Tensor:
        return self.parts[0].clone() if self.is_shared else torch.cat(list(self.parts))

    def by_chunk(self, gradient: Tensor | None) -> Sequence[Tensor | None]:
        """Splits the gradient of `whole()` into one part per chunk."""
        if gradient is None:
            return [None] * len(self.parts)
        if self.is_shared:
            return [gradient, *[gradient * 0] * (len(self.parts) - 1)]
        return gradient.split([len(part) for part in self.parts])

    @torch.no_grad()
    def compare(self, number: int, replayed: Tensor, gradient: Tensor) -> None:
        """Records a replayed part's relative error, over the entries that get a gradient.

        Padding gets none.
        """
        counts = gradient != 0
        wide = widen_dtype(replayed.dtype)
        first = self.parts[number].to(wide).where(counts, 0)
        again = replayed.to(wide).where(counts, 0)
        self.distances.append(vector_norm(again - first) / vector_norm(first).clamp(min=1e-6))

    def replay_matched(self, is_exact: bool) -> bool:
        """`is_exact` is True if neither autocast nor an accelerator rounds the encoder's matmuls."""
        distances, self.distances = self.distances, []
        is_exact = is_exact and self.parts[0].element_size() > 2
        tolerance = TOLERANCE if is_exact else HALF_PRECISION_TOLERANCE
        return not distances or not (torch.stack(distances) > tolerance).any()


def read_outputs(by_chunk: Sequence[Sequence[Tensor]], rows: Sequence[int | None]) -> list[ChunkedOutput]:
    """`rows` are the chunks' row counts. Where they are None, they are read from the first output matrix."""
    shapes = {tuple(tuple(part.shape[1:]) for part in chunk) for chunk in by_chunk}
    if len(shapes) > 1 or not by_chunk[0]:
        raise InputError(f"an encoder must return tensors of one shape for each row, not {sorted(shapes)}")
    columns = list(zip(*by_chunk, strict=True))
    if None in rows:
        rows = _lengths(next((parts for parts in columns if parts[0].ndim > 1), columns[0]))
    outputs = []
    for parts in columns:
        may_be_shared = len(columns) > 1 and parts[0].is_floating_point() and _lengths(parts) != rows
        outputs.append(ChunkedOutput(parts, parts[0].ndim == 0 or (may_be_shared and _are_equal(parts))))
    return outputs


def _lengths(parts: Sequence[Tensor]) -> list[int | None]:
    return [len(part) if part.ndim else None for part in parts]


def _are_equal(parts: Sequence[Tensor]) -> bool:
    if any(part.shape != parts[0].shape for part in parts):
        return False
    return bool((torch.stack(list(parts)) == parts[0]).all())
