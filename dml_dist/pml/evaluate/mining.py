"""Running a pml miner so that an anchor's own copy among the references is never a candidate."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from pytorch_metric_learning import miners
from torch import Tensor

from ...base.overrides import override_attributes, uses_method
from ...base.tuples import Indices, aligned_groups, concatenate_tuples, no_tuples, shift_anchors
from ..routing.catalog import MINERS, Miner, pml_ancestor
from .chunking import split_into_chunks
from .comparison import Comparison
from .masking_labels import MaskingLabels


def mine(miner: Miner, comparison: Comparison) -> Indices:
    """The miner's tuples for all the anchors of `comparison`, in one call where possible."""
    if comparison.is_empty:
        return no_tuples(comparison.anchors.device)
    same_labels = comparison.labels is comparison.ref_labels
    same_rows = comparison.refs is comparison.anchors
    # pml treats a call differently where only one of the rows and the labels are the same objects.
    if uses_method(miner, miners.MultiSimilarityMiner.mine) and same_labels == same_rows:
        with override_attributes({(miner, "mine"): partial(_by_masks, miner, comparison.self_index)}):
            return _call(miner, comparison)
    if comparison.self_index is None or same_labels:
        return _call(miner, comparison)  # there is no own copy, or pml knows that it is the diagonal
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
    miner.output_assertion(indices)  # sets num_triplets and its kin, which training loops print
    return indices


def _call(miner: Miner, comparison: Comparison) -> Indices:
    mined = miner(comparison.anchors, comparison.labels, comparison.refs, comparison.ref_labels)
    return tuple(part.to(comparison.anchors.device) for part in mined)


def _mine_without(self_index: Tensor, miner: Miner, comparison: Comparison) -> Indices:
    known: Miner = pml_ancestor(miner)
    if known not in MINERS or not uses_method(miner, known.mine) or MINERS[known].selects_in == "mine":
        return _mine_with_masking_labels(self_index, miner, comparison) or _mine_one_by_one(
            self_index, miner, comparison
        )
    name = MINERS[known].selects_in
    with override_attributes(
        {} if name is None else {(miner, name): _without_self_pairs(miner, name, self_index)}
    ):
        return comparison.drop_self_pairs(_call(miner, comparison))


def _without_self_pairs(miner: Miner, name: str, self_index: Tensor) -> Callable[..., object]:
    """A stand-in for the miner's method `name`, which drops each anchor's pair with its own copy."""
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

    stand_ins: dict[str, Callable[..., object]] = {"get_positives": get_positives, "set_idx": set_idx}
    return stand_ins.get(name, draw_pairs)


def _mine_with_masking_labels(self_index: Tensor, miner: Miner, comparison: Comparison) -> Indices | None:
    """For a miner whose insides are unknown. None unless it is seen to have left the own copies out."""
    assert comparison.ref_labels is not None
    labels = MaskingLabels(comparison.ref_labels, self_index)
    try:
        indices = _call(miner, replace(comparison, ref_labels=labels))  # type: ignore[arg-type]
    except (AttributeError, IndexError, TypeError):  # if the error is its own, the next way raises it again
        return None
    chose_itself = [
        (self_index[anchors] == part).any() for anchors, *others in aligned_groups(indices) for part in others
    ]
    return indices if labels.was_understood and not torch.stack(chose_itself).any() else None


def _mine_one_by_one(self_index: Tensor, miner: Miner, comparison: Comparison) -> Indices:
    """One call for each anchor, without its own copy."""
    assert comparison.ref_labels is not None
    mined = []
    for row, self_slot in enumerate(self_index.tolist()):
        slots = torch.arange(len(comparison.refs) - 1, device=self_index.device)
        slots[self_slot:] += 1
        single = comparison.part(slice(row, row + 1))
        single = replace(
            single, refs=comparison.refs[slots], ref_labels=comparison.ref_labels[slots], self_index=None
        )
        renumbered: list[Tensor] = []
        for anchors, *others in aligned_groups(mine(miner, single)):
            renumbered += [anchors + row, *(slots[part] for part in others)]
        mined.append(tuple(renumbered))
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
