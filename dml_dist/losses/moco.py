"""The loss of Momentum Contrast (He et al., 2020)."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import normalize

from ..base.autograd import Number
from ..base.checks import read_matrix, read_temperature, require_aligned
from ..base.chunked import PartialLoss
from ..base.tensors import widen_dtype
from ..errors import InputError
from ..fused.backends import RowType
from ..fused.masks import AllNegative, PairType
from ..fused.reductions import Largest, LogSumExp, softplus
from ..fused.score import Score
from ..pipeline.call import Call, Inputs, QueueWrite, Term
from ..pipeline.module import DistributedModule
from ..pipeline.objective import Batch, Objective, Route, fused_route
from ..queues.pml_names import EmbeddingQueueOwner
from .stats import STATS, summed_stats


class MoCoLoss(EmbeddingQueueOwner, DistributedModule):
    """InfoNCE of each query with its own key, against a queue of earlier keys from every rank.

    Args:
        embedding_size: the width of a query and a key.
        memory_size: the number of keys in the queue.
        temperature: a positive number, or a Parameter with one element to learn it.
        sharded: split the queue evenly across the ranks. The results are the same either way.
        collect_stats: leave `accuracy`, `positive_score` and `hardest_negative_score` in `.stats`.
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
        sharded: bool = False,
        collect_stats: bool = False,
        backend: str = "auto",
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(group, timeout)
        if memory_size == 0:
            raise InputError(
                "memory_size is 0, but MoCoLoss takes its negatives from the queue alone. For negatives from "
                "the batch, as in MoCo v3, use InfoNCELoss(temperature)(queries, keys.detach())."
            )
        read_temperature(temperature, may_wait=True)
        self.temperature = temperature
        self.collect_stats = collect_stats
        self.backend = backend
        self._make_queue(embedding_size, memory_size, sharded)
        self._check_options()

    @torch.compiler.disable
    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        """(rows, embedding_size) twice -> the mean loss over every rank's queries, a scalar.

        Both are normalised here, and keys get no gradient. The negatives are the keys written before this
        call; in training mode, every rank's keys are then enqueued. With an empty queue the loss is 0.

        Collectives: two handshakes and one gather forward. None backward, unless the temperature is
        learned: then one handshake and one all-reduce. A sharded queue adds one handshake and two
        all-reduces of a few numbers for each query forward, and one handshake and one reduce-scatter
        backward.
        """
        with self._checking_arguments(queries) as comm:
            require_aligned("queries and keys", read_matrix("queries", queries), read_matrix("keys", keys))
            inputs = Inputs({"queries": queries, "keys": keys.detach().to(queries.device)})
            inputs.must_match["keys dtype"] = keys.dtype
            inputs.settings["temperature"] = self.temperature
            # Only now, so that `inputs.type` remains that of the arguments.
            inputs.rows["keys"] = normalize(inputs.rows["keys"].to(inputs.compute_dtype))
            call = Call(inputs, self._terms(inputs.type, self._checked_temperature(self.temperature)))
        return self._run(comm, call)

    @torch.compiler.disable
    def enqueue(self, keys: Tensor) -> None:
        """Normalise and write every rank's keys (rows, embedding_size), in any mode.

        Collectives: one handshake and one gather.
        """

        def read() -> dict[str, Tensor]:
            dtype = widen_dtype(read_matrix("keys", keys).dtype)
            return {"rows": normalize(keys.detach().to(dtype))}

        self._enqueue(keys, read)

    def _options(self) -> dict[str, object]:
        return {"backend": self.backend} | ({"sharded": True} if self.queue.is_sharded else {})

    def _route(self, rows: RowType | None) -> Route:
        return fused_route("MoCoLoss", self.backend, rows, sharded=self.queue.is_sharded)

    def _routes(self) -> list[tuple[str, Route]]:
        return [(MoCo.name, self._route(None))]

    def _terms(self, rows: RowType, temperature: Number) -> list[Term]:
        objective = MoCo(self._route(rows), temperature)
        objective.stats = STATS if self.collect_stats else ()
        return [Term(objective, queue=QueueWrite(self.queue, {"rows": ("keys",)}))]

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}, {super().extra_repr()}"


COSINE_WITH_KEYS = Score(normalized=True, unit_references=True)


class MoCo(Objective):
    """Reads the inputs "queries" and "keys". The keys are already normalised."""

    name = "InfoNCE"

    def __init__(self, route: Route, temperature: Number) -> None:
        self.route = route
        self.parameters = {"temperature": temperature}

    def compute_partial(self, batch: Batch) -> PartialLoss:
        assert batch.queue is not None
        queries, keys = batch.local["queries"], batch.local["keys"]
        scale = 1 / batch.parameters["temperature"]
        queued = batch.queue.columns["rows"]
        pairs = batch.pairs(queries, queued, COSINE_WITH_KEYS, AllNegative(), stored=True)
        for_stats = [Largest(PairType.NEGATIVES)] if self.stats else []
        wrong, *largest = pairs.times(scale).reduce(LogSumExp(PairType.NEGATIVES), *for_stats)
        right = scale * COSINE_WITH_KEYS.aligned(queries, keys)
        partial_loss = pairs.mean(softplus(wrong.value - right))
        if self.stats:
            hardest = (largest[0].value / scale).detach()
            partial_loss.stats = summed_stats(COSINE_WITH_KEYS, queries, keys, hardest, pairs.directions[0])
        return partial_loss
