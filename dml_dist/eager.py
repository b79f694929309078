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


class GradientSums:
    """Takes the gradients of named sums part by part, so that each part's graph can be dropped at once.

    The parts are computed from `leaves`, which stand for the `sources`.
    """

    def __init__(self, sources: Sequence[Any]) -> None:
        self.leaves = [
            source.detach().requires_grad_() if needs_grad(source) else source for source in sources
        ]
        self._sources = list(filter(needs_grad, sources))
        self._sums: dict[str, list[Tensor]] = {}

    def absorb(self, name: str, part: Tensor) -> Tensor:
        """Add the gradients of `part`, and return it without its graph."""
        if part.requires_grad and self._sources:
            leaves = list(filter(needs_grad, self.leaves))
            gradients = torch.autograd.grad(part, leaves, retain_graph=True, materialize_grads=True)
            if name not in self._sums:
                self._sums[name] = [torch.zeros_like(leaf) for leaf in leaves]
            for total, gradient in zip(self._sums[name], gradients, strict=True):
                total += gradient
        return part.detach()

    def attach(self, name: str, total: Tensor) -> Tensor:
        return with_gradients(total, self._sources, self._sums[name]) if name in self._sums else total
