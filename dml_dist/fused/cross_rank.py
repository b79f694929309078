"""Merges per-anchor reductions across ranks that have the same anchors and different references."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..base.autograd import forbid_double_backward, needs_grad
from ..comm.communicator import Communicator
from ..comm.handshake import require_same
from .reductions import Reduction
from .score_matrix import ReductionResult

ADDING_UP = "(adding up the ranks' terms)"  # the stage of a call in which its losses are computed


def needs_grad_bias(reduction: Reduction) -> bool:
    """Whether the bias is per anchor. It then comes from an earlier merge, and needs all ranks' gradient."""
    return needs_grad(reduction.bias) and reduction.bias.ndim > 0


def merge_across(
    comm: Communicator, reductions: Sequence[Reduction], results: Sequence[ReductionResult], shared: slice
) -> list[ReductionResult]:
    """Extends the results of the `shared` anchors, which come last, to the references of all ranks.

    Every rank then adds 1 / world size of each shared anchor's term to its loss.
    Collectives: one handshake and two all-reduces.
    """
    values = torch.stack([result.value.detach()[shared] for result in results]).double()
    require_same(comm, ADDING_UP)
    with comm.without_handshakes():
        maxima = comm.all_reduce(values, ReduceOp.MAX)
        parts = [
            LocalReduction(*each, shared) for each in zip(reductions, results, values, maxima, strict=True)
        ]
        summands = torch.stack([field for part in parts for field in part.summands()]).detach()
        totals = iter(comm.all_reduce(summands))
    return [part.merge(totals, comm.size) for part in parts]


class LocalReduction(NamedTuple):
    """A reduction over this rank's references. `value` and `running_max` cover only the shared anchors."""

    reduction: Reduction
    local: ReductionResult
    value: Tensor  # detached
    running_max: Tensor  # the largest value on any rank
    shared: slice

    def summands(self) -> Iterator[Tensor]:
        reduction, local, value, running_max, shared = self
        yield reduction.summand(value, running_max)
        yield local.num_pairs[shared]
        if local.counts is not None:
            yield local.counts[shared]
        if needs_grad_bias(reduction):
            assert local.grad_bias is not None
            yield reduction.share(value, running_max) * local.grad_bias[shared]

    def merge(self, totals: Iterator[Tensor], ranks: int) -> ReductionResult:
        """Consumes the sums of all ranks' `summands` from `totals`."""
        reduction, local, value, running_max, shared = self
        whole = reduction.from_total(next(totals), running_max)
        num_pairs = self._with_shared(local.num_pairs.long(), next(totals))
        counts = None if local.counts is None else self._with_shared(local.counts.long(), next(totals))

        # Each rank keeps 1 / world size of the term, but only this rank sends gradient to its references. So
        # that gradient is multiplied by the world size.
        local_factor = ranks * reduction.share(value, whole)
        merged = whole + local_factor * _only_gradient(local.value[shared])
        if needs_grad_bias(reduction):
            assert isinstance(reduction.bias, Tensor) and local.grad_bias is not None
            # Replace the bias's gradient from this rank's references by its gradient from all references.
            grad_bias = reduction.share(running_max, whole) * next(totals)
            correction = grad_bias - local_factor * local.grad_bias[shared].detach()
            merged = merged + correction * _only_gradient(reduction.bias[shared])
        return ReductionResult(
            self._with_shared(local.value, forbid_double_backward(merged)), num_pairs, counts
        )

    def _with_shared(self, field: Tensor, merged: Tensor) -> Tensor:
        return torch.cat([field[: self.shared.start], merged.to(field.dtype)])


def _only_gradient(tensor: Tensor) -> Tensor:
    """Zeros, with the gradient of `tensor`."""
    return tensor - tensor.detach()
