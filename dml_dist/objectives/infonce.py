"""Cross-entropy of each query's own document against all the other candidates."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..base.autograd import Number
from ..base.ids import NO_ID
from ..fused.grid import Layout
from ..fused.nested import NestedWalk
from ..fused.pairs import Pairs, as_number
from ..fused.reductions import LogSumExp, Sum, softplus
from ..fused.relations import Band, Labels, Partners, Relation, Side
from ..fused.score import DOT, Score
from .objective import Batch, Objective, Route, Tally


@dataclass
class InfoNCE(Objective):
    """Of "queries", "documents" and "negatives"; and "ids" and "negative_ids", which a rank may leave empty.

    With several widths, a query is one anchor for each of them, side by side.
    """

    route: Route
    learned: Mapping[Hashable, Any]
    symmetric: bool
    score: Score
    margin: float | None
    widths: tuple[int, ...]  # ascending, or none for the whole rows

    name = "InfoNCE"
    references = ("documents", "negatives")

    def __post_init__(self) -> None:
        self.gathered = None if self.symmetric else (*self.references, "ids", "negative_ids")

    def entries(self, batch: Batch) -> tuple[Tensor, Tensor]:
        rows = torch.cat([batch.all[name].detach() for name in self.references])
        return rows, torch.cat([_ids(batch, "ids", "documents"), _ids(batch, "negative_ids", "negatives")])

    def tally(self, batch: Batch, learned: Mapping[Hashable, Any]) -> Tally:
        count, layers = sum(batch.counts["queries"]), max(1, len(self.widths))
        if count == 0 or (batch.own["queries"].shape[0] == 0 and not self.symmetric):
            return Tally({"loss": 0}, local=max(count, 1))
        temperature, (first, *others) = as_number(learned["temperature"]), self._candidates(batch)
        rows = first.anchors.shape[0] * layers
        if isinstance(first.relation, Partners):
            self.spreads_nan = self.score.normalized  # as no cell is left out
            wrong, right = first.over(temperature).reduce(LogSumExp(Side.NEGATIVES), Sum(Side.POSITIVES))
            negatives, positives, limits = wrong.value, right.value, None
        else:
            scores = self._right_scores(batch)
            limits = None if self.margin is None else self._limits(batch, scores)
            negatives, positives = self._wrong(first, temperature, limits), scores / temperature
        if others:
            rest = (
                self._wrong(pairs, temperature, None if limits is None else limits[:rows]) for pairs in others
            )
            negatives = torch.cat([reduce(torch.logaddexp, rest, negatives[:rows]), negatives[rows:]])
        return Tally({"loss": first.total(softplus(negatives - positives))}, local=count)

    def finish(self, tally: Tally) -> Number:
        return tally.sums["loss"] / (tally.local * (1 + self.symmetric))

    def _candidates(self, batch: Batch) -> list[Pairs]:
        """The documents first. The negatives go with them, unless the documents are anchors too."""
        queries, start, has_ids = batch.own["queries"], batch.starts["queries"], any(batch.counts["ids"])
        sets: list[Any] = [[batch.all[name], None] for name in self.references]
        anchor_ids = None
        if has_ids or self.margin is not None or self.widths:
            # A document without an id gets one of its own, so that it still matches its query.
            ids = _ids(batch, "ids", "documents")
            sets[0][1] = ids.where(ids != NO_ID, torch.arange(1, len(ids) + 1, device=ids.device) + NO_ID)
            sets[1][1], anchor_ids = (
                _ids(batch, "negative_ids", "negatives"),
                sets[0][1][start : start + len(queries)],
            )
        if not any(batch.counts["negatives"]):
            del sets[1]
        elif not self.symmetric:
            sets = [[None if part[0] is None else torch.cat(part) for part in zip(*sets, strict=True)]]
        if batch.queue is not None and len(batch.queue.rows):
            sets.append(batch.queue[:2])

        found: list[Pairs] = []
        for refs, ids in sets:
            relation = Relation() if found else Partners(start)
            if anchor_ids is not None and (has_ids or not found):
                relation = Labels(anchor_ids, ids)
            found.append(self.pairs(batch, queries, refs, self.score, relation))
            if self.widths and (batch.queue is None or refs is not batch.queue.rows):
                walk: Any = partial(NestedWalk, self.widths, self.score)
                found[-1] = replace(found[-1], score=DOT, backend=walk, operands=batch.dtype)
        if self.symmetric:
            shared = len(found[0].refs) * max(1, len(self.widths))
            found[0].layout, found[0].peers, found[0].shared = Layout.BOTH, batch.peers, shared
        return found

    def _wrong(self, pairs: Pairs, temperature: Number, limits: Tensor | None) -> Tensor:
        """The log-sum-exp of the logits of some wrong answers."""
        if self.widths and not isinstance(pairs.backend, partial):  # a queue, which must be read in one pass
            narrow = (
                replace(pairs, anchors=pairs.anchors[:, :n], refs=pairs.refs[:, :n]) for n in self.widths
            )
            plain, count = replace(self, widths=()), len(self.widths)
            each = [
                plain._wrong(p, temperature, None if limits is None else limits[n::count])
                for n, p in enumerate(narrow)
            ]
            return torch.stack(each, 1).flatten()
        if limits is not None:
            pairs = replace(pairs, band=Band(pairs.walk, negatives_up_to=limits))
        if self.widths:
            return pairs.reduce(LogSumExp(Side.NEGATIVES, 1 / temperature))[0].value
        return pairs.over(temperature).reduce(LogSumExp(Side.NEGATIVES))[0].value

    def _right_scores(self, batch: Batch) -> Tensor:
        own = self._aligned(batch.own["queries"], batch.own["documents"], batch.dtype)
        if not self.symmetric or batch.peers is None:
            return torch.cat([own, own]) if self.symmetric else own
        # Every rank counts a share of every document's term, and only its owner reaches this score.
        everyone = self._aligned(batch.all["queries"].detach(), batch.all["documents"].detach(), batch.dtype)
        start = batch.starts["queries"] * max(1, len(self.widths))
        slope = torch.nn.functional.pad(own - own.detach(), (start, len(everyone) - start - len(own)))
        return torch.cat([own, torch.add(everyone, slope, alpha=batch.peers.size)])

    def _aligned(self, queries: Tensor, documents: Tensor, dtype: torch.dtype) -> Tensor:
        scores = []
        for width in self.widths or (queries.shape[1],):
            left, right = (rows[:, :width].to(dtype) for rows in (queries, documents))
            scores.append(
                torch.linalg.vecdot(
                    *(map(normalize, (left, right)) if self.score.normalized else (left, right))
                )
            )
        return torch.stack(scores, 1).flatten()

    def _limits(self, batch: Batch, scores: Tensor) -> Tensor:
        """A copy of the right answer is not above it, though a matrix product rounds it differently."""
        assert self.margin is not None
        rounding = 8 * torch.finfo(batch.dtype).eps * scores.detach().abs().clamp(min=1)
        return scores.detach() + (rounding + self.margin)


def _ids(batch: Batch, name: str, rows: str) -> Tensor:
    """Everybody's, with NO_ID for the rows of ranks that gave none."""
    ids, given, counts = batch.all[name], batch.counts[name], batch.counts[rows]
    if given == counts or not any(given):
        return ids if given == counts else ids.new_full((sum(counts),), NO_ID)
    parts = zip(ids.split(given), counts, strict=True)
    return torch.cat([part if len(part) else ids.new_full((count,), NO_ID) for part, count in parts])
