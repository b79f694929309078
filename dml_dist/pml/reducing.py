"""pml's reducers as a sum over a count, so that chunks and ranks can be added up."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from pytorch_metric_learning import losses, reducers
from pytorch_metric_learning.reducers.per_anchor_reducer import aggregation_func
from torch import Tensor

from ..base.autograd import Number, first_order, needs_grad
from ..base.checks import Indices
from ..errors import UnsupportedError
from ..objectives.objective import Tally
from .catalog import MINED_COUNTS, Loss, Split, Unit, name_of

if TYPE_CHECKING:
    from .description import Description

ADDITIVE_REDUCERS = (
    reducers.AvgNonZeroReducer,
    reducers.ClassWeightedReducer,
    reducers.DivisorReducer,
    reducers.MeanReducer,
    reducers.SumReducer,
    reducers.ThresholdReducer,
)


def reducers_of(loss: Loss, name: str) -> list[Any]:
    """A sub-loss's reducer, and those inside it if it is a PerAnchorReducer."""
    reducer: Any = loss.reducer
    while type(reducer) is reducers.MultipleReducers:
        by_name = reducer.reducers  # a ModuleDict, which has no get()
        reducer = by_name[name] if name in by_name else reducer.default_reducer  # noqa: SIM401
    chain = [reducer]
    while type(chain[-1]) is reducers.PerAnchorReducer:
        chain.append(chain[-1].reducer)
    return chain


def sub_losses(loss: Loss) -> dict[str, type]:
    """With their innermost reducers. The embedding regularizer is left out: it is an objective of its own."""
    names = [name for name in loss.sub_loss_names() if name != "embedding_reg_loss"]
    return {
        n: reducers.MeanReducer if _is_constant(loss, n) else type(reducers_of(loss, n)[-1]) for n in names
    }


def why_reducer_is_whole(loss: Loss, split: Split) -> str | None:
    for name in loss.sub_loss_names():
        *per_anchor, reducer = reducers_of(loss, name)
        if any(outer.aggregation_func is not aggregation_func for outer in per_anchor):
            return "its PerAnchorReducer has its own aggregation_func"
        if per_anchor and (
            split.unit is Unit.TRIPLET or (split.unit is Unit.POSITIVE and split.column_terms)
        ):
            return "pml's PerAnchorReducer cannot reduce its terms"
        if type(reducer) not in ADDITIVE_REDUCERS:
            return f"its reducer {name_of(reducer)} is not a sum over a count"
    return None


def reduces_per_anchor(loss: Loss) -> bool:
    return any(isinstance(module, reducers.PerAnchorReducer) for module in loss.modules())


def mined_counts(indices: Indices) -> dict[str, Number]:
    lengths = (len(indices[0]), 0, 0) if len(indices) == 3 else (0, len(indices[0]), len(indices[2]))
    return dict(zip(MINED_COUNTS, lengths, strict=True))


def complete(found: Tally, loss: "Description", mirrored: bool, more: Sequence[str]) -> Tally:
    """With the entries that every rank has, in their order, whatever this one has found."""
    names = [name + side for name in loss.sub_losses for side in ("", " mirror")[: 1 + mirrored]]
    weighted = [name for name, kind in loss.sub_losses.items() if kind is reducers.ClassWeightedReducer]
    sums = {name: found.sums.get(name, 0) for name in (*names, *(f"{name} excess" for name in weighted))}
    return Tally(
        sums, {name: found.counts.get(name, 0) for name in (*names, "positives", "negatives", *more)}
    )


def value_of(tally: Tally, loss: "Description", share: float) -> Number:
    """From the tally of the global batch. Counts that are on a device stay there."""
    assert loss.split is not None
    counts: dict[str, Any] = {
        name: count.item() if isinstance(count, Tensor) and count.is_cpu else count
        for name, count in tally.counts.items()
    }
    is_open, value = loss.split.gate.is_open(counts["positives"], counts["negatives"]), None
    for name, total in tally.sums.items():
        kind, count = loss.sub_losses.get(name.removesuffix(" mirror")), counts.get(name)
        if kind is None or count is None:
            continue
        divisor = count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
        divisor = 1 if kind is reducers.SumReducer else divisor
        if kind is reducers.ClassWeightedReducer:
            # On (n, 1) terms, pml broadcasts the weights into the mean term times the mean weight.
            excess: Any = tally.sums[f"{name} excess"]
            total = total * (1 + (first_order(excess) if needs_grad(excess) else excess) / divisor)
        elif kind is reducers.DivisorReducer:
            total = total * (count > 0)
        if isinstance(divisor, Tensor):
            total, divisor = total / divisor, 1
        factor = share / divisor * (1 if isinstance(is_open, Tensor) else is_open)
        total = total if factor == 1 else total * factor
        value = total if value is None else value + total
    assert value is not None
    return value * is_open if isinstance(is_open, Tensor) else value


