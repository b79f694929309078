"""pml's distances to a queue. Their own `forward` would normalise a copy of it for each chunk of anchors."""

import torch
from pytorch_metric_learning import distances
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...base.chunked import chunk_budget
from ...base.modules import Attributes
from ...fused.operations import MIN_NORM
from ..routing.catalog import ROW_WISE_DISTANCES, Loss, Miner
from .comparison import Comparison


def queue_distances(comparison: Comparison, *owners: Loss | Miner | None) -> Attributes:
    """Overrides for the owners' distances, if the references are a queue."""
    if not comparison.is_queue:
        return {}
    known = [owner.distance for owner in owners if owner and type(owner.distance) in ROW_WISE_DISTANCES]
    return {(distance, "forward"): DistanceToQueue(distance, comparison.ref_rows) for distance in known}


class DistanceToQueue:
    """A distance's `forward` that finds the queue's norms once, and keeps no copy of the queue."""

    def __init__(self, distance: distances.BaseDistance, queue: Tensor) -> None:
        self.distance = distance
        self.own_forward = distance.forward
        self.queue = queue
        self.norms = queue.new_ones(len(queue))
        if distance.normalize_embeddings:
            self.norms = torch.linalg.vector_norm(queue, distance.p, dim=1).clamp_(min=MIN_NORM)

    def __call__(self, anchors: Tensor, refs: Tensor | None = None) -> Tensor:
        if refs is not self.queue:
            return self.own_forward(anchors, refs)
        anchors = self.distance.maybe_normalize(anchors)
        if isinstance(self.distance, distances.DotProductSimilarity):
            matrix = (anchors @ self.queue.T).div_(self.norms)
        else:
            matrix = self._in_blocks(anchors)
        return matrix if self.distance.power == 1 else matrix**self.distance.power

    def _in_blocks(self, anchors: Tensor) -> Tensor:
        rows = max(1, chunk_budget(anchors) // anchors.shape[1])
        if len(self.queue) <= 2 * rows:
            return self._to_block(anchors, self.queue, self.norms)
        blocks = zip(self.queue.split(rows), self.norms.split(rows), strict=True)
        matrices = [
            checkpoint(self._to_block, anchors, *block, use_reentrant=False, preserve_rng_state=False)
            for block in blocks
        ]
        return torch.cat(matrices, dim=1)

    def _to_block(self, anchors: Tensor, block: Tensor, norms: Tensor) -> Tensor:
        return self.distance.compute_mat(anchors, block / norms[:, None])
