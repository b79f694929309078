"""The scores of this rank's anchors, one chunk at a time, and the sums that a formula can take over them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor

from ...base.autograd import needs_grad
from ...base.chunked import PartialLoss, sum_over_chunks
from ...base.modules import Attributes, override_attributes
from ...base.recomputed import Piece, add_recomputed
from ...base.tuples import Indices, aligned_groups, as_pairs
from ...comm.gradients import attach_all_reduce_gradient
from ...comm.handshake import require_same
from ...fused.cross_rank import ADDING_UP
from ...fused.score import Score
from ...pipeline.objective import Batch, Parameters
from ..anchor_loss import LossDict
from ..evaluate.comparison import Chunk, Comparison, split_into_chunks
from ..evaluate.partial_sums import pair_counts, reduce_terms
from ..evaluate.queue_distances import queue_distances
from ..routing.catalog import Loss, ZeroLossRule
from ..routing.description import LossDescription


@dataclass
class ScoredChunk:
    """Some anchors against all the references. Every matrix is (anchors, references)."""

    part: Comparison
    scores: Tensor  # by the loss's distance

    @cached_property
    def same_label(self) -> Tensor:
        assert self.part.labels is not None and self.part.ref_labels is not None
        return self.part.labels[:, None] == self.part.ref_labels

    @cached_property
    def masks(self) -> tuple[Tensor, Tensor]:
        """The positive and the negative pairs, by their labels. An anchor's own copy is in neither."""
        own = self.part.self_index
        positive = self.same_label if own is None else self.same_label.scatter(1, own[:, None], False)
        return positive, ~self.same_label

    @cached_property
    def copies(self) -> tuple[Tensor, Tensor]:
        """How often the tuples list each pair as positive, and as negative. Without tuples, the masks."""
        if self.part.indices is None:
            return self.masks
        a1, p, a2, n = as_pairs(self.part.indices)
        zeros, one = torch.zeros_like(self.scores), self.scores.new_ones(())
        return zeros.index_put((a1, p), one, accumulate=True), zeros.index_put((a2, n), one, accumulate=True)

    def positive_pairs(self) -> Indices:
        """(anchors, references), with the tuples' repeats."""
        return torch.where(self.masks[0]) if self.part.indices is None else as_pairs(self.part.indices)[:2]

    def negative_pairs(self) -> Indices:
        return torch.where(self.masks[1]) if self.part.indices is None else as_pairs(self.part.indices)[2:]