def tally_terms(
    loss: Loss,
    description: "Description",
    found: dict[str, Any],
    anchors: Tensor,
    labels: Any,
    padded: bool = False,
) -> Tally:
    """Tally what `compute_loss` returned. If `padded`, terms of rows beyond `anchors` are dropped."""
    assert description.split is not None
    tally, rows = Tally(), len(anchors)
    if unknown := found.keys() - {"embedding_reg_loss", *description.sub_losses}:
        raise UnsupportedError(
            f"{name_of(loss)} returned {min(unknown)!r}, which is not in its sub_loss_names()"
        )
    for name in filter(found.__contains__, description.sub_losses):
        entry, chain = found[name], reducers_of(loss, name)
        terms = entry["losses"]
        if not isinstance(terms, Tensor):
            # pml gave up on this chunk. Had it seen the whole batch, these anchors would count as zeros.
            if _is_constant(loss, name) or (description.split.unit is not Unit.ANCHOR and len(chain) == 1):
                continue
            terms, owners, others = anchors.new_zeros(rows), torch.arange(rows, device=anchors.device), []
        elif entry["reduction_type"] == "already_reduced":
            if not _is_constant(loss, name):
                raise UnsupportedError(f"{name_of(loss)} cannot split by anchor: {name!r} is already reduced")
            tally.sums[name], tally.counts[name] = terms.sum(), 1  # the mean of all the parts counts it once
            continue
        else:
            owners, *others = [entry["indices"]] if isinstance(entry["indices"], Tensor) else entry["indices"]
            if padded:
                real = owners < rows
                terms, owners, others = terms[real], owners[real], [other[real] for other in others]
        tally.counts[f"{name} 0 losses_size"] = len(terms)
        if others and len(chain) > 1:
            terms, owners = (
                _mean_per_anchor(terms, owners, others[0], rows),
                torch.arange(rows, device=anchors.device),
            )
        total, count, more = _reduced(chain[-1], terms, owners, labels, entry)
        tally.sums |= {name: total, f"{name} excess": more.pop("excess", 0)}
        tally.counts |= {name: count} | {f"{name} {len(chain) - 1} {stat}": n for stat, n in more.items()}
    return tally


def _is_constant(loss: Loss, name: str) -> bool:
    scalar_beta = isinstance(loss, losses.MarginLoss) and name == "beta_reg_loss" and len(loss.beta) == 1
    return scalar_beta or name == "weight_reg_loss"


def _reduced(
    reducer: Any, terms: Tensor, owners: Tensor, labels: Any, entry: dict[str, Any]
) -> tuple[Tensor, Number, dict[str, Any]]:
    """The sum, the count, and what the reducer would record."""
    more: dict[str, Any] = {"losses_size": len(terms)}
    if isinstance(reducer, reducers.DivisorReducer):
        return terms.sum(), entry["divisor"], more | {"divisor": entry["divisor"]}
    if isinstance(reducer, reducers.ThresholdReducer):
        passed: Any = None
        if reducer.low is not None:
            passed = terms > reducer.low
            more["num_above_low"] = more["num_past_filter"] = passed.count_nonzero()
        if reducer.high is not None:
            passed = terms < reducer.high if passed is None else passed & (terms < reducer.high)
            more["num_above_high"] = more["num_past_filter"] = passed.count_nonzero()
        return terms.where(passed, 0).sum(), more["num_past_filter"], more
    if isinstance(reducer, reducers.ClassWeightedReducer):
        if not reducer.weights.requires_grad and not isinstance(reducer.weights, torch.nn.Parameter):
            reducer.weights = reducer.weights.to(terms.device)  # once, as in pml
        weights = reducer.weights.to(terms)[labels[owners]]
        if terms.ndim == 2:
            return terms.sum(), len(terms), more | {"excess": (weights - 1).sum()}
        terms = terms * weights
    return terms.sum(), terms.numel(), more


def _mean_per_anchor(terms: Tensor, anchors: Tensor, others: Tensor, rows: int) -> Tensor:
    """Through a matrix, as in pml: a repeated pair counts once in the value, but each copy gets gradient."""
    matrix = terms.new_zeros(rows, int(others.max()) + 1 if len(others) else 0)
    present = matrix.index_put((anchors, others), terms.new_ones(()))
    return matrix.index_put((anchors, others), terms).sum(1) / present.sum(1).clamp(min=1)
