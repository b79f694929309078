"""Evaluates a function chunk by chunk without a graph. Backward evaluates each chunk again.

torch's `checkpoint` on each chunk would do the same. But the graphs that it keeps between the chunks' large
tensors fragment the heap, which then grows by one such tensor for each chunk.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from .autograd import Context, refuse_double_backward
from .tensors import without_autocast


class Piece(NamedTuple):
    number: int
    rows: slice  # of the input
    target: slice | int  # the index in the output to which its result is added


def add_recomputed(
    zeros: Tensor, function: Callable[..., Tensor], pieces: Sequence[Piece], rows: Tensor, *shared: object
) -> Tensor:
    """`zeros`, with each `function(piece, rows[piece.rows], *shared)` added at `piece.target`.

    `shared` is tuples, lists and dicts with all else whose gradient `function` needs. It may not draw.
    """
    leaves, structure = tree_flatten(shared)
    return _Recomputed.apply(zeros, function, pieces, structure, rows, *leaves)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        zeros: Tensor,
        function: Callable[..., Tensor],
        pieces: Sequence[Piece],
        structure: TreeSpec,
        *inputs: Any,
    ) -> Tensor:
        ctx.call = function, pieces, structure
        ctx.constants = [None if isinstance(each, Tensor) else each for each in inputs]
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
        rows, *leaves = (each.detach() if isinstance(each, Tensor) else each for each in inputs)
        total, shared = zeros.clone(), tree_unflatten(leaves, structure)
        for piece in pieces:
            total[piece.target] += function(piece, rows[piece.rows], *shared)
        return total

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        function, pieces, structure = ctx.call
        needed = ctx.needs_input_grad[4:]
        rows, *leaves = inputs = [
            constant if saved is None else saved.detach().requires_grad_(is_needed)
            for saved, constant, is_needed in zip(ctx.saved_tensors, ctx.constants, needed, strict=True)
        ]
        for each, is_needed in zip(inputs, needed, strict=True):
            if is_needed:
                each.grad = torch.zeros_like(each)
        shared = tree_unflatten(leaves, structure)
        for piece in pieces:
            some = rows.detach()[piece.rows].requires_grad_(needed[0])
            with torch.enable_grad(), without_autocast(upstream.device):
                result = function(piece, some, *shared)
                if result.requires_grad:
                    result.backward(upstream[piece.target].to(result.dtype))
            if some.grad is not None:
                rows.grad[piece.rows] = some.grad
        return None, None, None, None, *(getattr(each, "grad", None) for each in inputs)
