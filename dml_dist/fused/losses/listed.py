"""The losses with one term per given pair or triplet. A repeated pair counts each time.

Each function returns the terms of its sub-losses.
"""

import torch
from torch import Tensor

from ...base.autograd import Number
from ..listed import ListedScores
from ..masked_scores import MASKED
from ..reductions import capped_softplus
from .ntxent import CAP


def contrastive(listed: ListedScores, pos_margin: Number, neg_margin: Number) -> dict[str, Tensor]:
    return {
        "pos_loss": (listed.sign * pos_margin - listed.positives).relu_(),
        "neg_loss": (listed.negatives - listed.sign * neg_margin).relu_(),
    }


def triplet_margin(listed: ListedScores, margin: Number) -> dict[str, Tensor]:
    """Entry i of the positives and of the negatives belong to triplet i."""
    return {"loss": (listed.negatives - listed.positives).add_(margin).relu_()}


def ntxent(listed: ListedScores, temperature: Number) -> dict[str, Tensor]:
    owners = listed.negative_anchors
    logits = listed.negatives / temperature
    maxima = logits.new_full((listed.anchors,), MASKED).scatter_reduce_(0, owners, logits.detach(), "amax")
    totals = torch.zeros_like(maxima).scatter_add(0, owners, (logits - maxima.gather(0, owners)).exp_())
    wrong = (totals + (totals == 0)).log() + maxima  # a clamp at 1 would cut the gradient of a lone negative
    excess = wrong.gather(0, listed.positive_anchors) - listed.positives / temperature
    return {"loss": capped_softplus(excess, CAP)}
