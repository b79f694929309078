"""The losses that have a term for each given pair or triplet, in which a repeated one counts again.

Each takes the cells of the positive and the negative pairs, and returns its sub-losses' terms.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.autograd import Number
from ..reductions import softplus
from ..relations import MASKED
from .ntxent import CAP


class Given(NamedTuple):
    positives: Tensor
    negatives: Tensor
    sign: int  # what turns those into scores
    positive_anchors: Tensor
    negative_anchors: Tensor
    anchors: int


def contrastive(given: Given, pos_margin: Number, neg_margin: Number) -> dict[str, Tensor]:
    return {
        "pos_loss": _lead(pos_margin, given.positives, given.sign).relu_(),
        "neg_loss": _lead(given.negatives, neg_margin, given.sign).relu_(),
    }


def triplet_margin(given: Given, margin: Number) -> dict[str, Tensor]:
    """The two sides are aligned."""
    return {"loss": _lead(given.negatives, given.positives, given.sign).add_(margin).relu_()}


def ntxent(given: Given, temperature: Number) -> dict[str, Tensor]:
    gain, owners = given.sign / temperature, given.negative_anchors
    logits = given.negatives * gain
    peaks = logits.new_full((given.anchors,), MASKED).scatter_reduce_(0, owners, logits.detach(), "amax")
    totals = torch.zeros_like(peaks).scatter_add(0, owners, (logits - peaks.gather(0, owners)).exp_())
    wrong = (totals + (totals == 0)).log() + peaks  # a clamp at 1 would cut the gradient of a lone negative
    excess = (wrong.gather(0, given.positive_anchors) - given.positives * gain).clamp(max=CAP + 40)
    return {"loss": softplus(excess) - softplus(excess - CAP)}


def _lead(one: Number, other: Number, sign: int) -> Any:
    """By how much `one` is the closer."""
    return one - other if sign > 0 else other - one
