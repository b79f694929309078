"""A cross-batch memory that is identical on every rank."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .base.checks import Labels, read_labels, read_matrix, whole_labels
from .errors import InputError, InputTypeError
from .pipeline.has_queue import HasQueue
from .pipeline.inputs import Inputs, Term
from .pml.arguments import read_arguments
from .pml.catalog import require_miner
from .pml.comparison import View
from .pml.module import PmlModule
from .pml.terms import Part


class CrossBatchMemory(PmlModule, HasQueue):
    """pml's CrossBatchMemory on the global batch: enqueue every rank's rows, then compare with the queue.

    Args:
        loss: a pml pair or triplet loss.
        embedding_size: the width of a row.
        memory_size: the number of rows in the queue.
        miner: a pml miner, run between the anchors and the queue.
        efficient: evaluate only this rank's anchors. The results are the same either way.
        sharded: keep about 1/W of the queue on each rank. The results are the same either way.
        backend: "auto", "pml", "blockwise" or "triton".
        group: the ranks that share the queue. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    def __init__(
        self,
        loss: nn.Module,
        embedding_size: int,
        memory_size: int = 1024,
        miner: nn.Module | None = None,
        *,
        efficient: bool = True,
        sharded: bool = False,
        backend: str = "auto",
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(efficient, backend, group, timeout)
        if not isinstance(loss, nn.Module):
            raise InputTypeError(f"loss must be a pml pair or triplet loss, not a {type(loss).__name__}")
        if miner is not None:
            require_miner(miner)
        self.loss = loss
        self.miner = miner
        self._make_queue(embedding_size, memory_size, sharded)
        self._terms()

    @torch.compiler.disable
    def forward(
        self,
        embeddings: Tensor,
        labels: Labels,
        indices_tuple: Any = None,
        enqueue_mask: Labels | None = None,
    ) -> Tensor:
        """(rows, embedding_size), (rows,) -> the global loss, a scalar. Rows may differ between ranks.

        With a boolean `enqueue_mask` (rows,), the masked rows are enqueued and the others are the anchors.
        `indices_tuple` is added to the mined tuples; its positives and negatives are queue slots.
        In eval mode the value is the same, and the queue is left as it was.

        Collectives: two headers and one gather forward. None backward, unless the loss has parameters
        and `efficient` is on: then one header and one all-reduce. A sharded queue adds one header and one
        gather of a few numbers for each anchor to each walk, and one header and one all-to-all backward.
        """
        return self._call(self._read, embeddings, labels, indices_tuple, enqueue_mask)

    @torch.compiler.disable
    def enqueue(self, embeddings: Tensor, labels: Labels) -> None:
        """Write every rank's rows, in any mode. (rows, embedding_size), (rows,).

        Collectives: one header and one gather.
        """
        self._call(self._read_entries, embeddings, labels, method=".enqueue")

    def _read(self, embeddings: Any, labels: Any, indices: Any, mask: Any) -> tuple[Inputs, list[Term]]:
        inputs, form = read_arguments(embeddings, labels, indices, enqueue_mask=mask)
        return inputs, self._terms(inputs, form)

    def _read_entries(self, embeddings: Any, labels: Any) -> tuple[Inputs, list[Term]]:
        rows = read_matrix("embeddings", embeddings).detach()
        if (labels := read_labels("labels", labels, "embeddings", rows)) is None:
            raise InputError("labels is None, but a CrossBatchMemory needs labels")
        return self._enqueueing(Inputs({"embeddings": rows}, {"labels": whole_labels(labels)}))

    def _options(self) -> dict[str, Any]:
        return super()._options() | ({"sharded": True} if self.queue.is_sharded else {})

    def _parts(self) -> list[Part]:
        return [Part(self.loss, View.QUEUE, self.miner, queue=self.queue)]
