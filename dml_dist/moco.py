"""The loss of Momentum Contrast (He et al., 2020)."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import normalize

from .comm.agreement import agreement
from .comm.gradients import for_split_use, requiring_grad
from .comm.payload import Shard, gather_rows
from .eager import needs_grad
from .errors import UnsupportedError
from .evaluation import fusing
from .evaluation.plan import check_backend
from .fused.grid import Grid
from .fused.losses.infonce import infonce
from .fused.metric import Metric
from .fused.pairs import Pairs
from .has_queue import HasQueue
from .inputs import check_temperature, read_embeddings, require_aligned, require_matrix, tensor_facts
from .result import global_value, nan_unless_finite, not_a_number, sum_over_ranks


class MoCoLoss(HasQueue):
    """InfoNCE of each query with its own key, against a queue of earlier keys from every rank.

    Args:
        embedding_size: the width of a query and a key.
        memory_size: the number of keys in the queue.
        temperature: a positive number, or a Parameter with one element to learn it.
        backend: "auto", "blockwise" or "triton".
        group: the ranks that share the queue. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    def __init__(
        self,
        embedding_size: int,
        memory_size: int = 65536,
        temperature: float | Tensor = 0.07,
        *,
        backend: str = "auto",
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(group, timeout)
        check_temperature(temperature)
        self.temperature = temperature
        self.backend = backend
        self._make_queue(embedding_size, memory_size)
        self._route(None, None)

    def extra_repr(self) -> str:
        route = self._route(None, None)
        return f"temperature={self.temperature}, backend={self.backend!r}, evaluation=[InfoNCE: {route}]"

    @torch.compiler.disable
    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        """(rows, embedding_size) twice -> the mean loss over every rank's queries, a scalar.

        Both are normalised here, and keys get no gradient. The negatives are the keys written before this
        call; in training mode, every rank's keys are then enqueued. With an empty queue the loss is 0.

        Collectives: two headers and one gather forward. None backward, unless the temperature is
        learned: then one header and one all-reduce.
        """
        channel, queue = self._channel(queries), self.queue
        with agreement(channel) as header:
            for name, rows in (("queries", queries), ("keys", keys)):
                require_matrix(name, read_embeddings(name, rows))
                header.facts |= tensor_facts(name, rows)
            require_aligned("queries and keys", queries, keys)
            queue.admit("queries", queries)
            dtype = torch.promote_types(torch.promote_types(queries.dtype, keys.dtype), torch.float32)
            backend = fusing.load_backend(self._route(queries, dtype), queries.dtype)
            header.facts |= queue.facts() | {
                "grad mode": torch.is_grad_enabled(),
                "temperature is learned": needs_grad(self.temperature),
            }
            header.numbers = len(queries), needs_grad(queries), self._is_unsettled([queue])
        counts, wanted_grad, unsettled = zip(*(map(int, row) for row in header.by_rank), strict=True)
        if any(unsettled):
            self._settle(channel, [queue], list(self.parameters()))
        queue.require_room(sum(counts))

        with torch.autocast(channel.device.type, enabled=False):
            anchors = requiring_grad(queries.to(dtype)) if any(wanted_grad) else queries.to(dtype)
            partners = normalize(keys.detach().to(anchors))
            (all_keys,) = gather_rows(channel, [Shard(queue.as_stored(partners), counts)])
            temperature = fusing.as_number(self.temperature, anchors)
            sources = [anchors, temperature] if isinstance(temperature, Tensor) else [anchors]
            shared = []
            if needs_grad(temperature) and channel.size > 1:
                shared = list(for_split_use(channel, [], [], sources[1:])[1])
                temperature = shared[0]
            total = anchors.new_zeros(())

            def add_own_terms() -> list[Tensor]:
                nonlocal total
                if len(anchors) and queue.filled:
                    grid = Grid(
                        normalize(anchors), queue.contents()[0], Metric(normalized=False), raw_refs=True
                    )
                    grid.unnormalized = anchors, None
                    total = infonce(Pairs(grid, backend), partners, temperature)
                return [total]

            totals = sum_over_ranks(channel, nan_unless_finite([anchors, partners]), add_own_terms)
        if totals is None:
            return not_a_number(anchors, sources)
        if self.training:
            queue.write(all_keys, _no_labels(all_keys))
        factor = 1 / max(sum(counts), 1)
        slopes = [(total, channel.size * factor), *((tensor, 0.0) for tensor in (*sources, *shared))]
        return global_value(totals[0] * factor, anchors, slopes)

    @torch.compiler.disable
    def enqueue(self, keys: Tensor) -> None:
        """Normalise and write every rank's keys (rows, embedding_size), in any mode.

        Collectives: one header and one gather.
        """

        def read() -> tuple[Tensor, Tensor]:
            require_matrix("keys", read_embeddings("keys", keys))
            return normalize(keys.detach().to(torch.promote_types(keys.dtype, torch.float32))), _no_labels(
                keys
            )

        self._enqueue("keys", keys, read)

    def _route(self, queries: Tensor | None, dtype: torch.dtype | None) -> str:
        check_backend(self.backend)
        reason = "it wraps no pml loss" if self.backend == "pml" else None
        if self.backend == "triton":
            reason = fusing.why_triton_cannot_run(queries, dtype)
        if reason:
            raise UnsupportedError(f"backend={self.backend!r} cannot serve MoCoLoss: {reason}")
        return "triton" if self.backend == "triton" else "blockwise"


def _no_labels(rows: Tensor) -> Tensor:
    return torch.zeros(len(rows), dtype=torch.int64, device=rows.device)
