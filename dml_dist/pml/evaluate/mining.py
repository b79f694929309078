"""Running a pml miner so that an anchor's own copy among the references is never a candidate."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from pytorch_metric_learning import miners
from torch import Tensor

from ...base.modules import override_attributes, uses_method
from ...base.tuples import Indices, aligned_groups, concatenate_tuples, no_tuples, renumber, shift_anchors
from ..routing.catalog import MINERS, Miner, pml_ancestor
from .comparison import Comparison, split_into_chunks
from .masking_labels import MaskingLabels


def mine(miner: Miner, comparison: Comparison) -> Indices:
    """The miner's tuples for all the anchors of `comparison`, in one call where possible."""
    if comparison.is_empty:
        return no_tuples(comparison.anchors.device)
    same_rows, same_labels = comparison.same_rows, comparison.same_labels
    # Where only one of the two is the same object, pml's own code must decide.
    if uses_method(miner, miners.MultiSimilarityMiner.mine) and same_labels == same_rows:
        with override_attributes({(miner, "mine"): partial(_by_masks, miner, comparison.self_index)}):
            return _call(miner, comparison)
    if comparison.self_index is None or same_labels:
        return _call(miner, comparison)  # there is no own copy, or pml leaves out the diagonal itself
    indices = _mine_without(comparison.self_index, miner, comparison)
    miner.output_assertion(indices)
    return indices


def mine_in_chunks(miner: Miner, comparison: Comparison) -> Indices:
    """The same as `mine`, in bounded memory, for a row-wise miner."""
    mined = [
        shift_anchors(mine(miner, comparison.part(chunk.rows)), chunk.rows.start)
        for chunk in split_into_chunks(comparison, miner)
    ]
    indices = concatenate_tuples(mined) if mined else no_tuples(comparison.anchors.device)
    miner.output_assertion(indices)  # sets num_triplets and the pair counts, which training loops print
    return indices


def _call(miner: Miner, comparison: Comparison) -> Indices:
    mined = miner(*comparison.pml_arguments())
    return tuple(part.to(comparison.anchors.device) for part in mined)


def _mine_without(self_index: Tensor, miner: Miner, comparison: Comparison) -> Indices:
    known: Miner = pml_ancestor(miner)
    if known not in MINERS or not uses_method(miner, known.mine) or MINERS[known].selects_in == "mine":
        indices = _mine_with_masking_labels(self_index, miner, comparison)
        return indices or _mine_one_by_one(self_index, miner, comparison)
    name = MINERS[known].selects_in
    overrides = {} if name is None else {(miner, name): _without_self_pairs(miner, name, self_index)}
    with override_attributes(overrides):
        return comparison.drop_self_pairs(_call(miner, comparison))


def _without_self_pairs(miner: Miner, name: str, self_index: Tensor) -> Callable[..., object]:
    """A replacement for the miner's method `name` that drops each anchor's pair with its own copy."""
    method = getattr(miner, name)

    def get_positives(matrix: Tensor, a: Tensor, p: Tensor, *thresholds: Tensor) -> object:
        keep = self_index[a] != p
        return method(matrix, a[keep], p[keep], *thresholds)

    def set_idx(labels: Tensor, ref_labels: Tensor) -> None:
        method(labels, ref_labels)
        keep = self_index[miner.a1] != miner.p
        miner.a1, miner.p = miner.a1[keep], miner.p[keep]

    def draw_pairs(values: Tensor, a: Tensor, others: Tensor, count: int) -> object:
        keep = self_index[a] != others
        return method(values[keep], a[keep], others[keep], count) if keep.any() else (a[keep], others[keep])

    overrides: dict[str, Callable[..., object]] = {"get_positives": get_positives, "set_idx": set_idx}
    return overrides.get(name, draw_pairs)


def _mine_with_masking_labels(self_index: Tensor, miner: Miner, comparison: Comparison) -> Indices | None:
    """For a user's miner. Returns None unless the miner provably left the own copies out."""
    assert comparison.ref_labels is not None
    labels = MaskingLabels(comparison.ref_labels, self_index)
    try:
        indices = _call(miner, replace(comparison, ref_labels=labels))  # type: ignore[arg-type]
    # If the miner itself is at fault, the fallback raises again.
    except (AttributeError, IndexError, TypeError):
        return None
    groups = aligned_groups(indices)
    chose_itself = [(self_index[anchors] == part).any() for anchors, *others in groups for part in others]
    return indices if labels.was_understood and not torch.stack(chose_itself).any() else None


def _mine_one_by_one(self_index: Tensor, miner: Miner, comparison: Comparison) -> Indices:
    """One call for each anchor, without its own copy."""
    assert comparison.ref_labels is not None
    mined = []
    for row, self_slot in enumerate(self_index.tolist()):
        slots = torch.arange(len(comparison.refs) - 1, device=self_index.device)
        slots[self_slot:] += 1
        single = comparison.part(slice(row, row + 1))
        single.refs, single.ref_labels = comparison.refs[slots], comparison.ref_labels[slots]
        single.self_index, single.same_rows = None, False
        mined.append(renumber(shift_anchors(mine(miner, single), row), references=slots.__getitem__))
    return concatenate_tuples(mined)


def _by_masks(
    miner: Miner, self_index: Tensor | None, anchors: Tensor, labels: Tensor, refs: Tensor, ref_labels: Tensor
) -> Indices:
    """What MultiSimilarityMiner selects, without its two sorts of the whole matrix."""
    matrix = miner.distance(anchors, refs)
    same = labels[:, None] == ref_labels
    scores = matrix if miner.distance.is_inverted else -matrix
    positive = same if self_index is None else same.scatter(1, self_index[:, None], False)
    hardest_positive = scores.where(positive, torch.inf).amin(1, keepdim=True)
    hardest_negative = scores.masked_fill(same, -torch.inf).amax(1, keepdim=True)
    a1, p = torch.where(positive & (scores - miner.epsilon < hardest_negative))
    order = matrix[a1, p].argsort()  # pml's order, since NPairsLoss takes the first pair of each class
    a1, by_anchor = a1[order].sort(stable=True)
    a2, n = torch.where(~same & (scores + miner.epsilon > hardest_positive))
    return a1, p[order[by_anchor]], a2.contiguous(), n.contiguous()
