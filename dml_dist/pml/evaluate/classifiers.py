"""Losses that compare each row with class weights."""

import torch
from pytorch_metric_learning import losses
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu

from ...base.chunked import PartialLoss
from ...base.overrides import override_attributes
from ...base.tuples import Indices
from ...pipeline.objective import TUPLES, Batch, Parameters
from ..anchor_loss import LossDict
from .chunking import Chunk, sum_over_anchor_chunks
from .comparison import Comparison
from .objective import SplitLoss
from .partial_sums import mined_counts
from .reduce_terms import reduce_terms


class Classifier(SplitLoss):
    """Index tuples only weight each row, by its number of uses over the largest such number."""

    def all_tuples(self, batch: Batch) -> Indices | None:
        if self.miner is None:
            return batch.all_indices
        return self.mine_whole(self.compare(batch.whole()))

    def weighted(self, result: LossDict, batch: Batch, tuples: Indices | None) -> LossDict:
        """`result`, with each of the rows of `batch.local` weighted by `tuples`."""
        if tuples is None:
            return result
        all_labels = batch.local["labels"].new_empty(sum(batch.counts["labels"]))  # pml reads only the length
        anchors_only = isinstance(self.loss, losses.ProxyNCALoss)
        weights = lmu.convert_to_weights(tuples, all_labels, batch.dtype, using_ref=anchors_only)
        entry = result["loss"]
        terms = entry["losses"] * weights[batch.starts["labels"] + entry["indices"]]
        return result | {"loss": entry | {"losses": terms}}

    def with_mined_counts(
        self, partial_loss: PartialLoss, batch: Batch, tuples: Indices | None
    ) -> PartialLoss:
        if tuples is not None and batch.rank == 0:  # every rank has all the tuples, and one counts them
            partial_loss.counts |= mined_counts(tuples)
        return partial_loss


class ClassifierByRows(Classifier):
    """Runs the loss's own code on this rank's rows. Only a miner needs the other ranks' rows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.references = ()
        self.constants = (TUPLES,) if self.miner is None else (*self.names, "labels")

    def compute_local(self, batch: Batch) -> PartialLoss:
        rows, labels = batch.local["embeddings"], batch.local["labels"]
        tuples = self.all_tuples(batch)

        def compute_rows(part: Comparison, _: Chunk, parameters: Parameters) -> PartialLoss:
            with override_attributes(parameters):
                result = self.loss.compute_loss(part.anchors, labels, None, part.anchors, labels)
                result = self.weighted(result, batch, tuples)
                return reduce_terms(self.loss, self.description, result, rows, labels)

        local = Comparison(rows, labels, rows, labels, torch.arange(len(rows), device=rows.device))
        chunks = [Chunk(slice(0, len(rows)))] if len(rows) else []
        partial_loss = sum_over_anchor_chunks(
            compute_rows, chunks, local, batch.parameters, name=self.name, other_ranks_add=batch.is_split
        )
        return self.with_mined_counts(partial_loss, batch, tuples)
