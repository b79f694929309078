"""The "whole" route: every rank runs pml's own `forward` on the global batch."""

from dataclasses import dataclass

from pytorch_metric_learning import losses
from torch import Tensor

from ...base.chunked import PartialLoss
from ...base.overrides import override_attributes
from ...base.tuples import Indices
from ...pipeline.objective import Batch, Objective, Parameters
from ...pipeline.routes import Method, Placement, Route
from ...queues.pml_names import copy_of_state
from ..arguments import PairingMode
from ..routing.catalog import Loss, name_of
from .comparison import Comparison, anchors_of, append_tuples
from .objective import PmlLoss


class WholeLoss(PmlLoss):
    def compute_partial(self, batch: Batch) -> PartialLoss:
        comparison = self.compare(batch).for_pml()
        if comparison.is_empty:
            return PartialLoss(result=0)
        overrides = dict(batch.parameters)
        for part in self.loss.modules():
            if isinstance(part, losses.CrossBatchMemory) and not part.training:
                overrides |= copy_of_state(part)  # pml's queue writes in eval mode too, so give it a copy
        with override_attributes(overrides):
            result = self._forward(batch, comparison)
        for part in self.loss.modules():
            if isinstance(part, losses.DynamicSoftMarginLoss):
                part.hist_ = part.hist_.detach()  # pml keeps the graph, which fails the next backward
        return PartialLoss(result=result)

    def _forward(self, batch: Batch, comparison: Comparison) -> object:
        loss = self.loss
        anchors, labels, refs, ref_labels = comparison.pml_arguments()
        indices = self._tuples(batch, comparison)
        if isinstance(loss, losses.SelfSupervisedLoss):
            return loss(anchors, refs)
        if isinstance(loss, losses.CrossBatchMemory):
            return loss(anchors, labels, indices, batch.gathered.get("enqueue_mask"))
        if comparison.same_rows and comparison.same_labels:
            return loss(anchors, labels, indices)
        if comparison.is_queue:
            refs = refs.clone()  # the graph outlives the queue's current contents
        return loss(anchors, labels, indices, refs, ref_labels)

    def _tuples(self, batch: Batch, comparison: Comparison) -> Indices | Tensor | None:
        mined = None if self.miner is None else self.mine_whole(comparison)
        if comparison.is_queue:
            return append_tuples(mined or comparison.all_pairs(), comparison.indices)
        return mined or batch.gathered.get("indices_tuple", comparison.indices)


@dataclass
class Regularization(Objective):
    """A loss's embedding regularizer. It may couple the rows, so every rank evaluates it on all rows."""

    loss: Loss
    mode: PairingMode
    names: tuple[str, ...]
    parameters: Parameters
    uses_rng: bool

    route = Route(Method.WHOLE, Placement.ALL, syncs_device=True)

    def __post_init__(self) -> None:
        self.name = name_of(self.loss.embedding_regularizer)

    def compute_partial(self, batch: Batch) -> PartialLoss:
        anchors = anchors_of(self.mode, batch, self.names)
        if len(anchors) == 0:
            return PartialLoss(result=0)
        with override_attributes(batch.parameters):
            return PartialLoss(result=self.loss.embedding_regularization_loss(anchors)["losses"])
