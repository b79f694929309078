"""Gradients that are taken during forward, so that no graph and no reference rows are kept."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedError

Number = float | Tensor

# A sum is differentiated before its count is known. pml divides by the smallest float in places, which
# overflows unless the gradient that reaches it is as small as a mean's.
SEED = 2.0**-20


def needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return (
        torch.autocast(device.type, enabled=False)
        if torch.is_autocast_enabled(device.type)
        else nullcontext()
    )


def refuse_double_backward() -> None:
    # once_differentiable would let create_graph=True pass, and silently drop the second-order terms.
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "create_graph=True is not supported for a fused or chunked loss, or with a queue. For a batch "
            'small enough to be one chunk, pass backend="pml".'
        )


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        refuse_double_backward()
        return None, None, *(known * upstream for known in ctx.saved_tensors)


def first_order(value: Tensor) -> Tensor:
    """The scalar `value`, refusing a second derivative."""
    return _KnownGradients.apply(value.detach(), [torch.ones_like(value)], value)


class GradientSums:
    """Adds up scalars part by part, taking their gradients at once so that each part's graph can be dropped.

    The parts are computed from `leaves`, which stand for the `sources`. Each name has its own sum.
    """

    def __init__(self, sources: Sequence[Any]) -> None:
        self.leaves = [
            source.detach().requires_grad_() if needs_grad(source) else source for source in sources
        ]
        self._sources = list(filter(needs_grad, sources))
        self._values: dict[str, Any] = {}
        self._gradients: dict[str, list[Tensor]] = {}

    def add(self, part: Mapping[str, Number]) -> None:
        for name, value in part.items():
            if isinstance(value, Tensor) and value.requires_grad and self._sources:
                leaves, seed = list(filter(needs_grad, self.leaves)), torch.full_like(value, SEED)
                found = torch.autograd.grad(value, leaves, seed, retain_graph=True, materialize_grads=True)
                if name not in self._gradients:
                    self._gradients[name] = [torch.zeros_like(leaf) for leaf in leaves]
                for total, gradient in zip(self._gradients[name], found, strict=True):
                    total.add_(gradient, alpha=1 / SEED)
            value = value.detach() if isinstance(value, Tensor) else value
            self._values[name] = self._values[name] + value if name in self._values else value

    def totals(self) -> dict[str, Number]:
        return {
            name: _KnownGradients.apply(value, self._gradients[name], *self._sources)
            if name in self._gradients
            else value
            for name, value in self._values.items()
        }
