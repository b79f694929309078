"""A softmax over classes of which each rank holds a run."""

import math
from dataclasses import replace

import torch
from pytorch_metric_learning import losses
from torch import Tensor

from ...base.autograd import as_scalar
from ...base.overrides import override_attributes
from ...base.partial_loss import PartialLoss
from ...errors import InputError
from ...fused.pairs import Pairs
from ...fused.reductions import LogSumExp, Sum, softplus
from ...fused.relations import PairType, SameLabel
from ...fused.score import COSINE
from ...fused.sub_centers import SubCenterBackend
from ...pipeline.batch import Batch
from ...pipeline.objective import Parameters
from ...sharding.class_weights import shard_spec, sub_centers_of, tag_weights
from ..anchor_loss import of_anchors
from .classifiers import Classifier
from .partial_sums import reduce_terms

# pml's cross-entropy in float64 rounds a smaller term to 0, which a reducer of non-zero terms leaves out.
SMALLEST_TERM = 2.0**-53


class ShardedClassifier(Classifier):
    """Every rank scores all the rows against its own columns of `W`, and the results are merged."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parameters = {key: value for key, value in self.parameters.items() if key != (self.loss, "W")}
        self.shards = [self.loss.W]

    def compute_local(self, batch: Batch, parameters: Parameters) -> PartialLoss:
        tag_weights(self.loss)
        rows, labels = batch.gathered["embeddings"], batch.gathered["labels"]
        if len(rows) == 0:
            return PartialLoss()
        tuples = self.all_tuples(batch)
        with override_attributes(parameters):
            result = self.weighted(of_anchors(self._cross_entropy(batch, rows, labels)), batch, tuples)
            whole = reduce_terms(self.loss, self.description, result, rows, labels)
        # Every rank has all the terms. Each adds a share of them, and the first counts them.
        ranks = len(batch.counts["labels"])
        sums = {name: total / ranks for name, total in whole.sums.items()}
        return self.with_mined_counts(
            PartialLoss(sums, whole.counts if batch.rank == 0 else {}), batch, tuples
        )

    def _cross_entropy(self, batch: Batch, rows: Tensor, labels: Tensor) -> Tensor:
        loss = self.loss
        has_margin = not isinstance(loss, losses.NormalizedSoftmaxLoss)
        scale = as_scalar(loss.scale) if has_margin else 1 / as_scalar(loss.temperature)
        wrong, right = self._pairs(batch, rows, labels).reduce(
            LogSumExp(PairType.NEGATIVES, scale), Sum(PairType.POSITIVES)
        )
        cosines = right.value
        if isinstance(loss, losses.ArcFaceLoss):  # at a cosine of 1 or -1, the angle's derivative is infinite
            cosines = cosines.where(cosines.abs() < 1, cosines.detach())
        if has_margin:
            cosines = loss.modify_cosine_of_target_classes(cosines)
        terms = softplus(wrong.value - scale * cosines)
        return terms.masked_fill(terms < SMALLEST_TERM, 0)

    def _pairs(self, batch: Batch, rows: Tensor, labels: Tensor) -> Pairs:
        weights, classes, centres = self.loss.W, self._local_classes(labels), sub_centers_of(self.loss)
        if self.sample_rate < 1:
            drawn = _drawn(classes, labels, self.sample_rate)
            columns = (drawn[:, None] * centres + torch.arange(centres, device=drawn.device)).flatten()
            weights, classes = weights.gather(1, columns.expand(len(weights), -1)), classes[drawn]
        pairs = batch.pairs(rows, weights.T, COSINE, SameLabel(labels, classes), stored=True)
        if centres == 1:
            return pairs
        groups = weights.T.unflatten(0, (len(classes), centres))
        return replace(pairs, given=SubCenterBackend(rows, labels, groups, classes, COSINE))

    def _local_classes(self, labels: Tensor) -> Tensor:
        """The labels of this rank's classes. Raises unless `labels` are all among some rank's."""
        spec, columns, centres = shard_spec(self.loss), self.loss.W.shape[1], sub_centers_of(self.loss)
        count = (columns if spec is None else spec.length) // centres
        lowest, highest = torch.stack(torch.aminmax(labels)).tolist()
        if lowest < 0 or highest >= count:
            raise InputError(f"labels must be integers from 0 to {count - 1}, but span {lowest} to {highest}")
        first = 0 if spec is None else spec.ranges[0][0] // centres
        return torch.arange(first, first + columns // centres, device=labels.device)


def _drawn(classes: Tensor, labels: Tensor, rate: float) -> Tensor:
    """The places of the `classes` that are among `labels`, and of random others up to their share."""
    priorities = torch.rand(len(classes), device=classes.device)
    indices = labels - classes[0] if len(classes) else labels[:0]
    present = indices[(indices >= 0) & (indices < len(classes))].unique()
    count = max(len(present), math.ceil(rate * len(classes)))
    return priorities.index_fill_(0, present, 2).topk(count, sorted=False).indices.sort().values
