"""InfoNCE for retrieval: queries, their documents, and hard negatives."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from ..base.autograd import Number
from ..base.checks import (
    check_number,
    read_embeddings,
    read_matrix,
    read_temperature,
    require_aligned,
    require_positive_int,
)
from ..base.chunked import PartialLoss
from ..base.ids import NO_ID, Ids, read_ids
from ..errors import InputError
from ..fused.backends import RowType
from ..fused.masks import MASKED, AllNegative, PairType, Partners, Relation, SameLabel
from ..fused.pairs import Pairs
from ..fused.reductions import Largest, LogSumExp, Sum, softplus
from ..fused.score import COSINE, DOT, Score
from ..fused.score_matrix import Layout, ScoreFilter
from ..pipeline.call import Call, Inputs, QueueWrite, Term
from ..pipeline.likely_mistakes import refuse_row_numbers
from ..pipeline.module import DistributedModule
from ..pipeline.objective import Batch, Method, Objective, Parameters, Route, fused_route
from ..queues.pml_names import EmbeddingQueueOwner
from .matryoshka import AtWidth, sum_over_widths
from .stats import STATS, rounding_error, summed_stats


class InfoNCELoss(EmbeddingQueueOwner, DistributedModule):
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
        check_labels: refuse ids that number each rank's own rows, as `arange(n)` does, in the first step.
        backend: "auto", "blockwise" or "triton".
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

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
        check_labels: bool = True,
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
        self.check_labels = check_labels
        self.backend = backend
        if memory_size != 0:
            self._make_queue(embedding_size, memory_size)  # type: ignore[arg-type]
        self._check_options()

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

        Collectives: two handshakes and one gather forward; one handshake, one reduce-scatter each for
        documents and negatives, and one all-reduce if the temperature is learned, backward. `symmetric` adds
        one handshake and two all-reduces of a few numbers for each document forward; or with `dims`, a
        reduce-scatter for the queries backward.
        """
        with self._checking_arguments(queries) as comm:
            inputs = self._read(queries, documents, negatives, ids, negative_ids)
            inputs.settings["temperature"] = self.temperature if temperature is None else temperature
            checked = self._checked_temperature(inputs.settings["temperature"])
            call = Call(inputs, self._terms(inputs.type, checked))
        return self._run(comm, call)

    @torch.compiler.disable
    def enqueue(self, documents: Tensor, ids: Ids | None = None) -> None:
        """Write every rank's documents (rows, embedding_size), in any mode.

        Collectives: one handshake and one gather.
        """

        def read() -> dict[str, Tensor]:
            if self.memory_size == 0:
                raise InputError("this InfoNCELoss has no queue: give it embedding_size and memory_size")
            rows = read_matrix("documents", documents)
            return {"rows": rows, "labels": read_ids("ids", ids, (len(rows),), rows.device)}

        self._enqueue(documents, read)

    def _read(
        self,
        queries: Tensor,
        documents: Tensor,
        negatives: Tensor | None,
        ids: Ids | None,
        negative_ids: Ids | None,
    ) -> Inputs:
        queries, documents = read_matrix("queries", queries), read_matrix("documents", documents)
        require_aligned("queries and documents", queries, documents)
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
        label_tensors = {
            "ids": read_ids("ids", ids, documents.shape[:-1], device),
            "negative_ids": read_ids("negative_ids", negative_ids, negatives.shape[:-1], device),
        }
        return Inputs(rows, label_tensors, flags={"has ids": ids is not None})

    def _options(self) -> dict[str, object]:
        names = "symmetric", "normalize", "false_negative_margin", "dims", "memory_size", "backend"
        return {name: getattr(self, name) for name in names}

    def _routes(self) -> list[tuple[str, Route]]:
        objective = self._objective(None, 1.0)
        return [(objective.name, objective.route)]

    def _terms(self, rows: RowType, temperature: Number) -> list[Term]:
        write = None
        if self.memory_size:
            sources = {"rows": ("documents", "negatives"), "labels": ("ids", "negative_ids")}
            write = QueueWrite(self.queue, sources)
        return [Term(self._objective(rows, temperature), queue=write)]

    def _objective(self, rows: RowType | None, temperature: Number) -> Objective:
        margin = self.false_negative_margin
        if margin is not None:
            check_number("false_negative_margin", margin)
            margin = float(margin)
        if self.dims is not None and (not isinstance(self.dims, Sequence) or not self.dims):
            raise InputError(f"dims must be a sequence of widths, not {self.dims!r}")
        for width in self.dims or ():
            require_positive_int("each of dims", width)
        not_triton = "the kernels take no dims and no margin" if self.dims or margin is not None else None
        route = fused_route("InfoNCELoss", self.backend, rows, not_triton=not_triton)
        return InfoNCE(
            route=route._replace(method=Method.BY_ROWS) if self.dims else route,
            parameters={"temperature": temperature},
            score=COSINE if self.normalize else DOT,
            symmetric=bool(self.symmetric),
            margin=margin,
            widths=sorted(self.dims or ()),
            stats=STATS if self.collect_stats else (),
        )


