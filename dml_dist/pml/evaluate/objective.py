"""The base classes of the objectives that evaluate a pml loss."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...base.autograd import Number, is_on_gpu
from ...base.chunked import PartialLoss
from ...base.settings import Settings
from ...base.tuples import Indices
from ...errors import InputError
from ...pipeline.likely_mistakes import refuse_row_numbers
from ...pipeline.objective import TUPLES, Batch, Objective, Parameters, Route
from ..arguments import MINED, CallSignature, LossPart, PairingMode
from ..routing.catalog import MINED_COUNTS, samples_triplets, settings_of, takes_class_indices
from ..routing.description import LossDescription
from ..routing.routes import why_call_is_mined_whole
from .comparison import Comparison, compare
from .compute_loss import ComputeLoss
from .mining import mine, mine_in_chunks
from .partial_sums import fill_missing, finalize_loss, mined_counts
from .statistics import record_statistics


@dataclass
class PmlLoss(Objective):
    part: LossPart
    names: tuple[str, ...]  # of the call's embeddings
    signature: CallSignature
    description: LossDescription
    route: Route
    parameters: Parameters

    def __post_init__(self) -> None:
        self.loss, self.miner, self.mode = self.part.loss, self.part.miner, self.part.mode
        self.name = self.description.name
        self.uses_rng = self.description.uses_rng
        self.merges_across_ranks |= self.mode is PairingMode.BOTH
        self.mines_whole = why_call_is_mined_whole(self.description, self.mode, self.signature) is not None

    def settings(self) -> Settings:
        return (
            {"compared": self.mode.name} | settings_of("loss", self.loss) | settings_of("miner", self.miner)
        )

    def check_labels(self, batch: Batch) -> None:
        # The user's own tuples replace the labels, except in a queue, which adds all pairs to them.
        compares_labels = self.part.is_queue or not self.signature.indices or batch.flags[MINED]
        if compares_labels and not takes_class_indices(self.loss):
            refuse_row_numbers(batch, min_views=1 if len(self.names) > 1 else 2)

    def find_likely_mistake(self, batch: Batch) -> str | None:
        signature = self.signature
        uses_labels = signature.labels and not signature.indices
        drops_partners = uses_labels and signature.same_labels and not signature.same_rows
        labels = batch.gathered.get("labels")
        if self.mode is not PairingMode.GIVEN or not drops_partners or labels is None:
            return None
        if 1 < len(labels) == len(labels.unique()):
            return (
                "ref_labels is the same object as labels, so pml drops each row's partner, and no label "
                "occurs twice: there are no positives. Pass labels.clone(), or use TwoTowerLoss."
            )
        return None

    def compare(self, batch: Batch) -> Comparison:
        return compare(self.mode, batch, self.names, self.signature.same_labels)

    def mine_whole(self, whole: Comparison) -> Indices:
        """The miner's tuples for the global batch."""
        return mine(self.miner, whole) if self.mines_whole else mine_in_chunks(self.miner, whole)


class SplitLoss(PmlLoss):
    """A loss whose reducers are a sum over a count, so that it adds up over subsets of the anchors."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.directions = 2 if self.mode is PairingMode.BOTH else 1
        first, last = self.names[0], self.names[-1]
        by_mode = {PairingMode.QUEUE: (), PairingMode.BACKWARD: (first,), PairingMode.STACKED: self.names}
        self.references = (*by_mode.get(self.mode, (last,)), "labels", "ref_labels")
        if self.mines_whole or samples_triplets(self.loss) or self.description.keeps_statistics:
            self.constants = (*self.names, "labels", "ref_labels", TUPLES)

    def compute_local(self, batch: Batch) -> PartialLoss:
        """The sums and counts of the anchors in `batch.local`. Missing entries count as 0."""
        raise NotImplementedError

    def compute_partial(self, batch: Batch) -> PartialLoss:
        result = self.compute_local(batch)
        if self.description.keeps_statistics:
            whole = self.compare(batch.whole()).for_pml()
            evaluate = partial(self.compute_for_statistics, whole, batch.whole())
            record_statistics(self.loss, self.miner, self.description, whole, evaluate)
        return fill_missing(result, self.description, self.directions)

    def compute_for_statistics(self, whole: Comparison, batch: Batch, mined: Indices | None) -> PartialLoss:
        """The counts of the global batch, with all that the reducers would record."""
        return ComputeLoss(self.loss, self.description, whole, self.miner, mined).compute_partial(batch)

    def finalize(self, partial_loss: PartialLoss) -> Number:
        if self.miner is not None:
            for name in MINED_COUNTS:  # training loops print them
                count = partial_loss.counts[name]
                setattr(self.miner, name, count if is_on_gpu(count) else int(count))
        return finalize_loss(partial_loss, self.description, self.directions)


def with_mined_counts(partial_loss: PartialLoss, batch: Batch, tuples: Indices | None) -> PartialLoss:
    """For the tuples of the global batch, which every rank has and only one may count."""
    if tuples is not None and (batch.rank == 0 or not batch.is_split):
        partial_loss.counts |= mined_counts(tuples)
    return partial_loss


def require_class_indices(labels: Tensor, count: int) -> None:
    """Syncs the device."""
    lowest, highest = torch.stack(torch.aminmax(labels)).tolist()
    if lowest < 0 or highest >= count:
        raise InputError(f"labels must be integers from 0 to {count - 1}, but span {lowest} to {highest}")
