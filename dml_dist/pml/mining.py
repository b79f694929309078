"""Running a pml miner so that an anchor's own copy among the references is never a candidate."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import torch
from pytorch_metric_learning import distances, miners
from torch import Tensor, nn

from ..base.checks import Indices, groups, shifted
from ..base.overrides import overriding
from .anchor_function import AnchorFunction
from .catalog import TUPLE_WISE_MINERS, Miner, pml_ancestor
from .comparison import Comparison, concatenated, in_runs, no_tuples
from .own_copy import HidingLabels


def mine(miner: Miner, comparison: Comparison) -> Indices:
    """The miner's tuples for all the anchors of `comparison`, in one call where possible."""
    if len(comparison) == 0 or len(comparison.refs) == 0:
        return no_tuples(comparison.anchors.device)
    square = comparison.labels is comparison.ref_labels
    # pml treats a call differently where only one of the rows and the labels are the same objects.
    if type(miner).mine is miners.MultiSimilarityMiner.mine and square == (
        comparison.refs is comparison.anchors
    ):
        own = None if comparison.own is None else comparison.spread(comparison.own)
        with overriding({(miner, "mine"): partial(_by_masks, miner, own)}):
            return _call(miner, comparison)
    if comparison.own is None or square:
        return _call(miner, comparison)  # there is no own copy, or pml knows that it is the diagonal
    known: Any = pml_ancestor(miner)
    if known not in _HIDE_OWN_COPY or type(miner).mine is not known.mine:
        indices = _mine_with_hiding_labels(miner, comparison) or _mine_one_by_one(miner, comparison)
        miner.output_assertion(indices)
        return indices
    hiding = _HIDE_OWN_COPY[known](miner, comparison.spread(comparison.own))
    with overriding({(miner, name): value for name, value in hiding.items()}):
        indices = comparison.without_own(_call(miner, comparison))
    miner.output_assertion(indices)
    return indices


def mine_in_chunks(miner: Miner, comparison: Comparison) -> Indices:
    """The same as `mine`, in bounded memory, for a row-wise miner."""
    mined = [shifted(mine(miner, chunk), start) for start, chunk in chunks(comparison, miner)]
    indices = concatenated(mined) if mined else no_tuples(comparison.anchors.device)
    miner.output_assertion(indices)  # sets num_triplets and its kin, which training loops print
    return indices


