"""Any pml miner, on the global batch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .base.checks import Indices, Labels, require_matrix
from .errors import InputError, InputTypeError
from .pipeline.inputs import Inputs, Term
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
        labels: Labels | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Labels | None = None,
        *,
        emb: Tensor | None = None,
    ) -> Indices:
        """(rows, width), (rows,) -> pml's index tuple. `emb` is pml's name for `embeddings`.

        Indices number this rank's rows first, then the other ranks' in rank order.
        Collectives: one header and one gather; one more header with efficient=True; one broadcast for
        a miner that may draw at random.
        """
        twice = emb is not None and embeddings is not None
        with torch.no_grad():
            return self._call(
                self._read, emb if embeddings is None else embeddings, labels, ref_emb, ref_labels, twice
            )

    def _read(
        self, rows: Any, labels: Any, ref_emb: Any, ref_labels: Any, twice: bool
    ) -> tuple[Inputs, list[Term]]:
        if twice:
            raise InputTypeError("pass either embeddings or emb, not both")
        inputs, form = read_arguments(rows, labels, None, ref_emb, ref_labels)
        require_matrix("embeddings", rows)
        if labels is None:
            raise InputError("labels is None, but a miner needs labels")
        return inputs, self._terms(form)

    def _options(self) -> dict[str, object]:
        return {"efficient": bool(self.efficient)}

    def _terms(self, form: Form = PLAIN_CALL) -> list[Term]:
        return [Term(PmlMiner(self.miner, self.efficient, form))]
