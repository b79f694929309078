"""The base class of the chunked formulas. It finds the tuples, and leaves the terms to a subclass."""

from dataclasses import replace

import torch
from torch import Tensor

from ...base.autograd import Number
from ...base.chunked import PartialLoss
from ...base.tuples import Indices
from ...pipeline.objective import TUPLES, Batch
from ..anchor_loss import LossDict
from ..arguments import PairingMode
from ..evaluate.comparison import Comparison, append_tuples
from ..evaluate.objective import SplitLoss, with_mined_counts
from ..evaluate.partial_sums import SubLossKey, mined_counts
from ..routing.catalog import fused_score
from .chunks import Chunks


class ChunkedLoss(SplitLoss):
    needs_all_tuples = False  # whether an anchor's term depends on the tuples of other anchors

    def __post_init__(self) -> None:
        super().__post_init__()
        self.constants = (*self.names, "labels", "ref_labels", TUPLES)

    def compute(self, chunks: Chunks) -> PartialLoss:
        """The formula. It runs on every rank, unless the global batch has no anchors or no references."""
        raise NotImplementedError

    def compute_local(self, batch: Batch) -> PartialLoss:
        return self._evaluate(batch, None)

    def compute_for_statistics(self, whole: Comparison, batch: Batch, mined: Indices | None) -> PartialLoss:
        return self._evaluate(batch, mined)

    def _evaluate(self, batch: Batch, mined: Indices | None) -> PartialLoss:
        local = self.compare(batch).for_pml()
        whole = replace(self.compare(batch.whole()), refs=local.refs).for_pml()
        if whole.is_empty:
            return PartialLoss()
        is_mined_whole = self.needs_all_tuples or self.mines_whole
        source = whole if is_mined_whole else local
        if mined is None and self.miner is not None:
            mined = self.mine_whole(source)
        source.indices = _tuples_of(source, mined)
        if is_mined_whole and whole.indices is not None:
            local.indices = local.select_local_tuples(whole, whole.indices)

        # A queue's enqueue_mask leaves gaps between the anchors' positions in the batch.
        local.positions = torch.searchsorted(whole.positions, local.positions)
        whole.positions = torch.arange(len(whole), device=whole.positions.device)
        score = None if local.is_queue else fused_score(self.loss)  # `queue_distances` serves a queue
        result = self.compute(Chunks(self.loss, self.description, batch, local, whole, score))
        if is_mined_whole or mined is None:
            return with_mined_counts(result, batch, mined)
        result.counts |= mined_counts(mined)
        return result

    def own_copies(self, whole: Comparison) -> Tensor | None:
        """The index of each anchor among the references, if it is one of them."""
        is_one_batch = self.mode is PairingMode.STACKED or (
            self.mode is PairingMode.GIVEN and self.signature.same_rows
        )
        if is_one_batch:
            return whole.positions
        return whole.self_index if whole.is_queue else None


def mean_of(name: str, total: Number, count: Number) -> PartialLoss:
    """For a loss that ignores its reducer. `name` is one of its `own_means` in the catalog."""
    return PartialLoss({SubLossKey(name): total}, {SubLossKey(name): count})


def of_some_anchors(terms: Tensor, anchors: Tensor) -> LossDict:
    return {"loss": {"losses": terms, "indices": anchors, "reduction_type": "element"}}


def _tuples_of(comparison: Comparison, mined: Indices | None) -> Indices | None:
    """None stands for all pairs."""
    if comparison.is_queue and comparison.indices is not None:
        return append_tuples(mined or comparison.all_pairs(), comparison.indices)
    return mined or comparison.indices
