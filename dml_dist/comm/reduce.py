"""Differentiable sums and means over the global batch, for losses written by hand."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.autograd import needs_grad, widen_dtype
from ..base.checks import describe_tensor, require_tensor
from ..base.padding import is_padding_only
from ..errors import InputError, InputTypeError
from .communicator import Communicator
from .gradients import attach_all_reduce_gradient, ensure_requires_grad
from .handshake import Header, handshake


@torch.compiler.disable
def all_sum(tensor: Tensor, *, group: ProcessGroup | None = None, timeout: float | None = None) -> Tensor:
    """The sum of every rank's `tensor`, as a new tensor that keeps the gradient.

    (...) -> (...), with the same shape on all ranks. Half precision is summed and returned in float32, and
    integers and booleans in int64. As with `all_gather`, DDP's average is the single-process gradient.

    Collectives: one handshake and one all-reduce forward, and the same backward.
    """
    with Communicator("all_sum", group, timeout, tensor) as comm:
        with handshake(comm) as header:
            _describe(header, "tensor", tensor)
            header.must_match["tensor shape"] = tuple(tensor.shape)
            local = tensor.to(_sum_dtype(tensor), copy=comm.size == 1)
            if is_padding_only():
                local = local * 0
        return _sum_over_ranks(comm, header, local)


@torch.compiler.disable
def all_mean(rows: Tensor, *, group: ProcessGroup | None = None, timeout: float | None = None) -> Tensor:
    """The mean over axis 0 of every rank's rows, keeping the gradient.

    (rows, ...) -> (...). Row counts may differ between ranks, and may be 0. Without any rows the mean is NaN.
    The result is float32 for half precision, and has the default dtype for integers and booleans.

    Collectives: those of `all_sum`, on a tensor of the result's size.
    """
    with Communicator("all_mean", group, timeout, rows) as comm:
        with handshake(comm) as header:
            _describe(header, "rows", rows)
            if rows.ndim == 0:
                raise InputError("rows has 0 axes: pass one value for each row, not their mean on this rank")
            counted = rows[:0] if is_padding_only() else rows
            header.per_rank["rows"] = len(counted)
            local = counted.sum(0, dtype=_sum_dtype(rows))
        return _sum_over_ranks(comm, header, local) / sum(header.gathered()["rows"])


def _describe(header: Header, name: str, tensor: Tensor) -> None:
    require_tensor(name, tensor)
    if tensor.is_complex():
        raise InputTypeError(f"{name} must be real, not {tensor.dtype}: pass torch.view_as_real({name})")
    header.must_match |= describe_tensor(name, tensor) | {"grad mode": torch.is_grad_enabled()}
    header.per_rank["grad"] = needs_grad(tensor)


def _sum_dtype(tensor: Tensor) -> torch.dtype:
    return widen_dtype(tensor.dtype) if tensor.is_floating_point() else torch.int64


def _sum_over_ranks(comm: Communicator, header: Header, local: Tensor) -> Tensor:
    if comm.size == 1:
        return local
    total = comm.all_reduce(local.detach())
    if not any(header.gathered()["grad"]):
        return total
    return attach_all_reduce_gradient(comm, ensure_requires_grad(local), total)
