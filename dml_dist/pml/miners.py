"""A pml miner as an objective, whose result is its tuples."""

import torch
from torch import Tensor

from ..base.cuts import own_span
from ..base.settings import Settings
from ..base.tally import Tally
from ..base.tuples import Indices, between, groups, no_tuples, shifted
from ..objectives.batch import Batch
from ..objectives.objective import Learned, Objective
from ..objectives.routes import Method, Placement
from ..objectives.row_numbers import refuse_row_numbers
from .arguments import MINED, Form
from .catalog import Miner, draws_of, name_of, settings_of
from .comparison import Comparison, View, compare
from .mining import mine, mine_in_chunks
from .routes import choose_miner_route


class PmlMiner(Objective):
    constants = ("embeddings", "labels", "ref_emb", "ref_labels")

    def __init__(self, miner: Miner, efficient: bool, form: Form) -> None:
        self.miner = miner
        self.form = form
        self.learned = {}
        self.name = name_of(miner)
        self.route = choose_miner_route(miner, efficient, form)
        self.draws = draws_of(miner.modules(), is_row_wise=self.route.method is Method.BY_ROWS)

    def settings(self) -> Settings:
        return settings_of("miner", self.miner)

    def check_labels(self, batch: Batch) -> None:
        refuse_row_numbers(batch, fewest_views=2 if self.form.same_rows else 1)

    def tally(self, batch: Batch, learned: Learned) -> Tally:
        names = ("embeddings",) if self.form.same_rows else ("embeddings", "ref_emb")
        whole = compare(View.GIVEN, batch.whole(), names, self.form.same_labels)
        own_anchors = own_span(batch.counts[names[0]], batch.rank)
        own_references = own_span(batch.counts[names[-1]], batch.rank)
        is_for_all = self.route.placement is Placement.ALL or not batch.is_shared
        mined = mine(self.miner, whole) if is_for_all else self._mine_own(whole, own_anchors)

        renumbered: list[Tensor] = []
        for anchors, *references in groups(mined):
            renumbered.append(_own_first(anchors, own_anchors))
            renumbered += [_own_first(part, own_references) for part in references]
        for part in renumbered:
            setattr(part, MINED, (own_references.start, own_references.stop))
        return Tally(result=tuple(renumbered))

    def _mine_own(self, whole: Comparison, own: slice) -> Indices:
        """The tuples of the anchors `own`, numbered through the global batch."""
        if self.route.method is Method.WHOLE:
            return shifted(between(mine(self.miner, whole), own.start, own.stop), own.start)
        if own.stop > own.start:
            return shifted(mine_in_chunks(self.miner, whole.part(own)), own.start)
        # Only the miner knows whether it returns pairs or triplets.
        return tuple(part[:0] for part in mine(self.miner, whole.part(slice(0, 1))))

    def finish(self, tally: Tally) -> object:
        return tally.result

    def spoiled(self, nan: Tensor) -> Indices:
        return no_tuples(nan.device)  # the loss will be NaN whatever is selected


def _own_first(indices: Tensor, own: slice) -> Tensor:
    """From rank order to pml's numbering on the rank whose rows are `own`."""
    if own.start == 0:
        return indices
    earlier = indices + (own.stop - own.start)
    return torch.where(
        indices < own.start, earlier, torch.where(indices < own.stop, indices - own.start, indices)
    )
