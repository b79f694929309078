"""Applies pml's reducers to the output of `compute_loss`, but stops before they divide by their count."""

from typing import NamedTuple

import torch
from pytorch_metric_learning import reducers
from torch import Tensor

from ...base.autograd import Number
from ...base.chunked import PartialLoss
from ...errors import UnsupportedError
from ..anchor_loss import LossDict
from ..routing.catalog import Loss, TermType, name_of
from ..routing.description import LossDescription
from ..routing.reducers import Reducer, is_constant, reducers_of
from .partial_sums import StatisticKey, SubLossKey, WeightExcessKey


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


def reduce_terms(
    loss: Loss,
    description: LossDescription,
    result: LossDict,
    anchors: Tensor,
    labels: Tensor | None,
    padded: bool = False,
) -> PartialLoss:
    """The sums and counts of `result`. If `padded`, the terms of anchors beyond `anchors` are dropped."""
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
        partial_loss.counts[StatisticKey(name, 0, "losses_size")] = len(elements.terms)
        if per_anchor and elements.references is not None:
            elements = _mean_per_anchor(elements.terms, elements.anchors, elements.references, len(anchors))
        reduced = _reduce(reducer, elements, labels, entry.get("divisor", 0))
        partial_loss.sums |= {key: reduced.total, WeightExcessKey(name): reduced.weight_excess}
        partial_loss.counts[key] = reduced.divisor
        for statistic, count in reduced.statistics.items():
            partial_loss.counts[StatisticKey(name, len(per_anchor), statistic)] = count
    return partial_loss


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