@dataclass
class Chunks:
    """An anchor's position is its index in `whole`. A rank without anchors has one empty chunk, so that its
    backward has the same collectives as the others'.
    """

    loss: Loss
    description: LossDescription
    batch: Batch
    local: Comparison  # this rank's anchors, with their tuples
    whole: Comparison  # all ranks' anchors
    score: Score | None  # the fused form of the loss's distance, if it is to be used

    def sum(self, function: Callable[..., PartialLoss], *shared: Tensor) -> PartialLoss:
        """The sum of `function(chunk, *shared)`. `shared` is all else whose gradient it needs."""

        def compute(
            chunk: Chunk, inputs: tuple[Tensor, Tensor, Parameters, tuple[Tensor, ...]]
        ) -> PartialLoss:
            anchors, refs, parameters, shared = inputs
            with override_attributes(parameters | distances):
                return function(
                    self._scored(replace(self.local, anchors=anchors, refs=refs).part(*chunk)), *shared
                )

        distances = dict(queue_distances(self.local, self.loss))
        return sum_over_chunks(
            compute,
            self._chunks,
            (self.local.anchors, self.local.ref_rows, self.batch.parameters, shared),
            name=self.description.name,
            other_ranks_add=self.batch.is_split,
            may_keep_graph=not self.local.is_queue,
        )

    def reduce(self, function: Callable[..., LossDict], *shared: Tensor) -> PartialLoss:
        """The same for a function that returns terms, which the loss's reducer is to reduce."""

        def reduce_chunk(chunk: ScoredChunk, *shared: Tensor) -> PartialLoss:
            terms = function(chunk, *shared)
            result = reduce_terms(self.loss, self.description, terms, chunk.part.anchors, chunk.part.labels)
            if self.description.info.zero_rule is not ZeroLossRule.NEVER:
                result.counts |= pair_counts(*map(count, chunk.copies))
            return result

        return self.sum(reduce_chunk, *shared)

    def total(self, function: Callable[[ScoredChunk], Tensor], *shape: int) -> Tensor:
        """The float64 sum of a tensor over all ranks' chunks, with its gradient. Backward scores them again.

        Collectives: one handshake and one all-reduce, both forward and backward.
        """
        local = self.local
        if local.is_queue:  # it is overwritten before backward
            assert local.ref_labels is not None
            local = replace(local, refs=local.ref_rows.clone(), ref_labels=local.ref_labels.clone())
        distances = queue_distances(local, self.loss)

        def compute(piece: Piece, anchors: Tensor, refs: Tensor, settings: Attributes) -> Tensor:
            part = local.part(*self._chunks[piece.number])
            with override_attributes({**settings, **distances}):
                return function(
                    self._scored(replace(part, anchors=anchors, refs=part.refs if part.is_queue else refs))
                )

        pieces = [Piece(number, chunk.rows, slice(None)) for number, chunk in enumerate(self._chunks)]
        zeros = local.anchors.new_zeros(shape, dtype=torch.float64)
        settings = settings_now(self.loss, self.batch)
        return self.over_ranks(add_recomputed(zeros, compute, pieces, local.anchors, local.refs, settings))

    def over_ranks(self, own_sum: Tensor) -> Tensor:
        """The sum over the ranks that split the anchors, with the collectives of `total`."""
        comm = self.batch.cross_rank
        if comm is None:
            return own_sum
        require_same(comm, ADDING_UP)
        with comm.without_handshakes():
            total = comm.all_reduce(own_sum.detach())
            comm.wait_for_device()
        return attach_all_reduce_gradient(comm, own_sum, total) if needs_grad(own_sum) else total

    def anchor_of_each_reference(self, own_copies: Tensor | None) -> Tensor:
        """The position of the anchor whose copy a reference is, or -1. `own_copies` is the inverse."""
        anchors = self.whole.positions.new_full((len(self.whole.refs),), -1)
        return anchors if own_copies is None else anchors.index_put((own_copies,), self.whole.positions)

    def weights(self, own_copies: Tensor | None) -> Tensor:
        """pml's weight of each anchor: the tuples' uses of it or its own copy, over the most such uses."""
        tuples, uses = self.whole.indices, None
        if tuples is not None:
            anchor_of = self.anchor_of_each_reference(own_copies)
            groups = aligned_groups(tuples)
            others = anchor_of[torch.cat([part for group in groups for part in group[1:]])]
            uses = (*(group[0] for group in groups), others[others >= 0])
        return lmu.convert_to_weights(uses, self.whole.positions, self.batch.dtype)

    @cached_property
    def _chunks(self) -> list[Chunk]:
        return list(split_into_chunks(self.local, self.loss)) or [Chunk(slice(0, 0), self.local.indices)]

    def _scored(self, part: Comparison) -> ScoredChunk:
        refs = part.anchors if part.same_rows else part.ref_rows
        if self.score is None:
            return ScoredChunk(part, self.loss.distance(part.anchors, refs))
        scores = self.score.matrix(part.anchors, refs)
        return ScoredChunk(part, -scores if self.score.euclidean else scores)


def count(copies: Tensor) -> Tensor:
    """The number of pairs in a mask, or in a matrix of how often each is listed."""
    return copies.count_nonzero() if copies.dtype == torch.bool else copies.sum(dtype=torch.int64)


def settings_now(loss: Loss, batch: Batch) -> Attributes:
    """Overrides under which backward recomputes what forward computed, even if a schedule moves a margin."""
    numbers = {(loss, name): value for name, value in vars(loss).items() if isinstance(value, int | float)}
    return numbers | batch.parameters
