"""The "by rows" route: a pair or triplet loss's own code, run on this rank's anchors."""

from pytorch_metric_learning.utils import loss_and_miner_utils as lmu

from ...base.chunked import PartialLoss
from ...base.stateless import require_stateless
from ...base.tuples import Indices
from ...pipeline.objective import FIRST_TRAINING_CALL, Batch
from ..anchor_loss import AnchorLoss
from ..routing.catalog import samples_triplets
from .comparison import Comparison
from .compute_loss import ComputeLoss
from .mining import mine
from .objective import SplitLoss


class LossByRows(SplitLoss):
    def compute_local(self, batch: Batch) -> PartialLoss:
        local = self.compare(batch).for_pml()
        # This may draw random numbers, so a rank without anchors runs it too, to keep its generators in step.
        mined = self._mine_global_batch(batch, local)
        if local.is_empty:
            return PartialLoss()
        code = ComputeLoss(self.loss, self.description, local, self.miner, mined)
        if not isinstance(self.loss, AnchorLoss):
            return code.compute_partial(batch.parameters, other_ranks_add=batch.is_split)
        with require_stateless(self.name, self.loss.function, {}, batch.flags[FIRST_TRAINING_CALL]):
            return code.compute_partial(batch.parameters, other_ranks_add=batch.is_split)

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
