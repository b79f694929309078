"""Keeps the ranks' weights and generators equal.

DDP is not used, since pml's trainers freeze and thaw models between steps, and name files and records after
them.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle

from ...base.random_state import restore_rng, seed_rng
from ...base.settings import checksum
from ...comm.collectives import all_gather
from ...comm.communicator import Communicator
from ...comm.gradients import all_reduce_together
from ...comm.groups import as_one_process, rank_and_size
from ...comm.handshake import handshake, require_same
from ...comm.payload import overwrite_with_first_ranks, rng_of_first_rank


def copy_state_from_first_rank(call: str, tensors: Iterable[Tensor]) -> None:
    state = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]
    with Communicator(call, None, None, next(iter(state), None)) as comm:
        layouts = [(tuple(tensor.shape), tensor.dtype, tensor.device.type) for tensor in state]
        require_same(comm, "(copying the weights)", {"weights and buffers": layouts})
        overwrite_with_first_ranks(comm, state)


def copy_rng_from_first_rank(call: str, device: torch.device, must_match: dict[str, object]) -> None:
    with Communicator(call, None, None, torch.empty(0, device=device)) as comm:
        require_same(comm, "(copying the generators)", must_match)
        state = rng_of_first_rank(comm)
    if comm.rank > 0:
        restore_rng(state)


def diverge_rng(device: torch.device) -> None:
    """Gives the other ranks generators of their own, so that they augment their samples differently."""
    if rank := rank_and_size()[0]:
        seed_rng((int(torch.randint(2**32, (), device="cpu")) + rank) % 2**32, device)


def require_equal_buffers(call: str, models: nn.ModuleDict) -> None:
    """Raises if a step has left the ranks with different buffers."""
    norms = {id(each) for part in models.modules() if isinstance(part, _BatchNorm) for each in part.buffers()}
    buffers = [(name, each) for name, each in models.named_buffers() if id(each) not in norms]
    hint = "(only BatchNorm may keep statistics of its rows)"
    with Communicator(call, None, None) as comm:
        require_same(
            comm, "(after its first step)", {f"{name} {hint}": checksum([each]) for name, each in buffers}
        )


def average_gradients_after_backward(call: str, weights: Sequence[Tensor]) -> RemovableHandle:
    """Until the handle is removed, each backward that reaches `weights` ends by averaging their gradients."""
    average = partial(_average_gradients, call, weights)
    engine = torch.autograd.Variable._execution_engine
    return register_multi_grad_hook(weights, lambda _: engine.queue_callback(average), mode="any")


@torch.no_grad()
def _average_gradients(call: str, weights: Sequence[Tensor]) -> None:
    with as_one_process(False), Communicator(call, None, None, weights[0]) as comm:
        with handshake(comm, "(averaging the gradients)") as header:
            header.must_match["trained weights"] = len(weights)
            header.vector = [number for number, weight in enumerate(weights) if weight.grad is None]
        # An optimizer skips a weight without a gradient, so one that no rank has used must keep None.
        unused = set.intersection(*map(set, header.gathered_vectors()))
        dense: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for weight in (weight for number, weight in enumerate(weights) if number not in unused):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            if weight.grad.is_sparse:
                weight.grad = _mean_of_sparse(weight.grad.coalesce(), comm.size)
            else:
                dense.setdefault((weight.device, weight.dtype), []).append(weight.grad)
        for gradients in dense.values():
            for gradient, total in zip(gradients, all_reduce_together(comm, gradients), strict=True):
                torch.div(total, comm.size, out=gradient)


def _mean_of_sparse(gradient: Tensor, ranks: int) -> Tensor:
    indices, values = all_gather(gradient.indices().T).T, all_gather(gradient.values())
    return torch.sparse_coo_tensor(indices, values / ranks, gradient.shape, check_invariants=False)