class Candidates(NamedTuple):
    """Candidate answers, from all ranks."""

    rows: Tensor
    ids: Tensor  # read only if some rank has given ids
    has_answers: bool = False  # True if they begin with every rank's right answers, in order
    is_queue: bool = False


@dataclass
class InfoNCE(Objective):
    """For each query: softplus(log-sum-exp of the wrong answers' logits - the right answer's logit)."""

    route: Route
    parameters: Parameters
    score: Score
    symmetric: bool
    margin: float | None
    widths: list[int]  # ascending, for Matryoshka. Empty without `dims`
    stats: Collection[str]

    name = "InfoNCE"

    def __post_init__(self) -> None:
        self.references = ["documents", "negatives", "ids", "negative_ids"]
        if self.symmetric and self.widths:
            self.references.append("queries")
        elif self.symmetric and self.margin is not None:
            self.constants = ["queries"]
        self.merges_across_ranks = self.symmetric and not self.widths

    def check_labels(self, batch: Batch) -> None:
        refuse_row_numbers(batch, min_views=1, name="ids")

    def compute_partial(self, batch: Batch) -> PartialLoss:
        scale = 1 / batch.parameters["temperature"]
        partial_loss = self._matryoshka(batch, scale) if self.widths else self._fused(batch, scale)
        if self.stats:
            partial_loss.stats = self._stats(batch)
        return partial_loss

    def _fused(self, batch: Batch, scale: Number) -> PartialLoss:
        queries = batch.local["queries"]
        limits = self._margin_limits(queries, batch.local["documents"])
        if self.symmetric and self.margin is not None:
            document_limits = self._margin_limits(batch.gathered["queries"], batch.gathered["documents"])
            limits = torch.cat([limits, document_limits])  # type: ignore[list-item]
        first, *others = _candidates(batch, separate_negatives=self.symmetric)
        # With `symmetric`, the documents are anchors too. Their results follow those of the queries.
        layout = Layout.BOTH if self.symmetric else Layout.ROWS
        pairs = self._pairs(batch, queries, first, limits, layout).times(scale)
        negatives, right = pairs.reduce(LogSumExp(PairType.NEGATIVES), Sum(PairType.POSITIVES))
        wrong = negatives.value
        for candidates in others:
            more_pairs = self._pairs(batch, queries, candidates, limits).times(scale)
            (more,) = more_pairs.reduce(LogSumExp(PairType.NEGATIVES))
            wrong = torch.logaddexp(wrong, pad(more.value, (0, len(wrong) - len(queries)), value=MASKED))
        return pairs.mean(softplus(wrong - right.value))

    def _matryoshka(self, batch: Batch, scale: Number) -> PartialLoss:
        queries, documents = batch.local["queries"], batch.local["documents"]
        candidates, *queues = _candidates(batch, separate_negatives=False)
        widths = []
        for width in self.widths:
            pair = queries[:, :width], documents[:, :width]
            limits, queued = self._margin_limits(*pair), None
            if queues:  # fused, which does not copy the queue
                pairs = self._pairs(batch, pair[0], queues[0], limits)
                queued = pairs.times(scale).reduce(LogSumExp(PairType.NEGATIVES))[0].value
            widths.append(AtWidth(width, self.score.aligned(*pair), limits, queued))
        directions = [(queries, candidates, widths)]
        if self.symmetric:
            all_queries = Candidates(batch.gathered["queries"], _document_ids(batch), has_answers=True)
            directions.append((documents, all_queries, [each._replace(queued=None) for each in widths]))
        options = {"normalize": self.score.normalized, "other_ranks_add": batch.is_split}
        total = sum(
            sum_over_widths(anchors, others.rows, _relation(batch, others), at_widths, scale, **options)
            for anchors, others, at_widths in directions
        )
        return PartialLoss({"loss": total}, {"loss": len(directions) * len(queries)})

    @torch.no_grad()
    def _stats(self, batch: Batch) -> dict[str, Number]:
        """Computed in a separate pass, since the margin does not apply to them."""
        width = max(self.widths, default=None)
        queries, documents = (batch.local[name][:, :width].detach() for name in ("queries", "documents"))
        sets = _candidates(batch, separate_negatives=True)
        by_set = [self._pairs(batch, queries, candidates, None) for candidates in sets]
        maxima = [pairs.reduce(Largest(PairType.NEGATIVES))[0].value for pairs in by_set]
        hardest = torch.stack(maxima).amax(0)
        return summed_stats(self.score, queries, documents, hardest, by_set[0].directions[0])

    def _pairs(
        self,
        batch: Batch,
        queries: Tensor,
        candidates: Candidates,
        limits: Tensor | None,
        layout: Layout = Layout.ROWS,
    ) -> Pairs:
        """The pairs with the candidates truncated to the queries' width, without scores above `limits`."""
        rows, width = candidates.rows, queries.shape[1]
        rows = rows if rows.shape[1] == width else rows[:, :width]
        relation = _relation(batch, candidates)
        pairs = batch.pairs(queries, rows, self.score, relation, layout, stored=candidates.is_queue)
        if limits is None:
            return pairs
        return pairs.within(ScoreFilter(negatives_up_to=limits[: pairs.matrix.size]))

    @torch.no_grad()
    def _margin_limits(self, queries: Tensor, documents: Tensor) -> Tensor | None:
        """For each pair, the highest score that a wrong answer may have and still count."""
        if self.margin is None:
            return None
        tolerance = rounding_error(self.score, queries, documents) + self.margin
        return self.score.aligned(queries, documents) + tolerance


