"""Merging the results of ranks that each saw a part of the same anchors' references."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import first_order, needs_grad
from .grid import Reduced
from .reductions import Reduction


class Peers(NamedTuple):
    """The ranks that share the work of a loss."""

    rank: int
    size: int
    gather: Callable[[Tensor], Tensor]  # (...) -> (size, ...)


def needs_slope(reduction: Reduction) -> bool:
    """An offset for each anchor comes from an earlier merge, and needs all ranks' parts of its gradient."""
    return needs_grad(reduction.offset) and reduction.offset.ndim > 0


def merge_across(
    peers: Peers, reductions: Sequence[Reduction], results: Sequence[Reduced], shared: slice
) -> list[Reduced]:
    """`results`, with those of the `shared` anchors, which come last, over every rank's references.

    Every rank then adds 1/W of each shared anchor's term to the loss. Collectives: one gather.
    """
    fields = [field for pair in zip(reductions, results, strict=True) for field in _sent(*pair)]
    sent = torch.stack([field.detach()[shared].double() for field in fields])
    received = iter(peers.gather(sent).unbind(1))
    return [_merged(peers, *pair, shared, received) for pair in zip(reductions, results, strict=True)]


def _sent(reduction: Reduction, result: Reduced) -> list[Tensor]:
    slope = result.slope if needs_slope(reduction) else None
    return [field for field in (result.value, result.members, result.counts, slope) if field is not None]


def _merged(
    peers: Peers, reduction: Reduction, own: Reduced, shared: slice, received: Iterator[Tensor]
) -> Reduced:
    """`received` gives this result's fields in the order of `_sent`, each (ranks, shared anchors)."""

    def with_shared(field: Tensor, merged: Tensor) -> Tensor:
        return torch.cat([field[: shared.start], merged.to(field.dtype)])

    values = next(received)
    members = with_shared(own.members.long(), next(received).sum(0))
    counts = None if own.counts is None else with_shared(own.counts.long(), next(received).sum(0))

    # Only this rank reaches its own references, so they need W times the gradient of its 1/W of the term.
    shares = reduction.shares(values)
    own_factor = peers.size * shares[peers.rank]
    value = reduction.merged(values) + own_factor * _only_gradient(own.value[shared])
    if needs_slope(reduction):
        assert isinstance(reduction.offset, Tensor)
        slopes = next(received)
        # The offset needs the slope over all the references, in place of the one that it gets above.
        correction = (shares * slopes).sum(0) - own_factor * slopes[peers.rank]
        value = value + correction * _only_gradient(reduction.offset[shared])
    return Reduced(with_shared(own.value, first_order(value)), members, counts)


def _only_gradient(tensor: Tensor) -> Tensor:
    """Zeros, with the gradient of `tensor`."""
    return tensor - tensor.detach()