def chunks(comparison: Comparison, *workers: nn.Module | None) -> Iterator[tuple[int, Comparison]]:
    """Consecutive anchors, few enough that no loss or miner in `workers` exceeds the cell budget."""
    cells = len(comparison.refs) * max(_cells_per_pair(worker, comparison.refs) for worker in workers)
    # Given tuples are listed already, and masks take far less room than lists: fewer chunks serve for those.
    roomy = isinstance(workers[0], AnchorFunction) or (
        comparison.indices is not None and not comparison.queue
    )
    step = max(1, comparison.cell_budget * (4 if roomy else 1) // max(cells, 1))
    if step >= len(comparison):
        yield from [(0, comparison)] * (len(comparison) > 0)
        return
    given, plain = comparison.indices, replace(comparison, indices=None)
    runs = repeat(None) if given is None else in_runs(given, step, len(comparison))
    for start, indices in zip(range(0, len(comparison), step), runs, strict=False):
        yield start, replace(plain.part(start, start + step), indices=indices)


def _cells_per_pair(worker: nn.Module | None, refs: Tensor) -> int:
    (references, width), distance = refs.shape, getattr(worker, "distance", None)
    if isinstance(worker, miners.AngularMiner):
        return references
    if isinstance(worker, miners.TripletMarginMiner):
        return references // 16 + 1  # pml's anchors x references x references mask takes a byte a cell
    # CUDA's cdist, where it is no matrix product, holds every pair's difference in backward.
    direct = isinstance(distance, distances.LpDistance) and distance.p != 2 and not refs.is_cpu
    return width if direct or isinstance(distance, distances.SNRDistance) else 1


def _call(miner: Miner, c: Comparison) -> Indices:
    mined = miner(c.anchors, c.labels, c.refs, c.ref_labels)
    return tuple(part.to(c.anchors.device) for part in mined)


def _mine_with_hiding_labels(miner: Miner, comparison: Comparison) -> Indices | None:
    """For a miner whose insides are unknown. None unless it is seen to have left the own copies out."""
    own = comparison.spread(comparison.own)
    labels = HidingLabels(comparison.ref_labels, own)
    try:
        indices = _call(miner, replace(comparison, ref_labels=labels))
    except (AttributeError, IndexError, TypeError):  # if the error is its own, the next way raises it again
        return None
    chosen = [(own[anchors] == part).any() for anchors, *others in groups(indices) for part in others]
    return indices if labels.was_understood and not torch.stack(chosen).any() else None


def _mine_one_by_one(miner: Miner, comparison: Comparison) -> Indices:
    """One call for each anchor, without its own copy."""
    assert comparison.own is not None and comparison.ref_labels is not None
    mined = []
    for row, own in enumerate(comparison.spread(comparison.own).tolist()):
        single = replace(comparison.part(row, row + 1))
        slots = torch.arange(len(comparison.refs) - 1, device=comparison.refs.device)
        slots[own:] += 1
        single.refs, single.ref_labels, single.own = single.refs[slots], comparison.ref_labels[slots], None
        found = groups(mine(miner, single))
        mined.append(tuple(part for a, *others in found for part in (a + row, *(slots[o] for o in others))))
    return concatenated(mined)


def _by_masks(
    miner: Miner, own: Any, anchors: Tensor, labels: Tensor, refs: Tensor, ref_labels: Tensor
) -> Indices:
    """What MultiSimilarityMiner selects, without its two sorts of the whole matrix, and without `own`."""
    matrix, same = miner.distance(anchors, refs), labels[:, None] == ref_labels
    scores = matrix if miner.distance.is_inverted else -matrix
    positive = same if own is None else same.scatter(1, own[:, None], False)
    hardest_positive = scores.where(positive, torch.inf).amin(1, keepdim=True)
    hardest_negative = scores.masked_fill(same, -torch.inf).amax(1, keepdim=True)
    a1, p = torch.where(positive & (scores - miner.epsilon < hardest_negative))
    order = matrix[a1, p].argsort()  # pml's order, since NPairsLoss takes the first pair of each class
    a1, by_anchor = a1[order].sort(stable=True)
    a2, n = torch.where(~same & (scores + miner.epsilon > hardest_positive))
    return a1, p[order[by_anchor]], a2.contiguous(), n.contiguous()


def _in_easy_hard(miner: Miner, own: Tensor) -> dict[str, object]:
    choose = miner.get_positives

    def get_positives(matrix: Tensor, a: Tensor, p: Tensor, *thresholds: Tensor) -> Any:
        keep = own[a] != p
        return choose(matrix, a[keep], p[keep], *thresholds)

    return {"get_positives": get_positives}


def _in_hdc(miner: Miner, own: Tensor) -> dict[str, object]:
    list_pairs = miner.set_idx

    def set_idx(labels: Tensor, ref_labels: Tensor) -> None:
        list_pairs(labels, ref_labels)
        keep = own[miner.a1] != miner.p
        miner.a1, miner.p = miner.a1[keep], miner.p[keep]

    return {"set_idx": set_idx}


def _in_histogram(miner: Miner, own: Tensor) -> dict[str, object]:
    draw = miner.get_uniformly_distributed_pairs

    def get_pairs(values: Tensor, a: Tensor, others: Tensor, count: int) -> Any:
        keep = own[a] != others
        return draw(values[keep], a[keep], others[keep], count) if keep.any() else (a[keep], others[keep])

    return {"get_uniformly_distributed_pairs": get_pairs}


def _afterwards(miner: Miner, own: Tensor) -> dict[str, object]:
    """Nothing to hide: dropping a tuple leaves the choice of the others as it would have been."""
    return {}


_HIDE_OWN_COPY: dict[type, Callable[[Any, Tensor], dict[str, object]]] = {
    **dict.fromkeys(TUPLE_WISE_MINERS, _afterwards),
    miners.DistanceWeightedMiner: _afterwards,
    miners.EmbeddingsAlreadyPackagedAsTriplets: _afterwards,
    miners.BatchEasyHardMiner: _in_easy_hard,
    miners.BatchHardMiner: _in_easy_hard,
    miners.HDCMiner: _in_hdc,
    miners.UniformHistogramMiner: _in_histogram,
}
