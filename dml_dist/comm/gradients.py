"""Autograd nodes that carry the gradient of gathered rows back to their owners.

One convention holds throughout: the mean over the ranks of a shared weight's gradient is the single-process
gradient, because DDP takes that mean.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.tensors import local_slice
from .communicator import Communicator
from .handshake import require_same
from .payload import LocalRows, gather_rows, sum_to_owners

Map = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _LinearMap(torch.autograd.Function):
    """A linear map across ranks. Its backward is the adjoint map, so it has derivatives of any order.

    `known` is the output, if the caller has already computed it.
    """

    @staticmethod
    def forward(ctx: Any, known: Sequence[Tensor] | None, apply: Map, adjoint: Map, *inputs: Tensor) -> Any:
        ctx.maps = adjoint, apply
        return tuple(output.detach() for output in (apply(inputs) if known is None else known))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, None, *_LinearMap.apply(None, *ctx.maps, *gradients)


def with_gradient_of(source: Tensor, value: Tensor) -> Tensor:
    """Returns `value`, whose gradient goes to `source`."""
    return _LinearMap.apply([value], tuple, tuple, source)[0]


def scale_gradient_by_world_size(comm: Communicator, rows: Tensor) -> Tensor:
    """Returns `rows`, with its gradient multiplied by the world size."""
    return _LinearMap.apply([rows], tuple, lambda gradients: [gradients[0] * comm.size], rows)[0]


def attach_replicated_gradient(comm: Communicator, shard: LocalRows, gathered: Tensor) -> Tensor:
    """Connects `gathered` to `shard`, for a result that every rank computes whole.

    Each rank then has the whole gradient, and keeps its rows of it, times the world size. Collectives: none.
    """
    stage, counts = _stage(comm), shard.counts

    def gather(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with comm:
            require_same(comm, f"second {stage}")
            return gather_rows(comm, [LocalRows(inputs[0], counts)])

    def keep_local(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        return [gradients[0][local_slice(counts, comm.rank)] * comm.size]

    return _LinearMap.apply([gathered], gather, keep_local, shard.rows)[0]


def attach_summed_gradient(
    comm: Communicator,
    shards: Sequence[LocalRows],
    gathered: Sequence[Tensor],
    parameters: Sequence[Tensor] = (),
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Connects `gathered` and `parameters` to their sources, for a result that is split across ranks.

    The rows' gradients are summed at their owners, and the parameters' on every rank. Collectives in
    backward: one handshake, one reduce-scatter per shard, and one all-reduce if there are parameters.
    """
    if not shards and not parameters:
        return [], []
    stage, counts, n = _stage(comm), [shard.counts for shard in shards], len(shards)

    def gather(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with comm:
            require_same(comm, f"second {stage}")
            rows = gather_rows(comm, list(map(LocalRows, inputs, counts)))
            return [*rows, *(total / comm.size for total in all_reduce_together(comm, inputs[n:]))]

    def scatter(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        with comm:
            require_same(comm, stage)
            rows = [sum_to_owners(comm, *pair) for pair in zip(gradients[:n], counts, strict=True)]
            return [*rows, *all_reduce_together(comm, gradients[n:])]

    inputs = [*(shard.rows for shard in shards), *parameters]
    outputs = _LinearMap.apply([*gathered, *parameters], gather, scatter, *inputs)
    return outputs[:n], outputs[n:]


def attach_all_reduce_gradient(comm: Communicator, local: Tensor, total: Tensor) -> Tensor:
    """Connects `total`, the sum of all ranks' `local`, to this rank's. A sum over ranks is its own adjoint.

    Collectives in backward: one handshake and one all-reduce.
    """
    stage = _stage(comm)

    def all_reduce(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        with comm:
            require_same(comm, stage)
            return [comm.all_reduce(tensors[0].detach())]

    return _LinearMap.apply([total], all_reduce, all_reduce, local)[0]


def ensure_requires_grad(tensor: Tensor) -> Tensor:
    """A rank whose rows need no gradient (it may have none) must still take part in backward."""
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def _stage(comm: Communicator) -> str:
    return f"backward (of collective {comm.connection.collectives})"


def all_reduce_together(comm: Communicator, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not tensors:
        return []
    total = comm.all_reduce(torch.cat([tensor.detach().flatten() for tensor in tensors]))
    parts = total.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
