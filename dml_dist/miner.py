"""Any pml miner, on the global batch."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .base.checks import LabelsLike, read_matrix
from .base.tuples import Indices
from .errors import InputError, InputTypeError
from .pipeline.call import Call, Term
from .pipeline.module import DistributedModule
from .pml.arguments import PLAIN_CALL, Form, read_arguments
from .pml.catalog import require_miner
from .pml.miners import PmlMiner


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
