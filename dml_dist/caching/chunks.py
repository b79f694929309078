"""Splits an encoder's input into chunks, and joins its outputs, which the replay must reproduce."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ..base.tensors import split_range, widen_dtype
from ..errors import InputError, InputTypeError

Split = Callable[[Any, int], Iterable[Any]]
REMEDY = "For any other layout, pass split="
# The relative error allowed between the first pass and the replay. Kernels differ with and without a graph,
# and an encoder may use half precision internally. A different dropout mask gives a much larger error.
TOLERANCE = 0.01
HALF_PRECISION_TOLERANCE = 0.05


class InputChunk:
    """The argument of one encoder call. A mapping is passed by keyword, and anything else positionally."""

    def __init__(self, value: Any, rows: int | None = None) -> None:
        self.rows = rows  # None if the user's `split` made the chunk
        self.by_keyword = isinstance(value, Mapping)
        self.leaves, self.structure = tree_flatten(dict(value) if self.by_keyword else value)
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def encode(self, encoder: Callable[..., Any], tensors: Iterable[Tensor]) -> Any:
        """Runs the encoder on copies of `tensors`, in place of the chunk's own, since it may modify them."""
        given = iter(tensors)
        leaves = tree_map_only(Tensor, lambda _: next(given).clone(), self.leaves)
        value = tree_unflatten(leaves, self.structure)
        return encoder(**value) if self.by_keyword else encoder(value)


def split_into_chunks(batch: Any, chunk_size: int, split: Split | None) -> list[InputChunk]:
    if split is not None:
        made = split(batch, chunk_size)
        chunks = [] if isinstance(made, Tensor | Mapping) else list(map(InputChunk, made))
        if not chunks:
            raise InputError("split must return a list of one chunk or more, even for an input without rows")
        return chunks
    rows = _count_rows(batch)
    # An empty batch is one empty chunk, so that this rank still takes part in DDP's collectives.
    spans = split_range(rows, chunk_size) or [slice(0, 0)]
    parts = split_by_rows(batch, spans)
    return [InputChunk(part, span.stop - span.start) for part, span in zip(parts, spans, strict=True)]


def split_by_rows(value: Any, spans: list[slice]) -> list[Any]:
    """One part of `value` per slice. What has no entry for each row, at any depth, is repeated."""
    has_axes = isinstance(value, list | tuple) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)
    if has_axes and len(value) == spans[-1].stop and not hasattr(value, "_fields"):
        if isinstance(value, Tensor):  # one autograd node for all the chunks
            return list(value.split([span.stop - span.start for span in spans]))
        return [value[span] for span in spans]
    if isinstance(value, Mapping) and value:
        columns = [split_by_rows(each, spans) for each in value.values()]
        if any(column[0] is not each for column, each in zip(columns, value.values(), strict=True)):
            return [dict(zip(value, parts, strict=True)) for parts in zip(*columns, strict=True)]
    if type(value) in (list, tuple) and value:
        columns = [split_by_rows(each, spans) for each in value]
        return [type(value)(parts) for parts in zip(*columns, strict=True)]
    return [value] * len(spans)


def _count_rows(batch: Any) -> int:
    if not isinstance(batch, Tensor | Mapping):
        raise InputTypeError(f"an input must be a tensor or a mapping, not {type(batch).__name__}. {REMEDY}")
    fields = batch if isinstance(batch, Mapping) else {"": batch}
    rows = {name: len(value) for name, value in fields.items() if isinstance(value, Tensor) and value.ndim}
    if len(set(rows.values())) != 1:
        raise InputError(f"an input needs tensors with equally many rows, but has {rows}. {REMEDY}")
    return next(iter(rows.values()))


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
        """Records a replayed part's relative error, except where there is no gradient, as in padding."""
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