def _candidates(batch: Batch, separate_negatives: bool) -> list[Candidates]:
    """The documents, then the negatives, then the queue. The first two are joined where they may be."""
    documents = Candidates(batch.gathered["documents"], _document_ids(batch), has_answers=True)
    negatives = Candidates(batch.gathered["negatives"], batch.gathered["negative_ids"])
    sets = [documents, negatives] if len(negatives.rows) else [documents]
    if len(sets) == 2 and not separate_negatives:
        ids = torch.cat([documents.ids, negatives.ids]) if batch.flags["has ids"] else documents.ids
        sets = [Candidates(torch.cat([documents.rows, negatives.rows]), ids, has_answers=True)]
    if batch.queue is not None and len(batch.queue.columns["rows"]):
        columns = batch.queue.columns
        sets.append(Candidates(columns["rows"][:], columns["labels"][:], is_queue=True))
    return sets


def _relation(batch: Batch, candidates: Candidates) -> Relation:
    """Which candidates are right for this rank's rows, which are wrong, and which share the answer's id."""
    start, same_id = batch.starts["queries"], None
    if batch.flags["has ids"]:
        ids = _document_ids(batch)[start : start + len(batch.local["queries"])]
        same_id = SameLabel(ids, candidates.ids)
    return Partners(start, same_id) if candidates.has_answers else same_id or AllNegative()


def _document_ids(batch: Batch) -> Tensor:
    """A document without an id gets a unique one, which matches its own query and nothing else."""
    ids = batch.gathered["ids"]
    if not batch.flags["has ids"]:
        return ids
    return ids.where(ids != NO_ID, torch.arange(1, len(ids) + 1, device=ids.device) + NO_ID)
