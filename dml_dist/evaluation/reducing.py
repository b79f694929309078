"""pml's reducers as a sum over a count, so that chunks and ranks can be added up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from pytorch_metric_learning import losses, reducers
from pytorch_metric_learning.reducers.per_anchor_reducer import aggregation_func
from torch import Tensor

from ..eager import GradientSums
from ..errors import UnsupportedError
from .catalog import Loss, Split, Unit, name_of

Count = Tensor | float
ADDITIVE_REDUCERS = (
    reducers.AvgNonZeroReducer,
    reducers.ClassWeightedReducer,
    reducers.DivisorReducer,
    reducers.MeanReducer,
    reducers.SumReducer,
    reducers.ThresholdReducer,
)


@dataclass
class Tally:
    """Part of one sub-loss. Summed over all parts, its value is total / count * (1 + excess / count).

    `excess` reproduces ClassWeightedReducer on (n, 1) terms, which pml broadcasts into the mean term
    times the mean weight.
    """

    total: Tensor
    count: Count
    excess: Count = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.total + other.total, self.count + other.count, self.excess + other.excess)


@dataclass
class Share:
    """What some of the anchors add to a loss."""

    tallies: dict[str, Tally] = field(default_factory=dict)
    positives: Count = 0
    negatives: Count = 0

    def add(self, tallies: dict[str, Tally]) -> None:
        for name, tally in tallies.items():
            self.tallies[name] = self.tallies[name] + tally if name in self.tallies else tally

    def add_without_graphs(self, parts: Iterable[dict[str, Tally]], sums: GradientSums) -> None:
        """Sub-losses keep their own gradients, because their global counts are not yet known."""
        for part in parts:
            for name, tally in part.items():
                tally.total = sums.absorb(name, tally.total)
            self.add(part)
        for name, tally in self.tallies.items():
            tally.total = sums.attach(name, tally.total)

    def numbers(self, names: Sequence[str]) -> list[Count]:
        numbers = [self.positives, self.negatives]
        for tally in map(self.tallies.get, names):
            numbers += [0, 0, 0] if tally is None else [tally.total, tally.count, tally.excess]
        return numbers


def sub_losses(loss: Loss) -> list[str]:
    """The embedding regularizer is left out: it may couple rows, so it is evaluated on all of them."""
    return [name for name in loss.sub_loss_names() if name != "embedding_reg_loss"]


def reducer_of(loss: Loss, name: str) -> Any:
    reducer: Any = loss.reducer
    while type(reducer) is reducers.MultipleReducers:
        by_name = reducer.reducers  # a ModuleDict, which has no get()
        reducer = by_name[name] if name in by_name else reducer.default_reducer  # noqa: SIM401
    return reducer


def why_reducer_is_whole(loss: Loss, split: Split) -> str | None:
    for name in loss.sub_loss_names():
        reducer = reducer_of(loss, name)
        while type(reducer) is reducers.PerAnchorReducer:
            if reducer.aggregation_func is not aggregation_func:
                return "its PerAnchorReducer has its own aggregation_func"
            if split.unit is Unit.TRIPLET or (split.unit is Unit.POSITIVE and split.column_terms):
                return "pml's PerAnchorReducer cannot reduce its terms"
            reducer = reducer.reducer
        if type(reducer) not in ADDITIVE_REDUCERS:
            return f"its reducer {name_of(reducer)} is not a sum over a count"
    return None


def reduces_per_anchor(loss: Loss) -> bool:
    return any(isinstance(module, reducers.PerAnchorReducer) for module in loss.modules())


def reduce_globally(
    loss: Loss, split: Split, names: Sequence[str], numbers: Sequence[float]
) -> tuple[float, dict[str, float]]:
    """From `Share.numbers` summed over all ranks: the loss, and the factor of each sub-loss's total."""
    if split.gate.is_closed(numbers[0], numbers[1]):
        return 0.0, {}
    value, factors = 0.0, {}
    for place, name in enumerate(names):
        total, count, excess = numbers[2 + 3 * place : 5 + 3 * place]
        reducer = reducer_of(loss, name)
        while type(reducer) is reducers.PerAnchorReducer:
            reducer = reducer.reducer
        if count:
            summed = type(reducer) is reducers.SumReducer and not _is_constant(loss, name)
            factors[name] = 1.0 if summed else (1 + excess / count) / count
            value += total * factors[name]
    return value, factors


