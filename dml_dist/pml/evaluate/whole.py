"""The whole way: pml's own `forward` on the global batch, on every rank."""

from dataclasses import dataclass

from pytorch_metric_learning import losses
from torch import Tensor

from ...base.overrides import overriding
from ...base.partial_loss import Tally
from ...base.tuples import Indices
from ...pipeline.batch import Batch
from ...pipeline.objective import Learned, Objective
from ...pipeline.routes import Method, Placement, Route
from ...queues.pml_names import copy_of_state
from ..arguments import View
from ..routing.catalog import Loss, name_of
from .comparison import Comparison, anchors_of, joined
from .objective import PmlLoss


class WholeLoss(PmlLoss):
    def tally(self, batch: Batch, learned: Learned) -> Tally:
        comparison = self.compare(batch).for_pml()
        if comparison.is_empty:
            return Tally(result=0)
        stand_ins = dict(learned)
        for part in self.loss.modules():
            if isinstance(part, losses.CrossBatchMemory) and not part.training:
                stand_ins |= copy_of_state(part)  # a queue that runs its own code writes in eval mode too
        with overriding(stand_ins):
            result = self._forward(batch, comparison)
        for part in self.loss.modules():
            if isinstance(part, losses.DynamicSoftMarginLoss):
                part.hist_ = part.hist_.detach()  # pml keeps the graph, which fails the next backward
        return Tally(result=result)

    def finish(self, tally: Tally) -> object:
        return tally.result

    def _forward(self, batch: Batch, comparison: Comparison) -> object:
        loss = self.loss
        anchors = comparison.anchors
        labels = comparison.labels
        refs = comparison.ref_rows
        indices = self._tuples(batch, comparison)
        if isinstance(loss, losses.SelfSupervisedLoss):
            return loss(anchors, refs)
        if isinstance(loss, losses.CrossBatchMemory):
            return loss(anchors, labels, indices, batch.all.get("enqueue_mask"))
        if refs is anchors and comparison.ref_labels is labels:
            return loss(anchors, labels, indices)
        if comparison.is_queue:
            refs = refs.clone()  # the graph outlives this state of the queue
        return loss(anchors, labels, indices, refs, comparison.ref_labels)

    def _tuples(self, batch: Batch, comparison: Comparison) -> Indices | Tensor | None:
        mined = None if self.miner is None else self.mine_whole(comparison)
        if comparison.is_queue:
            return joined(mined or comparison.all_pairs(), comparison.indices)
        return mined or batch.all.get("indices_tuple", comparison.indices)


@dataclass
class Regularization(Objective):
    """A loss's embedding regularizer. It may couple the rows, so every rank evaluates it on all of them."""

    loss: Loss
    view: View
    names: tuple[str, ...]
    learned: Learned
    uses_rng: bool

    route = Route(Method.WHOLE, Placement.ALL, reads_device=True)

    def __post_init__(self) -> None:
        self.name = name_of(self.loss.embedding_regularizer)

    def tally(self, batch: Batch, learned: Learned) -> Tally:
        anchors = anchors_of(self.view, batch, self.names)
        if len(anchors) == 0:
            return Tally(result=0)
        with overriding(learned):
            return Tally(result=self.loss.embedding_regularization_loss(anchors)["losses"])

    def finish(self, tally: Tally) -> object:
        return tally.result
