"""The PartialLoss of a pml loss: its keys, and how the loss follows from its global sums.

A reducer such as MeanReducer computes sum / count. Both add up over chunks and ranks, so a PartialLoss holds:

    sums[SubLossKey]         the sum of a sub-loss's terms
    counts[SubLossKey]       what its reducer divides by
    sums[WeightExcessKey]    for a ClassWeightedReducer
    counts[PairType]         the numbers of positive and negative pairs, for pml's ZeroLossRule
    counts[StatisticKey]     what a reducer records with collect_stats
    counts[name]             for each name in MINED_COUNTS: the miner's attribute of that name
"""

from collections.abc import Sequence
from typing import NamedTuple

from pytorch_metric_learning import reducers
from torch import Tensor

from ...base.autograd import Number, forbid_double_backward
from ...base.chunked import PartialLoss, Scalars, at_least_one
from ...base.tuples import Indices
from ...fused.pairs import Direction, FusedTerms
from ...fused.relations import PairType
from ..routing.catalog import MINED_COUNTS
from ..routing.description import LossDescription


class SubLossKey(NamedTuple):
    name: str
    direction: int = 0  # 1 for the second direction of a symmetric loss


class WeightExcessKey(NamedTuple):
    """The sum of (class weight - 1) over a sub-loss's terms, if those have shape (n, 1).

    pml broadcasts such terms against (n,) weights, which gives the mean term times the mean weight.
    """

    name: str


class StatisticKey(NamedTuple):
    name: str  # of the sub-loss
    depth: int  # the reducer's index in `reducers_of`
    statistic: str  # the reducer's attribute


def pair_counts(positives: Number, negatives: Number) -> Scalars:
    return {PairType.POSITIVES: positives, PairType.NEGATIVES: negatives}


def mined_counts(indices: Indices) -> Scalars:
    lengths = (len(indices[0]), 0, 0) if len(indices) == 3 else (0, len(indices[0]), len(indices[2]))
    return dict(zip(MINED_COUNTS, lengths, strict=True))


def reduce_fused_terms(
    terms: FusedTerms, directions: Sequence[Direction], description: LossDescription
) -> PartialLoss:
    """The sums and counts of a fused formula's result."""
    partial_loss = PartialLoss()
    for name, sub_loss in terms.sub_losses.items():
        skips_zeros = description.sub_losses[name] is reducers.AvgNonZeroReducer
        counted = sub_loss.nonzero if skips_zeros else sub_loss.size
        assert counted is not None
        for index, direction in enumerate(directions):
            key = SubLossKey(name, index)
            partial_loss.sums[key] = direction.total(sub_loss.total)
            partial_loss.counts[key] = direction.count(counted)
    return partial_loss


def fill_missing(local: PartialLoss, description: LossDescription, directions: int) -> PartialLoss:
    """`local` with the keys that all ranks add up, in one order. A key that this rank lacks gets 0."""
    keys = _sub_loss_keys(description, directions)
    kinds = description.sub_losses
    weighted = [name for name in kinds if kinds[name] is reducers.ClassWeightedReducer]
    sum_keys = [*keys, *map(WeightExcessKey, weighted)]
    count_keys = [*keys, PairType.POSITIVES, PairType.NEGATIVES, *(MINED_COUNTS if description.miner else ())]
    return PartialLoss(
        {key: local.sums.get(key, 0) for key in sum_keys},
        {key: local.counts.get(key, 0) for key in count_keys},
    )


def finalize_loss(total: PartialLoss, description: LossDescription, directions: int) -> Number:
    """The loss of the global batch, summed over its directions. This does not sync the device."""
    counts = {key: _item_if_on_cpu(count) for key, count in total.counts.items()}
    values = []
    for key in _sub_loss_keys(description, directions):
        excess = total.sums.get(WeightExcessKey(key.name), 0)
        values.append(_divide(description.sub_losses[key.name], total.sums[key], counts[key], excess))
    value = sum(values[1:], values[0])
    zero_rule = description.info.zero_rule
    has_enough_pairs = zero_rule.has_enough_pairs(counts[PairType.POSITIVES], counts[PairType.NEGATIVES])
    return value if has_enough_pairs is True else value * has_enough_pairs


def _sub_loss_keys(description: LossDescription, directions: int) -> list[SubLossKey]:
    return [SubLossKey(name, index) for name in description.sub_losses for index in range(directions)]


def _item_if_on_cpu(count: Number) -> Number:
    return count.item() if isinstance(count, Tensor) and count.is_cpu else count


def _divide(reducer: type, total: Number, count: Number, weight_excess: Number) -> Number:
    """The last step of a reducer."""
    if reducer is reducers.SumReducer:
        return total
    divisor = at_least_one(count)
    if reducer is reducers.ClassWeightedReducer:
        if isinstance(weight_excess, Tensor):  # its second derivative would need the other ranks
            weight_excess = forbid_double_backward(weight_excess)
        total = total * (1 + weight_excess / divisor)
    elif reducer is reducers.DivisorReducer:
        total = total * (count > 0)
    return total / divisor
