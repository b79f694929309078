"""Which pml losses and miners have a fused form, and running it."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from pytorch_metric_learning import distances, losses, miners, reducers
from torch import Tensor

from ..eager import GradientSums, needs_grad
from ..fused import blockwise
from ..fused import miners as fused_miners
from ..fused.classes import Classes, sort_by_class
from ..fused.grid import Grid, spans
from ..fused.losses.circle import circle
from ..fused.losses.contrastive import contrastive
from ..fused.losses.multi_similarity import multi_similarity
from ..fused.losses.ntxent import ntxent
from ..fused.losses.supcon import supcon
from ..fused.losses.triplet import triplet_margin
from ..fused.metric import Metric
from ..fused.pairs import Number, Outcome, Pairs, Terms
from ..fused.sweep import Backend
from ..inputs import Indices
from .catalog import Loss, Miner, name_of, samples_triplets
from .comparison import Comparison
from .reducing import Share, Tally, reducer_of, sub_losses

TRITON_MAX_WIDTH = 2048
MIN_KEPT_ROWS = 128  # with fewer, adding up each block's gradient of the references costs more than is saved


@dataclass(frozen=True)
class Fused:
    function: Callable[..., Outcome]
    arguments: tuple[str, ...]  # the attributes of the loss that it takes, in order
    counts_nonzero: bool = True  # whether it can serve AvgNonZeroReducer
    takes_tensors: bool = True  # whether its arguments may be learnable
    on_triton: bool = True


FUSED: dict[type, Fused] = {
    losses.NTXentLoss: Fused(ntxent, ("temperature",), counts_nonzero=False),
    losses.SupConLoss: Fused(supcon, ("temperature",)),
    losses.ContrastiveLoss: Fused(contrastive, ("pos_margin", "neg_margin")),
    losses.MultiSimilarityLoss: Fused(multi_similarity, ("alpha", "beta", "base"), counts_nonzero=False),
    losses.CircleLoss: Fused(circle, ("gamma", "op", "on", "delta_p", "delta_n"), takes_tensors=False),
    losses.TripletMarginLoss: Fused(triplet_margin, ("margin",), on_triton=False),
}
FUSED_MINERS = (miners.MultiSimilarityMiner, miners.PairMarginMiner, miners.BatchHardMiner)


def metric_of(distance: Any) -> Metric | None:
    if distance.p != 2:
        return None
    if type(distance) in (distances.CosineSimilarity, distances.DotProductSimilarity) and distance.power == 1:
        return Metric(distance.normalize_embeddings)
    if type(distance) is distances.LpDistance and distance.power in (1, 2):
        return Metric(distance.normalize_embeddings, int(distance.power))
    return None


def why_not_fused(loss: Loss, miner: Miner) -> str | None:
    fused = FUSED.get(type(loss))
    if fused is None:
        return f"only {', '.join(kind.__name__ for kind in FUSED)} are fused, and no subclass of them"
    if getattr(loss, "swap", False) or getattr(loss, "smooth_loss", False) or samples_triplets(loss):
        return "swap, smooth_loss and triplets_per_anchor are not fused"
    if miner is not None and type(miner) not in FUSED_MINERS:
        return f"the miner {name_of(miner)} is not fused"
    if getattr(miner, "allowed_pos_range", None) or getattr(miner, "allowed_neg_range", None):
        return "a miner's allowed ranges are not fused"
    for owner in (loss, miner) if miner is not None else (loss,):
        if metric_of(owner.distance) is None:
            return f"the distance of {name_of(owner)} is not cosine, a dot product, or L2 with power 1 or 2"
    counted = (
        reducers.MeanReducer,
        reducers.SumReducer,
        *[reducers.AvgNonZeroReducer] * fused.counts_nonzero,
    )
    for reducer in (reducer_of(loss, name) for name in sub_losses(loss)):
        if type(reducer) not in counted:
            return f"it is not fused with {name_of(reducer)}"
    for name in fused.arguments:
        value = getattr(loss, name)
        if isinstance(value, Tensor) and (value.numel() != 1 or not fused.takes_tensors):
            return f"it is not fused with a tensor of shape {tuple(value.shape)} as {name}"
    return None


def why_not_triton(loss: Loss, miner: Miner) -> str | None:
    if not FUSED[type(loss)].on_triton:
        return "it has no Triton kernel"
    return None if miner is None else "the Triton kernels do not mine"


def why_triton_cannot_run(rows: Tensor | None, dtype: torch.dtype | None) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if rows is None:
        return None
    if dtype == torch.float64:
        return "the kernels take float32, bfloat16 and float16, not float64"
    if rows.shape[-1] > TRITON_MAX_WIDTH:
        return f"the kernels take a width up to {TRITON_MAX_WIDTH}, not {rows.shape[-1]}"
    if not rows.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        return (
            f"the embeddings are on {rows.device.type}, not on a CUDA device (and TRITON_INTERPRET is not 1)"
        )
    return None


def load_backend(name: str, operands: torch.dtype) -> Backend:
    """`operands` is the dtype of the user's embeddings, in which a kernel may multiply."""
    if name != "triton":
        return blockwise
    return importlib.import_module("dml_dist.fused.triton_backend").TritonBackend(operands)


