"""InfoNCE summed over leading widths of the rows, as a plain function of a chunk of anchors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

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

Named = dict[object, Tensor]


@dataclass
class Matryoshka(Objective):
    """Of InfoNCE's arguments. Each width adds only its further columns to the last width's products."""

    route: Route
    learned: Learned
    score: Score
    symmetric: bool
    margin: float | None
    widths: tuple[int, ...]  # ascending

    name = "InfoNCE"

    def __post_init__(self) -> None:
        self.references = ["documents", "negatives", "ids", "negative_ids"]
        self.references += ["queries"] if self.symmetric else []

    def tally(self, batch: Batch, learned: Learned) -> Tally:
        queries, documents = batch.own["queries"], batch.own["documents"]
        gain = queries.new_ones(()) / learned["temperature"]
        # Both are (widths, queries).
        right = torch.stack([self.score.aligned(queries[:, :n], documents[:, :n]) for n in self.widths])
        limits = None
        if self.margin is not None:
            limits = torch.stack(
                [
                    margin_limits(self.score, queries[:, :n], documents[:, :n], self.margin)
                    for n in self.widths
                ]
            )

        shared: Named = {"gain": gain, "right": right}
        if limits is not None:
            shared["limits"] = limits
        candidates, *queue = candidate_sets(batch, apart=False)
        queued: Named = {"queued": self._queued(batch, queue[0], limits, gain)} if queue else {}
        tally = self._direction(batch, queries, candidates, shared | queued)
        if self.symmetric:
            all_queries = Candidates(batch.all["queries"], document_ids(batch))
            tally.add(self._direction(batch, documents, all_queries, shared))
        return tally

    def _terms(self, wrong: Partners, rows: slice, inputs: Mapping[object, Tensor]) -> Tally:
        """The anchors `rows` against all the candidates, at every width."""
        products: Tensor | None = None
        total: Number = 0
        for number in range(len(self.widths)):
            anchors, candidates = inputs["anchors", number][rows], inputs["candidates", number]
            further = dot_products(anchors, candidates)
            products = further if products is None else products + further
            if number == 0:
                left_out = wrong.dropped(Side.NEGATIVES, rows, slice(0, len(candidates)), products.detach())
            anchor_scales = inputs["anchor scales"][number, rows, None]
            scaled = products * inputs["candidate scales"][number]
            cells = Cells(scaled, left_out)
            if "limits" in inputs:
                cells = cells.without(above(scaled * anchor_scales, inputs["limits"][number, rows, None]))
            others = logsumexp(cells.logits(anchor_scales * inputs["gain"]))
            if "queued" in inputs:
                others = torch.logaddexp(others, inputs["queued"][number, rows])
            total = total + softplus(others - inputs["gain"] * inputs["right"][number, rows]).sum()
        return Tally({"loss": total})

    def _direction(self, batch: Batch, anchors: Tensor, candidates: Candidates, shared: Named) -> Tally:
        inputs = shared | self._segments("anchor", anchors) | self._segments("candidate", candidates.rows[:])
        wrong = queries_of(batch, anchors, self.score, None).partners(candidates)
        # The graph of a chunk holds a few matrices for each width.
        height = max(1, 4 * cell_budget(anchors) // max(1, len(candidates.rows) * len(self.widths)))
        chunks = spans(len(anchors), height)
        found = tally_by_rows(
            partial(self._terms, wrong),
            chunks,
            inputs,
            name=self.name,
            other_ranks_add=batch.peers is not None,
        )
        return Tally({"loss": found.sums.get("loss", 0)}, {"loss": len(anchors)})

    def _segments(self, side: str, rows: Tensor) -> Named:
        """The columns that each width adds, and (widths, rows) factors that normalise the products."""
        sizes = [stop - start for start, stop in pairwise([0, *self.widths, rows.shape[1]])]
        segments = rows.split(sizes, dim=1)[:-1]
        scales = rows.new_ones(len(self.widths), len(rows))
        if self.score.normalized:
            squares = torch.stack([(segment * segment).sum(1) for segment in segments]).cumsum(0)
            scales = squares.clamp(min=SMALLEST_NORM**2).rsqrt()
        return {
            f"{side} scales": scales,
            **{(f"{side}s", number): each for number, each in enumerate(segments)},
        }

    def _queued(self, batch: Batch, queue: Candidates, limits: Tensor | None, gain: Tensor) -> Tensor:
        """(widths, queries): the log-sum-exp over the queue. It is fused, so the queue is not copied."""
        found = []
        for number, width in enumerate(self.widths):
            queries = queries_of(
                batch, batch.own["queries"][:, :width], self.score, None if limits is None else limits[number]
            )
            found.append(queries.logsumexp(queue._replace(rows=queue.rows[:][:, :width]), gain))
        return torch.stack(found)
