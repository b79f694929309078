"""A value whose gradients were taken during forward, so that no graph and no reference rows are kept."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .errors import UnsupportedError


def refuse_double_backward() -> None:
    # once_differentiable would let create_graph=True pass, and silently drop the second-order terms.
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "create_graph=True is not supported for a fused or chunked loss, or with a queue. For a batch "
            'small enough to be one chunk, pass backend="pml".'
        )


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: Sequence[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        refuse_double_backward()
        return None, None, *(None if known is None else known * upstream for known in ctx.saved_tensors)


def with_gradients(value: Tensor, inputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Tensor:
    """The scalar `value`, differentiable in `inputs` with these `gradients` (None for zero)."""
    return _KnownGradients.apply(value.detach(), gradients, *inputs)


def needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()
