"""The loss's own `forward` on the global batch."""

from typing import Any

from pytorch_metric_learning import losses
from torch import Tensor

from ..inputs import Indices
from .catalog import Loss
from .comparison import Comparison, joined


def evaluate_whole(
    loss: Loss,
    comparison: Comparison,
    mined: Indices | None,
    row_indices: Tensor | None,
    enqueue_mask: Tensor | None,
) -> Any:
    anchors, labels, refs = comparison.anchors, comparison.labels, comparison.refs
    if comparison.queue:
        indices: Any = joined(comparison.all_pairs() if mined is None else mined, comparison.indices)
        refs = refs.to(anchors.dtype, copy=True)  # the graph outlives this state of the queue
    else:
        indices = next(
            (given for given in (mined, comparison.indices, row_indices) if given is not None), None
        )

    if isinstance(loss, losses.SelfSupervisedLoss):
        return loss(anchors, refs)
    if isinstance(loss, losses.CrossBatchMemory):
        return loss(anchors, labels, indices, enqueue_mask)
    if refs is anchors and comparison.ref_labels is labels:
        result = loss(anchors, labels, indices)
    else:
        result = loss(anchors, labels, indices, refs, comparison.ref_labels)
    if isinstance(loss, losses.DynamicSoftMarginLoss):
        loss.hist_ = loss.hist_.detach()  # pml keeps the graph, which makes the next step's backward fail
    return result
