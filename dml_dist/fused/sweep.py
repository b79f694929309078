"""A sweep: one reduction over each anchor's positives or negatives. Both backends implement it."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor

from .grid import Grid, Side, Tile

# pml adds the smallest float to NTXent's softmax, which caps a term. This is the cap in float64.
SOFTPLUS_CAP = -math.log(torch.finfo(torch.float64).tiny)


class Kind(IntEnum):
    """What is made of an anchor's logits z = scale * closeness + offset."""

    LOGSUMEXP = 0  # log sum exp z
    CIRCLE = 1  # log sum exp(z * weight), where weight = relu(z / gamma + gap) carries no gradient
    SUM = 2  # sum z
    HINGE = 3  # sum relu z
    SOFTPLUS = 4  # sum log(1 + exp z), each term capped

    @property
    def exponential(self) -> bool:
        return self in (Kind.LOGSUMEXP, Kind.CIRCLE)


@dataclass
class Sweep:
    kind: Kind
    side: Side
    scale: float | Tensor = 1.0  # a number, or 0-dim
    offset: float | Tensor = 0.0  # a number, or one for each anchor
    gamma: float = 1.0
    gap: float = 0.0


@dataclass
class Wanted:
    """The derivatives to take along in the forward pass."""

    anchors: bool
    scale: bool
    offset: bool
    backward: bool  # whether the references need a gradient, so that the backend's backward will run


@dataclass
class Swept:
    """For each anchor: the reduction, and what else was asked for. `slope` is d value / d z of a cell."""

    value: Tensor
    members: Tensor | None = None  # the cells that took part, if a band chose them
    active: Tensor | None = None  # the hinges above zero
    direction: Tensor | None = None  # (B, D): sum of slope * d closeness / d anchor
    moment: Tensor | None = None  # sum of slope * closeness
    slope: Tensor | None = None  # sum of slope
    kept: list[tuple[Tile, Tensor, Tensor | None]] | None = None  # tiles, their slopes, and the peak then


class Backend(Protocol):
    def forward(self, grid: Grid, sweep: Sweep, wanted: Wanted) -> Swept: ...

    def backward(self, grid: Grid, sweep: Sweep, swept: Swept, factor: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients, for anchors and references, of the sum of factor * slope * closeness."""
