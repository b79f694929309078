"""Losses that compare each row with class weights."""

import torch
from pytorch_metric_learning import losses
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu

from ...base.overrides import overriding
from ...base.partial_loss import Tally
from ...base.tuples import Indices
from ...pipeline.batch import Batch
from ...pipeline.objective import TUPLES, Learned
from ..anchor_loss import LossDict
from .chunking import Chunk, tally_chunks
from .comparison import Comparison
from .objective import SplitLoss
from .partial_sums import mined_counts, tally_terms


class Classifier(SplitLoss):
    """Index tuples only give each row a weight: how often they use it, over the largest such count."""

    def all_tuples(self, batch: Batch) -> Indices | None:
        if self.miner is None:
            return batch.all_indices
        return self.mine_whole(self.compare(batch.whole()))

    def weighted(self, found: LossDict, batch: Batch, tuples: Indices | None) -> LossDict:
        """`found`, for the rows of `batch.own`, with their weights."""
        if tuples is None:
            return found
        all_labels = batch.own["labels"].new_empty(sum(batch.counts["labels"]))  # pml reads only their number
        anchors_only = isinstance(self.loss, losses.ProxyNCALoss)
        weights = lmu.convert_to_weights(tuples, all_labels, batch.dtype, using_ref=anchors_only)
        entry = found["loss"]
        return found | {
            "loss": entry | {"losses": entry["losses"] * weights[batch.starts["labels"] + entry["indices"]]}
        }

    def with_mined_counts(self, tally: Tally, batch: Batch, tuples: Indices | None) -> Tally:
        if tuples is not None and batch.rank == 0:  # every rank has all the tuples, and one counts them
            tally.counts |= mined_counts(tuples)
        return tally


class ClassifierByRows(Classifier):
    """The loss's own code, on this rank's rows as one chunk. Only a miner needs the other ranks' rows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.references = ()
        self.constants = (TUPLES,) if self.miner is None else (*self.names, "labels")

    def tally_own(self, batch: Batch, learned: Learned) -> Tally:
        rows, labels = batch.own["embeddings"], batch.own["labels"]
        tuples = self.all_tuples(batch)

        def of_rows(part: Comparison, _: Chunk, learned: Learned) -> Tally:
            with overriding(learned):
                found = self.loss.compute_loss(part.anchors, labels, None, part.anchors, labels)
                return tally_terms(
                    self.loss, self.description, self.weighted(found, batch, tuples), rows, labels
                )

        own = Comparison(rows, labels, rows, labels, torch.arange(len(rows), device=rows.device))
        chunks = [Chunk(slice(0, len(rows)))] if len(rows) else []
        tally = tally_chunks(of_rows, chunks, own, learned, name=self.name, other_ranks_add=batch.is_shared)
        return self.with_mined_counts(tally, batch, tuples)
