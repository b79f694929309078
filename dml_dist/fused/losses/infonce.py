import torch
from torch import Tensor

from ..pairs import Number, Pairs, softplus
from ..sweep import Kind


def infonce(pairs: Pairs, partners: Tensor, temperature: Number) -> Tensor:
    """The summed cross-entropy of each anchor's row of `partners` against all the references."""
    negatives = pairs.negatives(Kind.LOGSUMEXP, 1 / temperature)
    return softplus(negatives.value - torch.linalg.vecdot(pairs.grid.anchors, partners) / temperature).sum()
