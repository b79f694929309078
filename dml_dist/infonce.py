"""InfoNCE for retrieval: queries, their documents, and hard negatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .base.autograd import Number
from .base.checks import (
    check_number,
    read_embeddings,
    read_matrix,
    read_temperature,
    require_aligned,
    require_positive_int,
)
from .base.ids import read_ids
from .errors import InputError
from .fused.backends import RowType
from .fused.score import COSINE, DOT
from .objectives.infonce import InfoNCE
from .objectives.matryoshka import Matryoshka
from .objectives.objective import Objective
from .objectives.routes import Method, own_route
from .objectives.stats import STATS
from .pipeline.call import Call, Inputs, QueueWrite, Term, Timing
from .pipeline.has_queue import HasQueue

Ids = Tensor | Sequence[Any]


class InfoNCELoss(HasQueue):
    """The mean cross-entropy of score / temperature over all queries. Document i is right for query i.

    The other candidates are every rank's documents and negatives, and the queue.

    Args:
        temperature: a positive number, or a Parameter with one element to learn it.
        symmetric: the mean of that and its mirror image, in which each document picks its query.
        normalize: scores are cosines, or else dot products.
        false_negative_margin: a candidate whose score is above the right answer's plus this is left out.
        dims: Matryoshka widths. The loss is summed over these leading widths, each normalised anew.
        embedding_size, memory_size: the width and rows of a queue of earlier documents and negatives.
        collect_stats: leave `accuracy`, `positive_score` and `hardest_negative_score` in `.stats`.
        backend: "auto", "blockwise" or "triton".
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    collect_stats = False  # for pickles from before there was one

    def __init__(
        self,
        temperature: float | Tensor = 0.05,
        *,
        symmetric: bool = False,
        normalize: bool = True,
        false_negative_margin: float | None = None,
        dims: Sequence[int] | None = None,
        embedding_size: int | None = None,
        memory_size: int = 0,
        collect_stats: bool = False,
        backend: str = "auto",
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(group, timeout)
        read_temperature(temperature, may_wait=True)
        self.temperature = temperature
        self.symmetric = symmetric
        self.normalize = normalize
        self.false_negative_margin = false_negative_margin
        self.dims = dims
        self.collect_stats = collect_stats
        self.backend = backend
        if memory_size != 0:
            self._make_queue(embedding_size, memory_size)  # type: ignore[arg-type]
        self._terms()

    @torch.compiler.disable
    def forward(
        self,
        queries: Tensor,
        documents: Tensor,
        negatives: Tensor | None = None,
        *,
        ids: Ids | None = None,
        negative_ids: Ids | None = None,
        temperature: float | Tensor | None = None,
    ) -> Tensor:
        """(rows, width) twice -> the global loss, a scalar. Rows may differ between ranks.

        `negatives` is (rows, n, width) or (any count, width); ranks may have different counts, or none.
        `ids` and `negative_ids` are integers or strings, shaped like the rows: a candidate with document i's
        id is neither right nor wrong for query i. `temperature` replaces the module's for this call.
        In training mode, the documents and then the negatives are enqueued after scoring.

        Collectives: two headers and one gather forward; one header, one reduce-scatter each for documents
        and negatives, and one all-reduce if the temperature is learned, backward. `symmetric` adds two
        headers and two all-reduces of a few numbers for each document forward; or with `dims`, a
        reduce-scatter for the queries backward.
        """
        with self._reading(queries) as channel:
            inputs = self._read(queries, documents, negatives, ids, negative_ids)
            inputs.settings["temperature"] = self.temperature if temperature is None else temperature
            checked = self._checked_temperature(inputs.settings["temperature"])
            call = Call(inputs, self._terms(inputs.type, checked))
        return self._run(channel, call)

    @torch.compiler.disable
    def enqueue(self, documents: Tensor, ids: Ids | None = None) -> None:
        """Write every rank's documents (rows, embedding_size), in any mode.

        Collectives: one header and one gather.
        """
        with self._reading(documents, method=".enqueue") as channel:
            if self.memory_size == 0:
                raise InputError("this InfoNCELoss has no queue: give it embedding_size and memory_size")
            rows = read_matrix("documents", documents).detach()
            tags = {"ids": read_ids("ids", ids, (len(rows),), rows.device)}
            call = self._enqueueing(Inputs({"documents": rows}, tags))
        self._run(channel, call)

    def _read(
        self,
        queries: Tensor,
        documents: Tensor,
        negatives: Tensor | None,
        ids: Ids | None,
        negative_ids: Ids | None,
    ) -> Inputs:
        require_aligned(
            "queries and documents", read_matrix("queries", queries), read_matrix("documents", documents)
        )
        device, width = queries.device, queries.shape[1]
        if negatives is None:
            negatives = documents.new_empty(0, width)
        read_embeddings("negatives", negatives)
        if negatives.ndim > 3 or negatives.shape[-1] != width:
            raise InputError(f"negatives has shape {tuple(negatives.shape)}, but queries has width {width}")
        if self.dims and max(self.dims) > width:
            raise InputError(f"dims has {max(self.dims)}, but queries has width {width}")
        rows = {
            "queries": queries,
            "documents": documents.to(device),
            "negatives": negatives.flatten(0, -2).to(device),
        }
        tags = {
            "ids": read_ids("ids", ids, documents.shape[:-1], device),
            "negative_ids": read_ids("negative_ids", negative_ids, negatives.shape[:-1], device),
        }
        return Inputs(rows, tags, flags={"has ids": ids is not None})

    def _options(self) -> dict[str, object]:
        names = "symmetric", "normalize", "false_negative_margin", "dims", "memory_size", "backend"
        return {name: getattr(self, name) for name in names}

    def _terms(self, rows: RowType | None = None, temperature: Number = 1.0) -> list[Term]:
        write = None
        if self.memory_size:
            write = QueueWrite(
                self.queue, Timing.AFTER_SCORING, ("documents", "negatives"), ("ids", "negative_ids")
            )
        objective = self._objective(rows, temperature)
        objective.stats = STATS if self.collect_stats else ()
        return [Term(objective, queue=write)]

    def _objective(self, rows: RowType | None, temperature: Number) -> Objective:
        margin = self.false_negative_margin
        if margin is not None:
            check_number("false_negative_margin", margin)
            margin = float(margin)
        if self.dims is not None and (not isinstance(self.dims, Sequence) or not self.dims):
            raise InputError(f"dims must be a sequence of widths, not {self.dims!r}")
        for width in self.dims or ():
            require_positive_int("each of dims", width)

        method = Method.BY_ROWS if self.dims else Method.BLOCKWISE
        not_triton = "the kernels take no dims and no margin" if self.dims or margin is not None else None
        route = own_route("InfoNCELoss", self.backend, rows, method=method, not_triton=not_triton)
        shared = (
            route,
            {"temperature": temperature},
            COSINE if self.normalize else DOT,
            bool(self.symmetric),
            margin,
        )
        return Matryoshka(*shared, tuple(sorted(self.dims))) if self.dims else InfoNCE(*shared)
