"""The by-rows way for a pair or triplet loss: its own code, on this rank's anchors."""

from pytorch_metric_learning.utils import loss_and_miner_utils as lmu

from ...base.partial_loss import Tally
from ...base.stateless import require_stateless
from ...base.tuples import Indices
from ...pipeline.batch import FIRST_TRAINING_CALL, Batch
from ...pipeline.objective import Learned
from ..anchor_loss import AnchorLoss
from ..routing.catalog import samples_triplets
from .comparison import Comparison
from .compute_loss import OwnCode
from .mining import mine
from .objective import SplitLoss


class LossByRows(SplitLoss):
    def tally_own(self, batch: Batch, learned: Learned) -> Tally:
        own = self.compare(batch).for_pml()
        # This may draw at random, so a rank without anchors runs it too, and its generators stay in step.
        mined = self._chosen_for_the_whole_batch(batch, own)
        if own.is_empty:
            return Tally()
        code = OwnCode(self.loss, self.description, own, self.miner, mined)
        if not isinstance(self.loss, AnchorLoss):
            return code.tally(learned, other_ranks_add=batch.is_shared)
        with require_stateless(self.name, self.loss.function, {}, batch.flags[FIRST_TRAINING_CALL]):
            return code.tally(learned, other_ranks_add=batch.is_shared)

    def _chosen_for_the_whole_batch(self, batch: Batch, own: Comparison) -> Indices | None:
        """The own anchors' tuples, if they can only be chosen for all the anchors at once."""
        has_tuples = self.miner is not None or own.indices is not None or own.is_queue
        is_sampled = samples_triplets(self.loss) and not has_tuples
        if not (is_sampled or self.mines_whole):
            return None
        whole = self.compare(batch.whole()).for_pml()
        if is_sampled:
            chosen = lmu.get_random_triplet_indices(
                whole.labels, whole.ref_labels, self.loss.triplets_per_anchor
            )
        else:
            chosen = mine(self.miner, whole)
        return own.own_tuples_of(whole, chosen)
