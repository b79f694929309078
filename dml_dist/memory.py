"""A cross-batch memory that is identical on every rank."""

from typing import Any

import torch
from pytorch_metric_learning.miners import BaseMiner
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .engine import DistributedLoss
from .errors import InputError, InputTypeError
from .evaluation.terms import Term, View
from .has_queue import HasQueue
from .inputs import Labels, read_inputs, require_matrix, whole_labels


class CrossBatchMemory(DistributedLoss, HasQueue):
    """pml's CrossBatchMemory on the global batch: enqueue every rank's rows, then compare with the queue.

    Args:
        loss: a pml pair or triplet loss.
        embedding_size: the width of a row.
        memory_size: the number of rows in the queue.
        miner: a pml miner, run between the anchors and the queue.
        efficient: evaluate only this rank's anchors. The results are the same either way.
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
        backend: str = "auto",
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(efficient, backend, group, timeout)
        if miner is not None and not isinstance(miner, BaseMiner):
            raise InputTypeError(f"miner must extend pml's BaseMiner, not be a {type(miner).__name__}")
        self.loss = loss
        self.miner = miner
        self._make_queue(embedding_size, memory_size)
        self._plans()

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
        and `efficient` is on: then one header and one all-reduce.
        """
        return self._evaluate(
            embeddings, lambda: read_inputs(embeddings, labels, indices_tuple, enqueue_mask=enqueue_mask)
        )

    @torch.compiler.disable
    def enqueue(self, embeddings: Tensor, labels: Labels) -> None:
        """Write every rank's rows, in any mode. (rows, embedding_size), (rows,).

        Collectives: one header and one gather.
        """

        def read() -> tuple[Tensor, Tensor]:
            inputs = read_inputs(embeddings, labels)
            require_matrix("embeddings", embeddings)
            if inputs.labels is None:
                raise InputError("labels is None, but a CrossBatchMemory needs labels")
            return embeddings, whole_labels(inputs.labels)

        self._enqueue("embeddings", embeddings, read)

    def _terms(self) -> list[Term]:
        return [Term(self.loss, View.QUEUE, self.miner, ring=self.queue)]
