"""The routes that run a pml loss's own code: on the global batch, or on this rank's anchors."""

from collections.abc import Callable
from dataclasses import dataclass

from pytorch_metric_learning import losses
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor

from ...base.chunked import PartialLoss
from ...base.modules import override_attributes
from ...base.row_functions import TRIED_ROWS, running_function, try_function
from ...base.tuples import Indices
from ...pipeline.objective import FIRST_TRAINING_CALL, Batch, Method, Objective, Parameters, Placement, Route
from ...queues.pml_names import copy_of_state
from ..anchor_loss import AnchorLoss, require_one_value_per_anchor
from ..arguments import PairingMode
from ..routing.catalog import Loss, name_of, samples_triplets
from .comparison import Comparison, anchors_of, append_tuples
from .compute_loss import ComputeLoss
from .mining import mine
from .objective import PmlLoss, SplitLoss


class WholeLoss(PmlLoss):
    """Every rank calls the loss's `forward`."""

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


class LossByRows(SplitLoss):
    """Calls a pair or triplet loss's `compute_loss`, in chunks."""

    def compute_local(self, batch: Batch) -> PartialLoss:
        local = self.compare(batch).for_pml()
        # This may draw random numbers, so a rank without anchors runs it too, to keep its generators in step.
        mined = self._mine_global_batch(batch, local)
        if local.is_empty:
            return PartialLoss()
        code = ComputeLoss(self.loss, self.description, local, self.miner, mined)
        if not isinstance(self.loss, AnchorLoss):
            return code.compute_partial(batch)
        tried = (
            {(self.loss, "function"): self._tried_first(batch)} if batch.flags[FIRST_TRAINING_CALL] else {}
        )
        with running_function(self.name, {}), override_attributes(tried):
            return code.compute_partial(batch)

    def _tried_first(self, batch: Batch) -> Callable[..., Tensor]:
        """An AnchorLoss's function, which is tried on some anchors of the first chunk that it is given."""
        function, is_tried = self.loss.function, False

        def call(scores: Tensor, *masks: Tensor) -> Tensor:
            nonlocal is_tried

            def values_of(span: slice) -> Tensor:
                chunk = [each[span].clone() for each in (scores, *masks)]
                return require_one_value_per_anchor(function(*chunk), len(chunk[0]))

            if not is_tried:
                is_tried = True
                rows = min(TRIED_ROWS, len(scores))
                try_function(self.name, function, values_of, rows, {}, scores.device, batch.dtype)
            return function(scores, *masks)

        return call

    def _mine_global_batch(self, batch: Batch, local: Comparison) -> Indices | None:
        """The tuples of this rank's anchors, if they can only be mined or sampled for all anchors at once."""
        has_tuples = self.miner is not None or local.indices is not None or local.is_queue
        is_sampled = samples_triplets(self.loss) and not has_tuples
        if not (is_sampled or self.mines_whole):
            return None
        whole = self.compare(batch.whole()).for_pml()
        if is_sampled:
            _, labels, _, ref_labels = whole.pml_arguments()
            chosen = lmu.get_random_triplet_indices(labels, ref_labels, self.loss.triplets_per_anchor)
        else:
            chosen = mine(self.miner, whole)
        return local.select_local_tuples(whole, chosen)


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
