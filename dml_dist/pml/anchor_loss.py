"""A function of each anchor's scores and masks, as a pml loss."""

from collections.abc import Callable
from typing import Any

import torch
from pytorch_metric_learning import distances, losses
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor, nn

from ..base.tuples import Indices, as_pairs
from ..errors import InputError, InputTypeError

# What pml's `compute_loss` returns: for each sub-loss, its terms and their indices.
LossDict = dict[str, dict[str, Any]]


def of_anchors(terms: Tensor) -> LossDict:
    """The LossDict of a loss with one term per anchor."""
    rows = torch.arange(terms.shape[0], device=terms.device)
    return {"loss": {"losses": terms, "indices": rows, "reduction_type": "element"}}


def require_one_value_per_anchor(terms: object, anchors: int) -> Tensor:
    if not isinstance(terms, Tensor) or terms.shape != (anchors,):
        result = f"shape {tuple(terms.shape)}" if isinstance(terms, Tensor) else type(terms).__name__
        raise InputError(f"an AnchorLoss's function must return one value for each anchor, not {result}")
    return terms


class AnchorLoss(losses.BaseMetricLossFunction):
    """The mean over all anchors of `function(scores, positive, negative)`, for use like any pml loss.

    Args:
        function: (anchors, references) three times -> (anchors,). The masks are boolean, and an anchor's own
            copy is in neither; with a miner or an `indices_tuple` they hold the chosen pairs. It sees any
            subset of the anchors, with all the references. To learn anything, it must be a module.
        distance: the pml distance that gives the scores. None is cosine similarity.

    Collectives: none of its own.
    """

    splits_by_anchor = True

    def __init__(
        self, function: Callable[[Tensor, Tensor, Tensor], Tensor], distance: nn.Module | None = None
    ) -> None:
        if not callable(function):
            raise InputTypeError(f"function must be callable, not a {type(function).__name__}")
        if distance is not None and not isinstance(distance, distances.BaseDistance):
            raise InputTypeError(
                f"distance must extend pml's BaseDistance, not be a {type(distance).__name__}"
            )
        super().__init__(distance=distances.CosineSimilarity() if distance is None else distance)
        self.function = function

    def compute_loss(
        self,
        anchors: Tensor,
        labels: Tensor | None,
        indices: Indices | None,
        refs: Tensor,
        ref_labels: Tensor | None,
    ) -> LossDict:
        if indices is not None:
            a1, p, a2, n = as_pairs(indices)
            positive, negative = anchors.new_zeros(2, len(anchors), len(refs), dtype=torch.bool)
            positive[a1, p] = negative[a2, n] = positive.new_ones(())
        elif labels is not None:
            positive, negative = (mask.bool() for mask in lmu.get_matches_and_diffs(labels, ref_labels))
        else:
            raise InputError("labels is None, but an AnchorLoss needs labels or an indices_tuple")
        return self._of_masks(self.distance(anchors, refs), positive, negative)

    def of_labels(
        self, anchors: Tensor, labels: Tensor, refs: Tensor, ref_labels: Tensor, self_index: Tensor | None
    ) -> LossDict:
        """`compute_loss` for all pairs, without listing their indices.

        `self_index` is the index of each anchor's own copy in `refs`.
        """
        positive = labels[:, None] == ref_labels
        negative = ~positive
        if self_index is not None:
            positive.scatter_(1, self_index[:, None], False)
        return self._of_masks(self.distance(anchors, refs), positive, negative)

    def _of_masks(self, scores: Tensor, positive: Tensor, negative: Tensor) -> LossDict:
        terms = self.function(scores, positive, negative)
        return of_anchors(require_one_value_per_anchor(terms, len(scores)))
