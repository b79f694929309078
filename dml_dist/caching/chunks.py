"""Splits an encoder's input into chunks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ..base.tensors import split_range
from ..errors import InputError, InputTypeError

Split = Callable[[Any, int], Iterable[Any]]
REMEDY = "For any other layout, pass split="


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
    """One part of `value` per slice.

    Splits whatever has one entry per row, at any depth, and repeats the rest.
    """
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
