"""Any pml miner, on the global batch."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..base.checks import LabelsLike, read_matrix
from ..base.chunked import PartialLoss
from ..base.settings import Settings
from ..base.tensors import local_slice
from ..base.tuples import Indices, anchors_within, no_tuples, renumber, rotate, shift_anchors
from ..errors import InputError, InputTypeError
from ..pipeline.call import Call, Term
from ..pipeline.likely_mistakes import refuse_row_numbers
from ..pipeline.module import DistributedModule
from ..pipeline.objective import Batch, Method, Objective, Placement, Route
from .arguments import MINED, PLAIN_CALL, CallSignature, PairingMode, read_arguments
from .evaluate.comparison import Comparison, compare
from .evaluate.mining import mine, mine_in_chunks
from .routing.catalog import Miner, name_of, require_miner, settings_of, uses_rng
from .routing.routes import choose_miner_route


class DistributedMinerWrapper(DistributedModule):
    """Selects what `miner` selects on the global batch.

    Args:
        miner: any pml miner.
        efficient: return, and where the miner allows it mine, only the tuples of this rank's anchors.
        check_labels: refuse labels that number each rank's own rows, as `arange(n)` does, in the first step.
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    def __init__(
        self,
        miner: nn.Module,
        efficient: bool = False,
        *,
        check_labels: bool = True,
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(group, timeout)
        require_miner(miner)
        self.check_labels = check_labels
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
        Collectives: one handshake and one gather; one more handshake with efficient=True; one broadcast for
        a miner that may draw at random.
        """
        rows = emb if embeddings is None else embeddings
        with self._checking_arguments(rows, labels, ref_labels) as comm:
            if emb is not None and embeddings is not None:
                raise InputTypeError("pass either embeddings or emb, not both")
            rows = read_matrix("embeddings", rows)
            inputs, signature = read_arguments(rows, labels, None, ref_emb, ref_labels)
            if labels is None:
                raise InputError("labels is None, but a miner needs labels")
            call = Call(inputs, [Term(PmlMiner(self.miner, self.efficient, signature))])
        with torch.no_grad():
            return self._run(comm, call)

    def _options(self) -> dict[str, object]:
        return {"efficient": bool(self.efficient)}

    def _routes(self) -> list[tuple[str, Route]]:
        return [(name_of(self.miner), choose_miner_route(self.miner, self.efficient, PLAIN_CALL))]


class PmlMiner(Objective):
    constants = ("embeddings", "labels", "ref_emb", "ref_labels")

    def __init__(self, miner: Miner, efficient: bool, signature: CallSignature) -> None:
        self.miner = miner
        self.signature = signature
        self.parameters = {}
        self.name = name_of(miner)
        self.route = choose_miner_route(miner, efficient, signature)
        self.uses_rng = uses_rng(miner.modules())

    def settings(self) -> Settings:
        return settings_of("miner", self.miner)

    def check_labels(self, batch: Batch) -> None:
        refuse_row_numbers(batch, min_views=2 if self.signature.same_rows else 1)

    def compute_partial(self, batch: Batch) -> PartialLoss:
        names = ("embeddings",) if self.signature.same_rows else ("embeddings", "ref_emb")
        whole = compare(PairingMode.GIVEN, batch.whole(), names, self.signature.same_labels)
        local_anchors = local_slice(batch.counts[names[0]], batch.rank)
        local_references = local_slice(batch.counts[names[-1]], batch.rank)
        is_for_all = self.route.placement is Placement.ALL or not batch.is_split
        mined = mine(self.miner, whole) if is_for_all else self._mine_local(whole, local_anchors)

        to_pml_order = [rotate(local.stop, -local.start) for local in (local_anchors, local_references)]
        renumbered = renumber(mined, *to_pml_order)
        for part in renumbered:
            setattr(part, MINED, (local_references.start, local_references.stop))
        return PartialLoss(result=renumbered)

    def _mine_local(self, whole: Comparison, local: slice) -> Indices:
        """The tuples of the anchors in `local`, with indices into the global batch."""
        if self.route.method is Method.WHOLE:
            return anchors_within(mine(self.miner, whole), local.start, local.stop)
        if local.stop > local.start:
            return shift_anchors(mine_in_chunks(self.miner, whole.part(local)), local.start)
        # Only the miner knows whether it returns pairs or triplets.
        return tuple(part[:0] for part in mine(self.miner, whole.part(slice(0, 1))))

    def non_finite_result(self, nan: Tensor) -> Indices:
        return no_tuples(nan.device)  # the loss will be NaN whatever is selected
