"""Merges per-anchor reductions across ranks that have the same anchors and different references."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import forbid_double_backward, needs_grad
from .reductions import Reduction
from .score_matrix import ReductionResult


class CrossRankOps(NamedTuple):
    """The collectives of the ranks that share the work of a loss."""

    rank: int
    size: int
    gather: Callable[[Tensor], Tensor]  # (...) -> (size, ...)
    largest: Callable[[Tensor], Tensor]  # elementwise all-reduce with MAX
    total: Callable[[Tensor], Tensor]


def needs_grad_bias(reduction: Reduction) -> bool:
    """Whether the bias is per anchor.

    It then comes from an earlier merge, and needs every rank's gradient.
    """
    return needs_grad(reduction.bias) and reduction.bias.ndim > 0


def merge_across(
    cross_rank: CrossRankOps,
    reductions: Sequence[Reduction],
    results: Sequence[ReductionResult],
    shared: slice,
) -> list[ReductionResult]:
    """Extends the results of the `shared` anchors, which come last, to the references of all ranks.

    Every rank then adds 1 / world size of each shared anchor's term to its loss. Collectives: two
    all-reduces.
    """
    values = torch.stack([result.value.detach()[shared] for result in results]).double()
    maxima = cross_rank.largest(values)
    parts = [LocalReduction(*each) for each in zip(reductions, results, values, maxima, strict=True)]
    summands = torch.stack([field for part in parts for field in _summands(part, shared)])
    totals = iter(cross_rank.total(summands))
    return [_merge(cross_rank.size, part, shared, totals) for part in parts]


class LocalReduction(NamedTuple):
    """A reduction over this rank's references. `value` and `running_max` cover only the shared anchors."""

    reduction: Reduction
    local: ReductionResult
    value: Tensor  # detached
    running_max: Tensor  # the largest value on any rank


def _summands(part: LocalReduction, shared: slice) -> list[Tensor]:
    reduction, local, value, running_max = part
    fields = [reduction.summand(value, running_max), local.num_pairs[shared]]
    if local.counts is not None:
        fields.append(local.counts[shared])
    if needs_grad_bias(reduction):
        assert local.grad_bias is not None
        fields.append(reduction.share(value, running_max) * local.grad_bias[shared])
    return [field.detach() for field in fields]


def _merge(ranks: int, part: LocalReduction, shared: slice, totals: Iterator[Tensor]) -> ReductionResult:
    """Consumes this reduction's all-reduced fields from `totals`, in the order of `_summands`."""
    reduction, local = part.reduction, part.local

    def with_shared(field: Tensor, merged: Tensor) -> Tensor:
        return torch.cat([field[: shared.start], merged.to(field.dtype)])

    whole = reduction.from_total(next(totals), part.running_max)
    num_pairs = with_shared(local.num_pairs.long(), next(totals))
    counts = None if local.counts is None else with_shared(local.counts.long(), next(totals))

    # Each rank keeps 1 / world size of the term, but only this rank sends gradient to its references. So that
    # gradient is multiplied by the world size.
    local_factor = ranks * reduction.share(part.value, whole)
    value = whole + local_factor * _only_gradient(local.value[shared])
    if needs_grad_bias(reduction):
        assert isinstance(reduction.bias, Tensor) and local.grad_bias is not None
        # Replace the bias's gradient from this rank's references by its gradient from all references.
        grad_bias = reduction.share(part.running_max, whole) * next(totals)
        correction = grad_bias - local_factor * local.grad_bias[shared].detach()
        value = value + correction * _only_gradient(reduction.bias[shared])
    return ReductionResult(with_shared(local.value, forbid_double_backward(value)), num_pairs, counts)


def _only_gradient(tensor: Tensor) -> Tensor:
    """Zeros, with the gradient of `tensor`."""
    return tensor - tensor.detach()