def as_number(value: Number, like: Tensor) -> Number:
    return value.reshape(()).to(like) if isinstance(value, Tensor) else float(value)


def tally_fused(loss: Loss, miner: Miner, comparison: Comparison, backend: Backend) -> Share:
    order, classes = sort_by_class(*_labels(comparison))
    grid = _grid(loss.distance, comparison, order, classes)
    if miner is not None:
        with torch.no_grad():
            judge = _grid(miner.distance, comparison, order, classes)
            if isinstance(miner, miners.MultiSimilarityMiner):
                grid.band = fused_miners.multi_similarity(judge, miner.epsilon)
            else:
                grid.band = fused_miners.pair_margin(judge, miner.pos_margin, miner.neg_margin)
    fused, share = FUSED[type(loss)], Share()
    arguments = [as_number(getattr(loss, name), grid.anchors) for name in fused.arguments]

    def tally(part: Grid, values: list[Number]) -> dict[str, Tally]:
        outcome = fused.function(Pairs(part, backend), *values)
        share.positives += outcome.positives
        share.negatives += outcome.negatives
        return {name: _as_tally(loss, name, terms) for name, terms in outcome.terms.items()}

    if backend is blockwise and needs_grad(grid.refs) and MIN_KEPT_ROWS <= grid.kept_rows < len(comparison):
        # A block of anchors whose tiles can be kept gets its gradients now: three matrix products, not four.
        sums = GradientSums([grid.anchors, grid.refs, *arguments])
        grid.anchors, grid.refs, *leaves = sums.leaves
        blocks = spans(0, len(comparison), grid.kept_rows)
        share.add_without_graphs((tally(grid.part(rows), leaves) for rows in blocks), sums)
    else:
        share.add(tally(grid, arguments))
    return share


def _as_tally(loss: Loss, name: str, terms: Terms) -> Tally:
    count = terms.nonzero if type(reducer_of(loss, name)) is reducers.AvgNonZeroReducer else terms.count
    assert count is not None
    return Tally(terms.total, count)


def mine_batch_hard(miner: Miner, comparison: Comparison) -> tuple[Comparison, Indices]:
    """The triplets, against only the references that they use: few enough for the loss's own code."""
    order, classes = sort_by_class(*_labels(comparison))
    with torch.no_grad():
        anchors, positives, negatives = fused_miners.batch_hard(
            _grid(miner.distance, comparison, order, classes)
        )
    # One reference more keeps the set from being empty.
    used, places = torch.cat([positives, negatives, positives.new_zeros(1)]).unique(return_inverse=True)
    assert comparison.ref_labels is not None
    few = replace(comparison, refs=comparison.refs[used], ref_labels=comparison.ref_labels[used], own=None)
    return few, (order[anchors], places[: len(anchors)], places[len(anchors) : -1])


def _labels(comparison: Comparison) -> tuple[Tensor, Tensor, Tensor | None]:
    assert comparison.labels is not None and comparison.ref_labels is not None
    return comparison.labels, comparison.ref_labels, comparison.own


def _grid(distance: Any, comparison: Comparison, order: Tensor, classes: Classes) -> Grid:
    metric = metric_of(distance)
    assert metric is not None
    anchors, refs, queue = comparison.anchors.index_select(0, order), comparison.refs, comparison.queue
    grid = Grid(metric.prepare(anchors), refs if queue else metric.prepare(refs), metric, queue, classes)
    if metric.normalized:
        grid.unnormalized = anchors, refs
    return grid
