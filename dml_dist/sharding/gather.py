"""Gathers the state of sharded modules on one rank."""

from typing import Any

from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..comm.communicator import Communicator
from ..comm.handshake import require_same
from .state_tensor import ShardedStateTensor, gather_to_first_rank, unpack_state


def gather_state(state: Any, *, group: ProcessGroup | None = None, timeout: float | None = None) -> Any:
    """`state`, with every sharded tensor whole and on the CPU on the first rank. The others get it as it is.

    `state` is the state dict of a module or an optimizer, or dicts and lists that hold some. Call this on
    every rank. What the first rank gets can go to `torch.save`, and loads at any number of ranks.

    Collectives: one handshake; then for each sharded tensor, one handshake and one all-to-all for each other
    rank.
    """
    leaves, structure = tree_flatten(state, is_leaf=lambda entry: unpack_state(entry)[0] is not None)
    unpacked = map(unpack_state, leaves)
    leaves = [leaf if spec is None else ShardedStateTensor(leaf, spec) for spec, leaf in unpacked]
    with Communicator("gather_state", group, timeout) as comm:
        count = sum(isinstance(leaf, ShardedStateTensor) for leaf in leaves)
        require_same(comm, "", {"sharded tensors": count})
        result = [
            gather_to_first_rank(comm, leaf) if isinstance(leaf, ShardedStateTensor) else leaf
            for leaf in leaves
        ]
    return tree_unflatten(result, structure) if comm.rank == 0 else state
