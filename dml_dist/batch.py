"""The global batch: gathering it, and viewing it as anchors and references."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .comm.absence import name_ranks
from .comm.channel import Channel
from .comm.gradients import for_replicated_use, for_split_use, requiring_grad
from .comm.payload import Shard, gather_rows, own_span
from .errors import InputError, RankMismatchError
from .evaluation.comparison import Comparison, between, groups
from .evaluation.terms import Term, View
from .inputs import LABEL_TYPES, NO_LABELS, Indices, Inputs, Sizes


@dataclass
class Rows:
    """One argument: the rows evaluated on this rank, and everybody's (None if they were not needed)."""

    mine: Tensor
    all: Any
    counts: Sequence[int]


class GlobalBatch:
    """Every rank's inputs, in rank order, with embeddings in the dtype of the computation.

    Collectives: one gather, unless neither `rows` nor `tuples` is wanted.
    """

    def __init__(
        self, channel: Channel, inputs: Inputs, sizes: Sequence[Sizes], *, rows: bool, tuples: bool
    ) -> None:
        self.channel, self.inputs, self.sizes = channel, inputs, sizes
        self.counts, self.ref_counts = [s.rows for s in sizes], [s.ref_rows for s in sizes]
        labels = reconciled(channel, "labels", inputs.labels, [s.label_type for s in sizes])
        ref_labels = reconciled(channel, "ref_labels", inputs.ref_labels, [s.ref_label_type for s in sizes])
        arguments = {
            "embeddings": (inputs.embeddings, self.counts),
            "labels": (labels, self.counts),
            "ref_emb": (inputs.ref_emb, self.ref_counts),
            "ref_labels": (ref_labels, self.ref_counts),
            "enqueue_mask": (inputs.enqueue_mask, self.counts),
            "row_indices": (inputs.row_indices, self.counts),
        }
        shards = {name: Shard(mine, counts) for name, (mine, counts) in arguments.items() if mine is not None}
        moving = dict(shards) if rows or channel.size == 1 else {}

        self.tuple_counts = [s.positive_tuples for s in sizes], [s.negative_tuples for s in sizes]
        own_tuples = (
            [] if inputs.indices is None else groups(between(inputs.indices, 0, len(inputs.embeddings)))
        )
        self.tuples = [torch.stack(group, dim=1) for group in own_tuples]
        self.has_all_tuples = tuples
        if tuples:
            moving |= {f"tuples {i}": Shard(t, self.tuple_counts[i]) for i, t in enumerate(self.tuples)}

        gathered = dict(zip(moving, gather_rows(channel, list(moving.values())), strict=True))
        self.tuples = [gathered.get(f"tuples {i}", own) for i, own in enumerate(self.tuples)]
        self.arguments = {
            name: Rows(mine, gathered.get(name), counts) for name, (mine, counts) in shards.items()
        }
        self.needs_grad = {
            "embeddings": any(s.needs_grad for s in sizes),
            "ref_emb": inputs.ref_emb is not None and any(s.ref_needs_grad for s in sizes),
        }
        for name, needed in self.needs_grad.items():
            if argument := self.arguments.get(name):
                mine = argument.mine.to(inputs.compute_dtype)
                argument.mine = requiring_grad(mine) if needed else mine
                argument.all = None if argument.all is None else argument.all.to(mine.dtype)

    @property
    def embeddings(self) -> list[Rows]:
        return [self.arguments[name] for name in self.needs_grad if name in self.arguments]

    def replicated(self) -> "Perspective":
        """All the anchors, for a result that every rank computes whole."""
        arguments = {}
        for name, rows in self.arguments.items():
            everything = rows.all
            if self.needs_grad.get(name):
                shard = Shard(rows.mine, rows.counts)
                alone = self.channel.size == 1
                everything = rows.mine if alone else for_replicated_use(self.channel, shard, rows.all)
            arguments[name] = Rows(everything, everything, rows.counts)
        return Perspective(self, arguments, slice(0, sum(self.counts)))

    def split(
        self, views: Sequence[View], parameters: Sequence[Tensor]
    ) -> tuple["Perspective", Sequence[Tensor], list[Tensor]]:
        """This rank's anchors; stand-ins for `parameters`; and the tensors that backward must reach."""
        second = "embeddings" if self.inputs.ref_emb is None else "ref_emb"
        references = {
            View.GIVEN: [second],
            View.QUEUE: [],
            View.FORWARD: [second],
            View.BACKWARD: ["embeddings"],
            View.STACKED: ["embeddings", second],
        }
        used = {name for view in views for name in references[view]}
        names = [name for name, needed in self.needs_grad.items() if needed and name in used]
        arguments, shared = dict(self.arguments), []
        if names or parameters:
            rows = [arguments[name] for name in names]
            shards = [Shard(row.mine, row.counts) for row in rows]
            outputs, parameters = for_split_use(self.channel, shards, [row.all for row in rows], parameters)
            arguments |= {n: replace(r, all=o) for n, r, o in zip(names, rows, outputs, strict=True)}
            shared = [*outputs, *parameters]
        return Perspective(self, arguments, own_span(self.counts, self.channel.rank)), parameters, shared

    def check_indices(self, references: int) -> None:
        for rank, sizes in zip(self.channel.ranks, self.sizes, strict=True):
            for largest, limit, what in (
                (sizes.largest_anchor, sum(self.counts), "anchors"),
                (sizes.largest_reference, references, "references"),
            ):
                if largest >= limit:
                    raise InputError(
                        f"{self.channel.call} failed on rank {rank}, indices_tuple has index {largest}, but "
                        f"there are {limit} {what} in all"
                    )

    def global_indices(self, slots: bool) -> Indices | None:
        """The given tuples in rank order. With `slots`, positives and negatives are left as they are."""
        if self.inputs.indices is None:
            return None
        parts: list[Tensor] = []
        for tuples, counts in zip(self.tuples, self.tuple_counts, strict=False):
            source: Any = self.channel.rank
            if self.has_all_tuples:
                source = torch.repeat_interleave(torch.tensor(counts, device=tuples.device))
            anchors, *others = tuples.unbind(1)
            parts.append(to_rank_order(anchors, self.counts, source))
            parts += [other if slots else to_rank_order(other, self.ref_counts, source) for other in others]
        return tuple(parts)


