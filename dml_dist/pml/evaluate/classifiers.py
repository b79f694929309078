"""Losses that compare each row with class weights, which may be sharded across the ranks."""

import math
from dataclasses import replace

import torch
from pytorch_metric_learning import losses
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor

from ...base.autograd import as_scalar
from ...base.chunked import PartialLoss, sum_over_chunks
from ...base.modules import override_attributes
from ...base.tuples import Indices
from ...fused.masks import PairType, SameLabel
from ...fused.pairs import Pairs
from ...fused.reductions import LogSumExp, Sum, softplus
from ...fused.score import COSINE
from ...fused.sub_centers import SubCenterBackend
from ...pipeline.objective import TUPLES, Batch, Parameters
from ...sharding.class_weights import shard_spec, sub_centers_of, tag_weights
from ..anchor_loss import LossDict, of_anchors
from .objective import SplitLoss, require_class_indices, with_mined_counts
from .partial_sums import reduce_terms

# pml's float64 cross-entropy rounds a smaller term to 0, which AvgNonZeroReducer does not count.
SMALLEST_TERM = 2.0**-53


class Classifier(SplitLoss):
    """Index tuples only weight each row, by its number of uses over the largest such number."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.references = ()
        self.constants = (TUPLES,) if self.miner is None else (*self.names, "labels")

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


class ClassifierByRows(Classifier):
    """Runs the loss's own code on this rank's rows. Only a miner needs the other ranks' rows."""

    def compute_local(self, batch: Batch) -> PartialLoss:
        rows, labels = batch.local["embeddings"], batch.local["labels"]
        tuples = self.all_tuples(batch)

        def compute(_: slice, inputs: tuple[Tensor, Parameters]) -> PartialLoss:
            anchors, parameters = inputs
            with override_attributes(parameters):
                result = self.weighted(
                    self.loss.compute_loss(anchors, labels, None, anchors, labels), batch, tuples
                )
                return reduce_terms(self.loss, self.description, result, rows, labels)

        chunks, inputs = [slice(None)] if len(rows) else [], (rows, batch.parameters)
        partial_loss = sum_over_chunks(
            compute, chunks, inputs, name=self.name, other_ranks_add=batch.is_split
        )
        return with_mined_counts(partial_loss, batch, tuples)


class FusedClassifier(Classifier):
    """The softmax of this rank's rows over the columns of `W`, without its matrix of logits."""

    def compute_local(self, batch: Batch) -> PartialLoss:
        rows, labels = batch.local["embeddings"], batch.local["labels"]
        tuples = self.all_tuples(batch)
        partial_loss = PartialLoss()
        if len(rows):
            with override_attributes(batch.parameters):
                result = self.weighted(of_anchors(self._cross_entropy(batch, rows, labels)), batch, tuples)
                self.loss.add_weight_regularization_to_loss_dict(result, self.loss.W.T)
                partial_loss = reduce_terms(self.loss, self.description, result, rows, labels)
        return with_mined_counts(self._share_of(partial_loss, batch), batch, tuples)

    def _share_of(self, partial_loss: PartialLoss, batch: Batch) -> PartialLoss:
        """What this rank adds to the global sums."""
        return partial_loss

    def _cross_entropy(self, batch: Batch, rows: Tensor, labels: Tensor) -> Tensor:
        loss = self.loss
        has_margin = not isinstance(loss, losses.NormalizedSoftmaxLoss)
        scale = as_scalar(loss.scale) if has_margin else 1 / as_scalar(loss.temperature)
        pairs = self._pairs(batch, rows, labels)
        negatives, positive = pairs.reduce(LogSumExp(PairType.NEGATIVES, scale), Sum(PairType.POSITIVES))
        cosines = positive.value
        if isinstance(loss, losses.ArcFaceLoss):  # at a cosine of 1 or -1, the angle's derivative is infinite
            cosines = cosines.where(cosines.abs() < 1, cosines.detach())
        if has_margin:
            cosines = loss.modify_cosine_of_target_classes(cosines)
        terms = softplus(negatives.value - scale * cosines)
        return terms.masked_fill((terms < SMALLEST_TERM) | (labels == loss.cross_entropy.ignore_index), 0)

    def _pairs(self, batch: Batch, rows: Tensor, labels: Tensor) -> Pairs:
        weights, classes, centres = self.loss.W, self._local_classes(labels), sub_centers_of(self.loss)
        if self.part.sample_rate < 1:
            sampled = _sample_classes(classes, labels, self.part.sample_rate)
            columns = (sampled[:, None] * centres + torch.arange(centres, device=sampled.device)).flatten()
            weights, classes = weights.gather(1, columns.expand(len(weights), -1)), classes[sampled]
        pairs = batch.pairs(rows, weights.T, COSINE, SameLabel(labels, classes), stored=True)
        if centres == 1:
            return pairs
        groups = weights.T.unflatten(0, (len(classes), centres))
        return replace(pairs, given=SubCenterBackend(rows, labels, groups, classes))

    def _local_classes(self, labels: Tensor) -> Tensor:
        """The class labels of this rank's columns. Raises if a label is outside all ranks' classes."""
        spec, columns, centres = shard_spec(self.loss), self.loss.W.shape[1], sub_centers_of(self.loss)
        count = (columns if spec is None else spec.length) // centres
        require_class_indices(labels.masked_fill(labels == self.loss.cross_entropy.ignore_index, 0), count)
        first = 0 if spec is None else spec.ranges[0][0] // centres
        return torch.arange(first, first + columns // centres, device=labels.device)


class ShardedClassifier(FusedClassifier):
    """Each rank scores all rows against its columns of `W`, and the log-sum-exps are merged across ranks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parameters = {key: value for key, value in self.parameters.items() if key != (self.loss, "W")}
        self.shards = [self.loss.W]

    def compute_local(self, batch: Batch) -> PartialLoss:
        tag_weights(self.loss)
        return super().compute_local(batch)

    def _share_of(self, partial_loss: PartialLoss, batch: Batch) -> PartialLoss:
        """Every rank has all terms. Each contributes 1 / world size of their sum, and rank 0 counts them."""
        ranks = len(batch.counts["labels"])
        sums = {name: total / ranks for name, total in partial_loss.sums.items()}
        return PartialLoss(sums, partial_loss.counts if batch.rank == 0 else {})


def _sample_classes(classes: Tensor, labels: Tensor, rate: float) -> Tensor:
    """Indices into `classes`: those that occur in `labels`, and random others up to the fraction `rate`."""
    priorities = torch.rand(len(classes), device=classes.device)
    indices = labels - classes[0] if len(classes) else labels[:0]
    present = indices[(indices >= 0) & (indices < len(classes))].unique()
    count = max(len(present), math.ceil(rate * len(classes)))
    return priorities.index_fill_(0, present, 2).topk(count, sorted=False).indices.sort().values
