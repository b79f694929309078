"""Classification losses, which need this rank's rows only."""

from pytorch_metric_learning import losses
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor

from ..inputs import Indices
from .catalog import Loss, Split
from .reducing import Share, tally_terms


def miner_weights(loss: Loss, indices: Indices, rows: int, like: Tensor) -> Tensor:
    """pml's weight for each of the global `rows`: how often the tuples use it, over the largest count."""
    anchors_only = isinstance(loss, losses.ProxyNCALoss)
    return lmu.convert_to_weights(indices, like.new_empty(rows), like.dtype, using_ref=anchors_only)


def tally_by_row(loss: Loss, split: Split, rows: Tensor, labels: Tensor, weights: Tensor | None) -> Share:
    loss_dict = loss.compute_loss(rows, labels, None, rows, labels)
    if weights is not None:
        entry = loss_dict["loss"]
        entry["losses"] = entry["losses"] * weights[entry["indices"]]
    return Share(tally_terms(loss, split, loss_dict, rows, labels))
