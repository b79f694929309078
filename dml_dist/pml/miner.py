"""Any pml miner, on the global batch."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..base.checks import LabelsLike, read_matrix
from ..base.partial_loss import Tally
from ..base.settings import Settings
from ..base.slices import own_span
from ..base.tuples import Indices, between, groups, no_tuples, shifted
from ..errors import InputError, InputTypeError
from ..pipeline.batch import Batch
from ..pipeline.call import Call, Term
from ..pipeline.module import DistributedModule
from ..pipeline.objective import Learned, Objective
from ..pipeline.routes import Method, Placement
from ..pipeline.row_numbers import refuse_row_numbers
from .arguments import MINED, PLAIN_CALL, Form, View, read_arguments
from .evaluate.comparison import Comparison, compare
from .evaluate.mining import mine, mine_in_chunks
from .routing.catalog import Miner, name_of, require_miner, settings_of, uses_rng
from .routing.routes import choose_miner_route


class DistributedMinerWrapper(DistributedModule):
    """Selects what `miner` selects on the global batch.

    Args:
        miner: any pml miner.
        efficient: return, and where the miner allows it mine, only the tuples of this rank's anchors.
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    def __init__(
        self,
        miner: nn.Module,
        efficient: bool = False,
        *,
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(group, timeout)
        require_miner(miner)
        self.miner = miner
        self.efficient = efficient

    @torch.compiler.disable
    def forward(
        self,
        embeddings: Tensor | None = None,
        labels: LabelsLike | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: LabelsLike | None = None,
        *,
        emb: Tensor | None = None,
    ) -> Indices:
        """(rows, width), (rows,) -> pml's index tuple. `emb` is pml's name for `embeddings`.

        Indices number this rank's rows first, then the other ranks' in rank order.
        Collectives: one header and one gather; one more header with efficient=True; one broadcast for
        a miner that may draw at random.
        """
        rows = emb if embeddings is None else embeddings
        with self._reading(rows, labels, ref_labels) as channel:
            if emb is not None and embeddings is not None:
                raise InputTypeError("pass either embeddings or emb, not both")
            inputs, form = read_arguments(read_matrix("embeddings", rows), labels, None, ref_emb, ref_labels)
            if labels is None:
                raise InputError("labels is None, but a miner needs labels")
            call = Call(inputs, self._terms(form))
        with torch.no_grad():
            return self._run(channel, call)

    def _options(self) -> dict[str, object]:
        return {"efficient": bool(self.efficient)}

    def _terms(self, form: Form = PLAIN_CALL) -> list[Term]:
        return [Term(PmlMiner(self.miner, self.efficient, form))]


class PmlMiner(Objective):
    constants = ("embeddings", "labels", "ref_emb", "ref_labels")

    def __init__(self, miner: Miner, efficient: bool, form: Form) -> None:
        self.miner = miner
        self.form = form
        self.learned = {}
        self.name = name_of(miner)
        self.route = choose_miner_route(miner, efficient, form)
        self.uses_rng = uses_rng(miner.modules())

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
