"""PyTorch operations with a cheaper or safer backward. All have second derivatives."""

import torch
from torch import Tensor

from ..base.autograd import Context
from ..base.tensors import without_autocast

MIN_NORM = 1e-12  # as in torch.nn.functional.normalize


def unit_rows(rows: Tensor) -> Tensor:
    """torch.nn.functional.normalize along the last axis, with a third of its passes in backward."""
    return _UnitRows.apply(rows)[0]


def row_norms(rows: Tensor, noise: float) -> Tensor:
    """The norm along the last axis. A norm up to `noise` becomes 0, with zero derivatives."""
    return _RowNorms.apply(rows, noise)


def dot_products(left: Tensor, right: Tensor, factor: float = 1) -> Tensor:
    """`factor * left @ right.T`, whose backward stays in their dtype even under autocast."""
    return _DotProducts.apply(left, None if right is left else right, factor)


class _UnitRows(torch.autograd.Function):
    """Returns the norms too, since a second derivative has to flow through them."""

    @staticmethod
    def forward(ctx: Context, rows: Tensor) -> tuple[Tensor, Tensor]:
        norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).clamp_(min=MIN_NORM)
        unit = rows / norms
        ctx.save_for_backward(unit, norms)
        ctx.set_materialize_grads(False)
        return unit, norms

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, grad_unit: Tensor | None, grad_norms: Tensor | None) -> Tensor:
        unit, norms = ctx.saved_tensors
        grad_unit = torch.zeros_like(unit) if grad_unit is None else grad_unit
        along = (grad_unit * unit).sum(-1, keepdim=True)
        gradient = torch.addcmul(grad_unit, unit, along, value=-1).div_(norms)
        return gradient if grad_norms is None else gradient.addcmul(unit, grad_norms)


class _RowNorms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, rows: Tensor, noise: float) -> Tensor:
        norms = torch.linalg.vector_norm(rows, dim=-1).hardshrink(noise)
        ctx.save_for_backward(rows, norms)
        return norms

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor, None]:
        rows, norms = ctx.saved_tensors
        return rows * (upstream / norms.masked_fill(norms == 0, torch.inf)).unsqueeze(-1), None


class _DotProducts(torch.autograd.Function):
    """`right=None` multiplies the rows with themselves, so that one matmul gives the whole gradient."""

    @staticmethod
    def forward(ctx: Context, left: Tensor, right: Tensor | None, factor: float) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.factor = factor
        return scaled_product(left, (left if right is None else right).T, factor)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        with without_autocast(left.device):
            if right is None:
                return scaled_product(add_transpose(upstream), left, ctx.factor), None, None
            grad_left = scaled_product(upstream, right, ctx.factor) if ctx.needs_input_grad[0] else None
            grad_right = scaled_product(upstream.T, left, ctx.factor) if ctx.needs_input_grad[1] else None
        return grad_left, grad_right, None


def scaled_product(left: Tensor, right: Tensor, factor: float) -> Tensor:
    """`factor * left @ right`, with the factor applied inside the matmul."""
    if factor == 1:
        return torch.mm(left, right)
    return torch.addmm(left.new_empty(()), left, right, beta=0, alpha=factor)


def add_transpose(square: Tensor) -> Tensor:
    """`square + square.T`. On a CPU, copying the transpose first is faster."""
    return square.T.clone(memory_format=torch.contiguous_format).add_(square)
