"""Losses that compare each row with class weights: by rows, or over classes that are shared out."""

import torch
from pytorch_metric_learning import losses
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor

from ..base.autograd import as_scalar
from ..base.overrides import overriding
from ..base.tally import Tally
from ..base.tuples import Indices
from ..errors import InputError
from ..fused.reductions import LogSumExp, Sum, softplus
from ..fused.relations import SameLabel, Side
from ..fused.score import COSINE
from ..objectives.batch import Batch
from ..objectives.objective import TUPLES, Learned
from ..pipeline.class_shard import cut_of
from .anchor_function import LossDict, of_anchors
from .chunking import Chunk, tally_chunks
from .comparison import Comparison
from .objective import SplitLoss
from .tallies import mined_counts, tally_terms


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


class ShardedClassifier(Classifier):
    """Every rank scores all the rows against its own columns of `W`, and the results are merged."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.learned = {key: value for key, value in self.learned.items() if key != (self.loss, "W")}
        self.shards = [self.loss.W]

    def tally_own(self, batch: Batch, learned: Learned) -> Tally:
        rows, labels = batch.all["embeddings"], batch.all["labels"]
        if len(rows) == 0:
            return Tally()
        tuples = self.all_tuples(batch)
        with overriding(learned):
            found = self.weighted(of_anchors(self._cross_entropy(batch, rows, labels)), batch, tuples)
            whole = tally_terms(self.loss, self.description, found, rows, labels)
        # Every rank has all the terms. Each adds a share of them, and the first counts them.
        ranks = len(batch.counts["labels"])
        sums = {name: total / ranks for name, total in whole.sums.items()}
        return self.with_mined_counts(Tally(sums, whole.counts if batch.rank == 0 else {}), batch, tuples)

    def _cross_entropy(self, batch: Batch, rows: Tensor, labels: Tensor) -> Tensor:
        loss = self.loss
        relation = SameLabel(labels, self._own_classes(labels))
        pairs = batch.pairs(rows, loss.W.T, COSINE, relation, stored=True)
        has_margin = not isinstance(loss, losses.NormalizedSoftmaxLoss)
        gain = as_scalar(loss.scale) if has_margin else 1 / as_scalar(loss.temperature)
        wrong, right = pairs.reduce(LogSumExp(Side.NEGATIVES, gain), Sum(Side.POSITIVES))
        cosines = loss.modify_cosine_of_target_classes(right.value) if has_margin else right.value
        return softplus(wrong.value - gain * cosines)

    def _own_classes(self, labels: Tensor) -> Tensor:
        """The labels of this rank's columns. Raises unless `labels` are all among some rank's."""
        cut, columns = cut_of(self.loss), self.loss.W.shape[1]
        count = columns if cut is None else cut.length
        lowest, highest = torch.stack(torch.aminmax(labels)).tolist()
        if labels.is_floating_point() or lowest < 0 or highest >= count:
            raise InputError(f"labels must be integers from 0 to {count - 1}, but span {lowest} to {highest}")
        first = 0 if cut is None else cut.runs[0][0]
        return torch.arange(first, first + columns, device=labels.device)
