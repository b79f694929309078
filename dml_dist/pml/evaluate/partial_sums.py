"""pml's reducers as a sum over a count: from a loss's terms to a tally, and from that to the value."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from pytorch_metric_learning import reducers
from torch import Tensor

from ...base.autograd import Number, forbid_double_backward
from ...base.partial_loss import PartialLoss
from ...base.tuples import Indices
from ...errors import UnsupportedError
from ...fused.pairs import Direction, FusedTerms
from ..anchor_loss import LossDict
from ..routing.catalog import MINED_COUNTS, Loss, TermType, name_of
from ..routing.description import LossDescription
from ..routing.reducers import Reducer, is_constant, reducers_of

# A tally has a sum and a count under the name of each sub-loss, followed by one of these for each direction.
DIRECTIONS = ("", " mirror")


class Elements(NamedTuple):
    """A sub-loss's terms, each with the row of its anchor, and with its reference if it belongs to a pair."""

    terms: Tensor
    anchors: Tensor
    references: Tensor | None = None


class ReducerResult(NamedTuple):
    """What a reducer makes of some elements."""

    total: Tensor
    divisor: Number
    statistics: dict[str, Number]  # what it would record with collect_stats
    excess: Number = 0  # see `_finalize_sub_loss`


def statistic_key(sub_loss: str, depth: int, statistic: str) -> str:
    """The count that holds a statistic of the reducer at `depth` in `reducers_of`."""
    return f"{sub_loss} {depth} {statistic}"


def mined_counts(indices: Indices) -> dict[str, Number]:
    lengths = (len(indices[0]), 0, 0) if len(indices) == 3 else (0, len(indices[0]), len(indices[2]))
    return dict(zip(MINED_COUNTS, lengths, strict=True))


def reduce_fused_terms(
    outcome: FusedTerms, directions: Sequence[Direction], description: LossDescription
) -> PartialLoss:
    """Of a fused formula."""
    partial_loss = PartialLoss()
    for name, sub_loss in outcome.sub_losses.items():
        skips_zeros = description.sub_losses[name] is reducers.AvgNonZeroReducer
        counted = sub_loss.nonzero if skips_zeros else sub_loss.size
        assert counted is not None
        for direction, suffix in zip(directions, DIRECTIONS, strict=False):
            partial_loss.sums[name + suffix] = direction.total(sub_loss.total)
            partial_loss.counts[name + suffix] = direction.count(counted)
    return partial_loss


def reduce_terms(
    loss: Loss,
    description: LossDescription,
    result: LossDict,
    anchors: Tensor,
    labels: Tensor | None,
    padded: bool = False,
) -> PartialLoss:
    """Of what `compute_loss` returned. If `padded`, the terms of rows beyond `anchors` are dropped."""
    if unknown := result.keys() - {"embedding_reg_loss", *description.sub_losses}:
        raise UnsupportedError(
            f"{name_of(loss)} returned {min(unknown)!r}, which is not in its sub_loss_names()"
        )
    partial_loss = PartialLoss()
    for name in filter(result.__contains__, description.sub_losses):
        entry = result[name]
        if is_constant(loss, name):
            if isinstance(entry["losses"], Tensor):  # the mean over all the chunks counts it once
                partial_loss.add(PartialLoss({name: entry["losses"].sum()}, {name: 1}))
            continue
        elements = _elements(loss, description, name, result, anchors, padded)
        if elements is None:
            continue
        *per_anchor, reducer = reducers_of(loss, name)
        partial_loss.counts[statistic_key(name, 0, "losses_size")] = len(elements.terms)
        if per_anchor and elements.references is not None:
            elements = _mean_per_anchor(elements.terms, elements.anchors, elements.references, len(anchors))
        reduced = _reduce(reducer, elements, labels, entry.get("divisor", 0))
        partial_loss.sums |= {name: reduced.total, f"{name} excess": reduced.excess}
        partial_loss.counts[name] = reduced.divisor
        for statistic, count in reduced.statistics.items():
            partial_loss.counts[statistic_key(name, len(per_anchor), statistic)] = count
    return partial_loss


def fill_missing(result: PartialLoss, description: LossDescription, directions: int) -> PartialLoss:
    """With exactly the entries that every rank has, in their order, whatever this one has found."""
    names = [name + suffix for name in description.sub_losses for suffix in DIRECTIONS[:directions]]
    counted = [*names, "positives", "negatives", *(MINED_COUNTS if description.miner else ())]
    for name, kind in description.sub_losses.items():
        if kind is reducers.ClassWeightedReducer:
            names.append(f"{name} excess")
    sums = {name: result.sums.get(name, 0) for name in names}
    counts = {name: result.counts.get(name, 0) for name in counted}
    return PartialLoss(sums, counts)


def finalize_loss(partial_loss: PartialLoss, description: LossDescription, directions: int) -> Number:
    """The loss of the global batch, summed over its directions. Counts on a GPU stay there."""
    counts = {name: _on_host_if_free(count) for name, count in partial_loss.counts.items()}
    values = []
    for name, kind in description.sub_losses.items():
        excess = partial_loss.sums.get(f"{name} excess", 0)
        for suffix in DIRECTIONS[:directions]:
            values.append(
                _finalize_sub_loss(kind, partial_loss.sums[name + suffix], counts[name + suffix], excess)
            )
    value = sum(values[1:], values[0])
    has_enough_pairs = description.info.zero_rule.has_enough_pairs(counts["positives"], counts["negatives"])
    return value if has_enough_pairs is True else value * has_enough_pairs


def _on_host_if_free(count: Number) -> Number:
    return count.item() if isinstance(count, Tensor) and count.is_cpu else count


def _finalize_sub_loss(kind: type, total: Number, count: Number, excess: Number) -> Number:
    if kind is reducers.SumReducer:
        return total
    divisor = count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
    if kind is reducers.ClassWeightedReducer:
        # On (n, 1) terms, pml broadcasts the weights, which gives the mean term times the mean weight.
        # `excess` is the sum of the weights less 1. Each rank knows only its own part's derivative.
        excess = forbid_double_backward(excess) if isinstance(excess, Tensor) else excess
        total = total * (1 + excess / divisor)
    elif kind is reducers.DivisorReducer:
        total = total * (count > 0)
    return total / divisor


def _elements(
    loss: Loss, description: LossDescription, name: str, result: LossDict, anchors: Tensor, padded: bool
) -> Elements | None:
    entry = result[name]
    terms = entry["losses"]
    if not isinstance(terms, Tensor):
        # pml gave up on this chunk. Had it seen the whole batch, a mean over anchors would count these as 0.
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
            return ReducerResult(terms.sum(), len(terms), statistics, excess=(weights - 1).sum())
        terms = terms * weights
    return ReducerResult(terms.sum(), terms.numel(), statistics)


def _mean_per_anchor(terms: Tensor, anchors: Tensor, references: Tensor, rows: int) -> Elements:
    """Through a matrix, as in pml: a repeated pair counts once in the value, but each copy gets gradient."""
    columns = int(references.max()) + 1 if len(references) else 0
    zeros = terms.new_zeros(rows, columns)
    sums = zeros.index_put((anchors, references), terms).sum(1)
    pairs = zeros.index_put((anchors, references), terms.new_ones(())).sum(1)
    return Elements(sums / pairs.clamp(min=1), torch.arange(rows, device=terms.device))
