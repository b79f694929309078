"""Merging the results of ranks that each saw a part of the same anchors' references."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import first_order, needs_grad
from .reductions import Reduction
from .score_matrix import Reduced


class Peers(NamedTuple):
    """The ranks that share the work of a loss."""

    rank: int
    size: int
    gather: Callable[[Tensor], Tensor]  # (...) -> (size, ...)
    largest: Callable[[Tensor], Tensor]  # entry by entry, over the ranks, as is the next
    total: Callable[[Tensor], Tensor]


def needs_slope(reduction: Reduction) -> bool:
    """An offset for each anchor comes from an earlier merge, and needs all ranks' parts of its gradient."""
    return needs_grad(reduction.offset) and reduction.offset.ndim > 0


def merge_across(
    peers: Peers, reductions: Sequence[Reduction], results: Sequence[Reduced], shared: slice
) -> list[Reduced]:
    """`results`, with those of the `shared` anchors, which come last, over every rank's references.

    Every rank then adds 1/W of each shared anchor's term to the loss. Collectives: two all-reduces.
    """
    values = torch.stack([result.value.detach()[shared] for result in results]).double()
    peaks = peers.largest(values)
    parts = [Partial(*each) for each in zip(reductions, results, values, peaks, strict=True)]
    totals = iter(peers.total(torch.stack([field for part in parts for field in _summands(part, shared)])))
    return [_merged(peers.size, part, shared, totals) for part in parts]


class Partial(NamedTuple):
    """A reduction over this rank's references. The last two fields are for the shared anchors alone."""

    reduction: Reduction
    own: Reduced
    value: Tensor  # without a gradient
    peak: Tensor  # the largest value on any rank


def _summands(part: Partial, shared: slice) -> list[Tensor]:
    reduction, own, value, peak = part
    fields = [reduction.summand(value, peak), own.members[shared]]
    if own.counts is not None:
        fields.append(own.counts[shared])
    if needs_slope(reduction):
        assert own.slope is not None
        fields.append(reduction.share(value, peak) * own.slope[shared])
    return [field.detach() for field in fields]


def _merged(ranks: int, part: Partial, shared: slice, totals: Iterator[Tensor]) -> Reduced:
    """`totals` gives this part's fields next, in the order of `_summands`, each summed over the ranks."""
    reduction, own = part.reduction, part.own

    def with_shared(field: Tensor, merged: Tensor) -> Tensor:
        return torch.cat([field[: shared.start], merged.to(field.dtype)])

    whole = reduction.from_total(next(totals), part.peak)
    members = with_shared(own.members.long(), next(totals))
    counts = None if own.counts is None else with_shared(own.counts.long(), next(totals))

    # Only this rank reaches its own references, so they need W times the gradient of its 1/W of the term.
    own_factor = ranks * reduction.share(part.value, whole)
    value = whole + own_factor * _only_gradient(own.value[shared])
    if needs_slope(reduction):
        assert isinstance(reduction.offset, Tensor) and own.slope is not None
        # The offset needs the slope over all the references, in place of the one that it gets above.
        slope = reduction.share(part.peak, whole) * next(totals)
        correction = slope - own_factor * own.slope[shared].detach()
        value = value + correction * _only_gradient(reduction.offset[shared])
    return Reduced(with_shared(own.value, first_order(value)), members, counts)


def _only_gradient(tensor: Tensor) -> Tensor:
    """Zeros, with the gradient of `tensor`."""
    return tensor - tensor.detach()