def tally_terms(
    loss: Loss, split: Split, loss_dict: dict[str, Any], anchors: Tensor, labels: Tensor | None
) -> dict[str, Tally]:
    """Tally what `compute_loss` returned. Terms of rows beyond `anchors` are padding, and are dropped."""
    tallies = {}
    for name in loss_dict.keys() - {"embedding_reg_loss", *sub_losses(loss)}:
        raise UnsupportedError(f"{name_of(loss)} returned {name!r}, which is not in its sub_loss_names()")
    for name in filter(loss_dict.__contains__, sub_losses(loss)):
        entry, reducer = loss_dict[name], reducer_of(loss, name)
        terms, rows = entry["losses"], len(anchors)
        if not isinstance(terms, Tensor):
            # pml gave up on this chunk. Had it seen the whole batch, these anchors would count as zeros.
            per_anchor = split.unit is Unit.ANCHOR or type(reducer) is reducers.PerAnchorReducer
            if per_anchor and not _is_constant(loss, name):
                owners = torch.arange(rows, device=anchors.device)
                tallies[name] = _tally(reducer, anchors.new_zeros(rows), owners, labels, entry)
        elif entry["reduction_type"] == "already_reduced":
            if not _is_constant(loss, name):
                raise UnsupportedError(f"{name_of(loss)} cannot split by anchor: {name!r} is already reduced")
            tallies[name] = Tally(terms.sum(), 1)  # every part reports it, and their mean counts it once
        else:
            indices = entry["indices"]
            owners, *others = [indices] if isinstance(indices, Tensor) else indices
            if len(owners) and owners.max() >= rows:
                real = owners < rows
                terms, owners, others = terms[real], owners[real], [other[real] for other in others]
            if others and type(reducer) is reducers.PerAnchorReducer:
                terms = _mean_per_anchor(terms, owners, others[0], rows)
                owners = torch.arange(rows, device=anchors.device)
            tallies[name] = _tally(reducer, terms, owners, labels, entry)
    return tallies


def _is_constant(loss: Loss, name: str) -> bool:
    scalar_beta = isinstance(loss, losses.MarginLoss) and name == "beta_reg_loss" and len(loss.beta) == 1
    return scalar_beta or name == "weight_reg_loss"


def _tally(reducer: Any, terms: Tensor, owners: Tensor, labels: Any, entry: dict[str, Any]) -> Tally:
    if type(reducer) is reducers.PerAnchorReducer:
        return _tally(reducer.reducer, terms, owners, labels, entry)
    if isinstance(reducer, reducers.ThresholdReducer):
        terms = terms if reducer.low is None else terms[terms > reducer.low]
        terms = terms if reducer.high is None else terms[terms < reducer.high]
    elif isinstance(reducer, reducers.DivisorReducer):
        return Tally(terms.sum(), entry["divisor"])
    elif isinstance(reducer, reducers.ClassWeightedReducer):
        weights = reducer.weights.to(terms)[labels[owners]]
        if terms.ndim == 2:
            return Tally(terms.sum(), len(terms), (weights - 1).sum())
        terms = terms * weights
    return Tally(terms.sum(), terms.numel())


def _mean_per_anchor(terms: Tensor, anchors: Tensor, others: Tensor, rows: int) -> Tensor:
    """Through a matrix, as in pml: a repeated pair counts once in the value, but each copy gets gradient."""
    matrix = terms.new_zeros(rows, int(others.max()) + 1 if len(others) else 0)
    present = matrix.index_put((anchors, others), terms.new_ones(()))
    return matrix.index_put((anchors, others), terms).sum(1) / present.sum(1).clamp(min=1)
