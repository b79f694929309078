"""A cross-batch memory that is identical on every rank."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..base.checks import LabelsLike, read_labels, read_matrix, whole_labels
from ..errors import InputError, InputTypeError
from ..pipeline.call import Call
from ..queues.pml_names import EmbeddingQueueOwner
from .arguments import LossPart, read_arguments
from .module import PmlModule
from .routing.catalog import require_miner
from .terms import queue_part, unwrap_miner


class CrossBatchMemory(EmbeddingQueueOwner, PmlModule):
    """pml's CrossBatchMemory on the global batch: enqueue every rank's rows, then compare with the queue.

    Args:
        loss: a pml pair or triplet loss.
        embedding_size: the width of a row.
        memory_size: the number of rows in the queue.
        miner: a pml miner, run between the anchors and the queue.
        efficient: evaluate only this rank's anchors. The results are the same either way.
        sharded: split the queue evenly across the ranks. The results are the same either way.
        check_labels: refuse labels that number each rank's own rows, as `arange(n)` does, in the first step.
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
        check_labels: bool = True,
        backend: str = "auto",
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(efficient, backend, group, timeout)
        if not isinstance(loss, nn.Module):
            raise InputTypeError(f"loss must be a pml pair or triplet loss, not a {type(loss).__name__}")
        if miner is not None:
            require_miner(unwrap_miner(miner))
        self.check_labels = check_labels
        self.loss = loss
        self.miner = miner
        self._make_queue(embedding_size, memory_size, sharded)
        self._check_options()

    @torch.compiler.disable
    def forward(
        self,
        embeddings: Tensor,
        labels: LabelsLike,
        indices_tuple: Any = None,
        enqueue_mask: LabelsLike | None = None,
    ) -> Tensor:
        """(rows, embedding_size), (rows,) -> the global loss, a scalar. Rows may differ between ranks.

        With a boolean `enqueue_mask` (rows,), the masked rows are enqueued and the others are the anchors.
        `indices_tuple` is added to the mined tuples; its positives and negatives are queue slots. In eval
        mode the value is the same, and the queue is left as it was.

        Collectives: two handshakes and one gather forward. None backward, unless the loss has parameters and
        `efficient` is on: then one handshake and one all-reduce. A sharded queue adds one handshake and two
        small all-reduces per pass over the queue, and a handshake and a reduce-scatter backward.
        """
        with self._checking_arguments(embeddings, labels) as comm:
            inputs, signature = read_arguments(embeddings, labels, indices_tuple, enqueue_mask=enqueue_mask)
            call = Call(inputs, self._terms(signature, inputs))
        return self._run(comm, call)

    @torch.compiler.disable
    def enqueue(self, embeddings: Tensor, labels: LabelsLike) -> None:
        """Write every rank's rows, in any mode. (rows, embedding_size), (rows,).

        Collectives: one handshake and one gather.
        """

        def read() -> dict[str, Tensor]:
            rows = read_matrix("embeddings", embeddings)
            checked = read_labels("labels", labels, "embeddings", rows)
            if checked is None:
                raise InputError("labels is None, but a CrossBatchMemory needs labels")
            return {"rows": rows, "labels": whole_labels(checked)}

        self._enqueue(embeddings, read)

    def _options(self) -> dict[str, object]:
        return super()._options() | ({"sharded": True} if self.queue.is_sharded else {})

    def _parts(self) -> list[LossPart]:
        return [queue_part(self, self.queue)]
