"""Splits a Comparison into chunks of anchors, and sums a function over them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple

from pytorch_metric_learning import distances, miners
from torch import Tensor, nn

from ...base.chunked import PartialLoss, chunk_budget, sum_over_chunks
from ...base.tensors import split_range
from ...base.tuples import Indices, split_by_anchor
from ...pipeline.objective import Batch, Parameters
from ...queues.storage import References
from ..anchor_loss import AnchorLoss
from .comparison import Comparison


class Chunk(NamedTuple):
    rows: slice  # of the comparison's anchors
    indices: Indices | None = None  # with anchors counted from the first of `rows`


def split_into_chunks(comparison: Comparison, *workers: nn.Module | None) -> Iterator[Chunk]:
    """Chunks small enough for each loss or miner in `workers`, with their share of the user's tuples."""
    budget = chunk_budget(comparison.anchors)
    is_given = comparison.indices is not None and not comparison.is_queue
    if is_given or isinstance(workers[0], AnchorLoss):
        budget *= 4  # all pairs are not listed, which would take several times the memory of their scores
    numel_per_anchor = len(comparison.refs) * max(_numel_per_pair(worker, comparison) for worker in workers)
    step = max(1, budget // max(numel_per_anchor, 1))

    tuples: Iterable[Indices | None] = repeat(comparison.indices)
    if comparison.indices is not None and step < len(comparison):
        tuples = split_by_anchor(comparison.indices, step, len(comparison))
    return map(Chunk, split_range(len(comparison), step), tuples)


def sum_over_anchor_chunks(
    function: Callable[[Comparison, Parameters], PartialLoss],
    chunks: Iterable[Chunk],
    comparison: Comparison,
    batch: Batch,
    name: str,
) -> PartialLoss:
    """The sum of `function(a chunk's part of the comparison, the parameters)` over the chunks."""

    def compute_chunk(chunk: Chunk, inputs: tuple[Tensor, References, Parameters]) -> PartialLoss:
        anchors, refs, parameters = inputs
        return function(replace(comparison, anchors=anchors, refs=refs).part(*chunk), parameters)

    inputs = comparison.anchors, comparison.refs, batch.parameters
    is_constant = not comparison.is_queue  # a queue is overwritten before backward
    return sum_over_chunks(
        compute_chunk, chunks, inputs, name=name, other_ranks_add=batch.is_split, may_keep_graph=is_constant
    )


def _numel_per_pair(worker: nn.Module | None, comparison: Comparison) -> int:
    references = len(comparison.refs)
    if isinstance(worker, miners.AngularMiner):
        return references
    if isinstance(worker, miners.TripletMarginMiner):
        return references // 16 + 1  # pml builds an (anchors, references, references) byte mask
    distance = getattr(worker, "distance", None)
    # For p != 2, CUDA's cdist holds every pair's difference vector in backward.
    is_other_norm = isinstance(distance, distances.LpDistance) and distance.p != 2
    is_direct = is_other_norm and not comparison.anchors.is_cpu
    return comparison.anchors.shape[1] if is_direct or isinstance(distance, distances.SNRDistance) else 1
