"""InfoNCE summed over leading widths of the rows, as a plain function of a chunk of anchors."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number
from ..base.by_rows import cell_budget, tally_by_rows
from ..base.cuts import spans
from ..base.tally import Tally
from ..fused.cells import Cells, above
from ..fused.operations import SMALLEST_NORM, dot_products
from ..fused.reductions import logsumexp, softplus
from ..fused.relations import Partners, Side
from ..fused.score import Score
from .batch import Batch
from .candidates import Candidates, candidate_sets, document_ids, margin_limits, queries_of
from .objective import Learned, Objective
from .routes import Route
from .stats import infonce_stats


class Segments(NamedTuple):
    """Rows, cut at the widths."""

    columns: tuple[Tensor, ...]  # those that each width adds to the one before
    scales: Tensor  # (widths, rows): the factors that normalise each width's products


class AtWidth(NamedTuple):
    """What is known of each anchor at one width, before it meets the candidates."""

    right: Tensor  # its score with the right answer
    limits: Tensor | None  # the highest score that a wrong answer may have
    queued: Tensor | None  # the log-sum-exp of its logits with the queue


class Question(NamedTuple):
    """One direction of the loss."""

    anchors: Segments
    candidates: Segments
    widths: list[AtWidth]
    gain: Number


def cross_entropies(relation: Partners, rows: slice, question: Question) -> Tally:
    """The sum over the anchors `rows` and over the widths. Each width builds on the last one's products."""
    anchors, candidates, widths, gain = question
    segments = zip(anchors.columns, candidates.columns, strict=True)
    products = list(accumulate(dot_products(left[rows], right) for left, right in segments))
    left_out = relation.dropped(Side.NEGATIVES, rows, slice(0, products[0].shape[1]), products[0])
    total: Number = 0
    for number, (right, limits, queued) in enumerate(widths):
        # The anchors' scales go into the gain, which saves a pass over the cells.
        scales = anchors.scales[number, rows, None]
        cells = Cells(products[number] * candidates.scales[number], left_out)
        if limits is not None:
            cells = cells.without(above(cells.scores * scales, limits[rows, None]))
        wrong = logsumexp(cells.logits(scales * gain))
        if queued is not None:
            wrong = torch.logaddexp(wrong, queued[rows])
        total = total + softplus(wrong - gain * right[rows]).sum()
    return Tally({"loss": total})


@dataclass
class Matryoshka(Objective):
    """Of InfoNCE's arguments."""

    route: Route
    learned: Learned
    score: Score
    symmetric: bool
    margin: float | None
    widths: tuple[int, ...]  # ascending

    name = "InfoNCE"

    def __post_init__(self) -> None:
        self.references = ["documents", "negatives", "ids", "negative_ids"]
        if self.symmetric:
            self.references.append("queries")

    def tally(self, batch: Batch, learned: Learned) -> Tally:
        gain = 1 / learned["temperature"]
        candidates, *queues = candidate_sets(batch, apart=False)
        widths = [self._at_width(batch, width, queues, gain) for width in self.widths]
        tally = self._direction(batch, batch.own["queries"], candidates, widths, gain)
        if self.symmetric:
            all_queries = Candidates(batch.all["queries"], document_ids(batch))
            without_queue = [each._replace(queued=None) for each in widths]
            tally.add(self._direction(batch, batch.own["documents"], all_queries, without_queue, gain))
        if self.stats:
            tally.stats = infonce_stats(batch, self.score, self.widths[-1])
        return tally

    def _at_width(self, batch: Batch, width: int, queues: list[Candidates], gain: Number) -> AtWidth:
        queries = batch.own["queries"][:, :width]
        documents = batch.own["documents"][:, :width]
        limits = None if self.margin is None else margin_limits(self.score, queries, documents, self.margin)
        queued = None
        if queues:  # the fused way, which does not copy a queue
            narrow = queues[0]._replace(rows=queues[0].rows[:][:, :width])
            queued = queries_of(batch, queries, self.score, limits).logsumexp(narrow, gain)
        return AtWidth(self.score.aligned(queries, documents), limits, queued)

    def _direction(
        self, batch: Batch, anchors: Tensor, candidates: Candidates, widths: list[AtWidth], gain: Number
    ) -> Tally:
        question = Question(self._segments(anchors), self._segments(candidates.rows[:]), widths, gain)
        function = partial(cross_entropies, queries_of(batch, anchors, self.score, None).partners(candidates))
        cells_per_anchor = max(1, len(candidates.rows) * len(widths))
        chunks = spans(len(anchors), max(1, 4 * cell_budget(anchors) // cells_per_anchor))
        found = tally_by_rows(function, chunks, question, name=self.name, other_ranks_add=batch.is_shared)
        return Tally({"loss": found.sums.get("loss", 0)}, {"loss": len(anchors)})

    def _segments(self, rows: Tensor) -> Segments:
        sizes = [stop - start for start, stop in pairwise([0, *self.widths, rows.shape[1]])]
        columns = rows.split(sizes, dim=1)[:-1]
        if not self.score.normalized:
            return Segments(columns, rows.new_ones(len(self.widths), len(rows)))
        squares = torch.stack([(segment * segment).sum(1) for segment in columns]).cumsum(0)
        return Segments(columns, squares.clamp(min=SMALLEST_NORM**2).rsqrt())