@dataclass
class Perspective:
    """The batch as seen by whoever evaluates the anchors in `span`."""

    batch: GlobalBatch
    arguments: dict[str, Rows]
    span: slice

    def mine(self, name: str) -> Any:
        return self.arguments[name].mine if name in self.arguments else None

    def all(self, name: str) -> Any:
        return self.arguments[name].all if name in self.arguments else None

    def comparison(self, term: Term, slots: Tensor | None = None) -> Comparison:
        """`slots` are where a queue term's rows were written."""
        first = self.arguments["embeddings"]
        second = self.arguments.get("ref_emb", first)
        positions = torch.arange(self.span.start, self.span.stop, device=first.mine.device)
        if term.view in (View.FORWARD, View.BACKWARD, View.STACKED):
            return self._aligned(term.view, first, second, positions)

        labels, indices = self.mine("labels"), self.batch.global_indices(slots=term.ring is not None)
        indices = None if indices is None else between(indices, self.span.start, self.span.stop)
        if term.ring is None:
            same = self.batch.inputs.same_labels
            ref_labels = self.all("labels" if same else "ref_labels")
            own = positions if same and labels is not None else None
            return Comparison(first.mine, labels, second.all, ref_labels, positions, own, indices)

        refs, ref_labels = term.ring.contents()
        if "enqueue_mask" in self.arguments:
            (kept,) = torch.where(~self.mine("enqueue_mask"))
            return Comparison(first.mine[kept], labels[kept], refs, ref_labels, positions[kept], queue=True)
        assert slots is not None
        return Comparison(
            first.mine, labels, refs, ref_labels, positions, slots[self.span], indices, queue=True
        )

    def _aligned(self, view: View, first: Rows, second: Rows, positions: Tensor) -> Comparison:
        rows = len(first.all)
        labels = (
            self.all("labels") if "labels" in self.arguments else torch.arange(rows, device=positions.device)
        )
        if view is not View.STACKED:
            anchors, refs = (first, second) if view is View.FORWARD else (second, first)
            return Comparison(anchors.mine, labels[self.span], refs.all, labels, positions)
        refs_both, ref_labels = torch.cat([first.all, second.all]), labels.repeat(2)
        positions = torch.cat([positions, positions + rows])
        if first.mine is first.all:
            return Comparison(refs_both, ref_labels, refs_both, ref_labels, positions, positions)
        anchors_both = torch.cat([first.mine, second.mine])
        return Comparison(anchors_both, ref_labels[positions], refs_both, ref_labels, positions, positions)


def reconciled(channel: Channel, name: str, labels: Tensor | None, types: Sequence[float]) -> Tensor | None:
    """`labels` in a dtype that holds every rank's. Empty labels have no say: `[]` has no type."""
    if labels is None:
        return None
    ranks_of: dict[torch.dtype, list[int]] = {}
    for rank, code in zip(channel.ranks, types, strict=True):
        if code != NO_LABELS:
            ranks_of.setdefault(LABEL_TYPES[int(code)], []).append(rank)
    if len(ranks_of) <= 1:
        return labels.to(next(iter(ranks_of), torch.int64))
    if torch.int64 not in ranks_of:
        return labels.to(torch.float64 if torch.float64 in ranks_of else torch.float32)
    sides = ", but ".join(f"{dtype} on {name_ranks(ranks)}" for dtype, ranks in ranks_of.items())
    raise RankMismatchError(f"{channel.call}: the ranks disagree. {name} dtype: {sides}.")


def to_rank_order(indices: Tensor, counts: Sequence[int], rank: int | Tensor) -> Tensor:
    """From pml's numbering on `rank` (its own rows first, then the others') to the global batch's."""
    sizes = torch.tensor(counts, device=indices.device)
    own, start = sizes[rank], (sizes.cumsum(0) - sizes)[rank]
    return torch.where(
        indices < own, indices + start, torch.where(indices < own + start, indices - own, indices)
    )


def to_own_first(indices: Tensor, own: slice) -> Tensor:
    """The inverse of `to_rank_order`, for the rank whose rows are `own`."""
    earlier = indices + (own.stop - own.start)
    return torch.where(
        indices < own.start, earlier, torch.where(indices < own.stop, indices - own.start, indices)
    )
