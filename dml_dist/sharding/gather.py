"""The whole state of sharded modules, on one rank."""

from typing import Any

from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..comm.communicator import Channel
from ..comm.handshake import agree
from .optimizer_state import fit_live_optimizers
from .state_dict import collected
from .state_tensor import Piece, unpacked


def gather_state(state: Any, *, group: ProcessGroup | None = None, timeout: float | None = None) -> Any:
    """`state`, with every sharded tensor whole and on the CPU on the first rank. The others get it as it is.

    `state` is the state dict of a module or an optimizer, or dicts and lists that hold some. Call this on
    every rank. What the first rank gets can go to `torch.save`, and loads at any number of ranks.

    Collectives: one header; then for each sharded tensor, one header and one all-to-all for each other rank.
    """
    fit_live_optimizers()
    leaves, structure = tree_flatten(state, is_leaf=lambda entry: unpacked(entry)[0] is not None)
    leaves = [leaf if cut is None else Piece(leaf, cut) for cut, leaf in map(unpacked, leaves)]
    with Channel("gather_state", group, timeout) as channel:
        agree(channel, "", {"sharded tensors": sum(isinstance(leaf, Piece) for leaf in leaves)})
        found = [collected(channel, leaf) if isinstance(leaf, Piece) else leaf for leaf in leaves]
    return tree_unflatten(found, structure) if channel.rank == 0 else state
