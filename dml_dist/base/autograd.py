"""Small helpers around autograd: numbers that may be learned, and refusing second derivatives."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from ..errors import UnsupportedError

Number = float | Tensor
Context = Any  # the `ctx` of an autograd.Function, which takes any attribute


def needs_grad(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def detach_number(value: Number) -> Number:
    return value.detach() if isinstance(value, Tensor) else value


def is_on_gpu(number: Number) -> bool:
    """Whether reading it would sync a device."""
    return isinstance(number, Tensor) and not number.is_cpu


def as_scalar(value: Number) -> Number:
    """A Python float, or a 0-dim view of a tensor with one element."""
    if isinstance(value, Tensor):
        return value.reshape(()) if value.ndim else value
    return float(value)


@torch.compiler.disable
def refuse_double_backward(*_: object) -> None:
    # once_differentiable would let create_graph=True pass, and silently drop the second-order terms.
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "create_graph=True is not supported for a fused or chunked loss, or with a queue. For a batch "
            'small enough to be one chunk, pass backend="pml".'
        )


def forbid_double_backward(result: Tensor) -> Tensor:
    """Returns `result`, an intermediate tensor, whose backward now refuses create_graph=True."""
    if needs_grad(result):
        result.register_hook(refuse_double_backward)
    return result
