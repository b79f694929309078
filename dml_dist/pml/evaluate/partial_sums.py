"""pml's reducers in two steps: from a loss's terms to a PartialLoss, and from its global sums to the loss.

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

import torch
from pytorch_metric_learning import reducers
from torch import Tensor

from ...base.autograd import Number, forbid_double_backward
from ...base.chunked import PartialLoss, Scalars, at_least_one
from ...base.tuples import Indices
from ...errors import UnsupportedError
from ...fused.masks import PairType
from ...fused.pairs import Direction, FusedTerms
from ..anchor_loss import LossDict
from ..routing.catalog import MINED_COUNTS, Loss, TermType, name_of
from ..routing.description import LossDescription
from ..routing.reducers import Reducer, is_constant, reducers_of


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


class Elements(NamedTuple):
    """A sub-loss's terms, each with the index of its anchor, and of its reference if it belongs to a pair."""

    terms: Tensor
    anchors: Tensor
    references: Tensor | None = None


class ReducerResult(NamedTuple):
    total: Tensor
    divisor: Number
    statistics: dict[str, Number]  # what the reducer would record with collect_stats
    weight_excess: Number = 0  # see WeightExcessKey


def pair_counts(positives: Number, negatives: Number) -> Scalars:
    return {PairType.POSITIVES: positives, PairType.NEGATIVES: negatives}


def mined_counts(indices: Indices) -> Scalars:
    lengths = (len(indices[0]), 0, 0) if len(indices) == 3 else (0, len(indices[0]), len(indices[2]))
    return dict(zip(MINED_COUNTS, lengths, strict=True))


def reduce_terms(
    loss: Loss,
    description: LossDescription,
    result: LossDict,
    anchors: Tensor,
    labels: Tensor | None,
    padded: bool = False,
) -> PartialLoss:
    """The sums and counts of `compute_loss`'s result. If `padded`, terms beyond `anchors` are dropped."""
    if unknown := result.keys() - {"embedding_reg_loss", *description.sub_losses}:
        raise UnsupportedError(
            f"{name_of(loss)} returned {min(unknown)!r}, which is not in its sub_loss_names()"
        )
    partial_loss = PartialLoss()
    for name in filter(result.__contains__, description.sub_losses):
        entry, key = result[name], SubLossKey(name)
        if is_constant(loss, name):
            if isinstance(entry["losses"], Tensor):  # every chunk has it, so its mean counts it once
                partial_loss.add(PartialLoss({key: entry["losses"].sum()}, {key: 1}))
            continue
        elements = _elements(loss, description, name, result, anchors, padded)
        if elements is None:
            continue
        *per_anchor, reducer = reducers_of(loss, name)
        has_terms = isinstance(entry["losses"], Tensor)
        if has_terms and isinstance(reducer, reducers.DivisorReducer) and "divisor" not in entry:
            raise UnsupportedError(f"{name_of(loss)} gives a DivisorReducer no divisor: use another reducer")
        partial_loss.counts[StatisticKey(name, 0, "losses_size")] = len(elements.terms)
        if per_anchor and elements.references is not None:
            elements = _mean_per_anchor(elements.terms, elements.anchors, elements.references, len(anchors))
        reduced = _reduce(reducer, elements, labels, entry.get("divisor", 0))
        partial_loss.sums |= {key: reduced.total, WeightExcessKey(name): reduced.weight_excess}
        partial_loss.counts[key] = reduced.divisor
        for statistic, count in reduced.statistics.items():
            partial_loss.counts[StatisticKey(name, len(per_anchor), statistic)] = count
    return partial_loss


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


def _elements(
    loss: Loss, description: LossDescription, name: str, result: LossDict, anchors: Tensor, padded: bool
) -> Elements | None:
    entry = result[name]
    terms = entry["losses"]
    if not isinstance(terms, Tensor):
        # pml returned zero for this chunk. On the whole batch, a mean over anchors would count them as 0.
        is_over_anchors = description.info.term_type is TermType.ANCHOR or len(reducers_of(loss, name)) > 1
        rows = torch.arange(len(anchors), device=anchors.device)
        return Elements(anchors.new_zeros(len(anchors)), rows) if is_over_anchors else None
    if entry["reduction_type"] == "already_reduced":
        raise UnsupportedError(f"{name_of(loss)} cannot split by anchor: {name!r} is already reduced")
    indices = [entry["indices"]] if isinstance(entry["indices"], Tensor) else entry["indices"][:2]
    if not padded:
        return Elements(terms, *indices)
    is_real = indices[0] < len(anchors)
    return Elements(terms[is_real], *(part[is_real] for part in indices))


def _reduce(reducer: Reducer, elements: Elements, labels: Tensor | None, divisor: Number) -> ReducerResult:
    terms = elements.terms
    statistics: dict[str, Number] = {"losses_size": len(terms)}
    if isinstance(reducer, reducers.DivisorReducer):
        return ReducerResult(terms.sum(), divisor, statistics | {"divisor": divisor})
    if isinstance(reducer, reducers.ThresholdReducer):
        passed = torch.ones_like(terms, dtype=torch.bool)
        if reducer.low is not None:
            passed = terms > reducer.low
            statistics["num_above_low"] = statistics["num_past_filter"] = passed.count_nonzero()
        if reducer.high is not None:
            passed = passed & (terms < reducer.high)
            statistics["num_above_high"] = statistics["num_past_filter"] = passed.count_nonzero()
        return ReducerResult(terms.where(passed, 0).sum(), statistics["num_past_filter"], statistics)
    if isinstance(reducer, reducers.ClassWeightedReducer):
        assert labels is not None
        if not reducer.weights.requires_grad and not isinstance(reducer.weights, torch.nn.Parameter):
            reducer.weights = reducer.weights.to(terms.device)  # once, as in pml
        weights = reducer.weights.to(terms)[labels[elements.anchors]]
        if terms.ndim == 2:
            return ReducerResult(terms.sum(), len(terms), statistics, weight_excess=(weights - 1).sum())
        terms = terms * weights
    return ReducerResult(terms.sum(), terms.numel(), statistics)


def _mean_per_anchor(terms: Tensor, anchors: Tensor, references: Tensor, rows: int) -> Elements:
    """As in pml's PerAnchorReducer, a repeated pair counts once in the value, but each copy gets gradient."""
    columns = int(references.max()) + 1 if len(references) else 0
    zeros = terms.new_zeros(rows, columns)
    sums = zeros.index_put((anchors, references), terms).sum(1)
    pairs = zeros.index_put((anchors, references), terms.new_ones(())).sum(1)
    return Elements(sums / pairs.clamp(min=1), torch.arange(rows, device=terms.device))
