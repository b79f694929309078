"""The interface between a loss and the pipeline."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor

from ..base.autograd import Number
from ..base.partial_loss import PartialLoss, at_least_one
from ..base.settings import Settings
from .batch import Batch
from .routes import Route

Parameters = Mapping[Any, Number]  # under any keys that the objective likes

TUPLES = "the given tuples"  # listing this in `Objective.constants` fills `Batch.all_indices`


class Objective:
    """What a loss computes: sums and counts over some anchors, then its value from the global sums."""

    name: str
    route: Route
    # The inputs to put in `Batch.gathered`: `references` with their gradient, and `constants` without.
    references: Collection[str] = ()
    constants: Collection[str] = ()
    # Numbers and tensors that are equal on all ranks. `compute_partial` is given the copies to compute with.
    parameters: Parameters
    # Parameters of which each rank holds a different shard.
    shards: Sequence[Tensor] = ()
    # Further values that must be equal on all ranks, keyed by their name in an error message.
    must_match: Mapping[str, object] = MappingProxyType({})
    # Whether it may draw random numbers. All ranks then use rank 0's generator state.
    uses_rng = False
    # The keys of its `PartialLoss.stats`, if they are known in advance.
    stats: Collection[str] = ()

    def settings(self) -> Settings:
        """The hyperparameters that the ranks compare in each call."""
        return {}

    def compute_partial(self, batch: Batch, parameters: Parameters) -> PartialLoss:
        """The sums and counts of the anchors in `batch.local`. Their keys must be the same on every rank."""
        raise NotImplementedError

    def finalize(self, partial_loss: PartialLoss) -> object:
        """The result, from the sums of the global batch. By default, sums["loss"] / counts["loss"]."""
        return partial_loss.sums["loss"] / at_least_one(partial_loss.counts["loss"])

    def non_finite_result(self, nan: Tensor) -> object:
        """The result of a call in which some rank had a non-finite row."""
        return nan

    def check_labels(self, batch: Batch) -> None:
        """Raises if the global labels are clearly a mistake. Runs in the module's first training call."""

    def find_likely_mistake(self, batch: Batch) -> str | None:
        """Returns a warning, or None. Runs in the module's first call, and may sync the device."""
        return None
