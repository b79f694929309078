"""The contract between a loss and the pipeline."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor

from ..base.autograd import Number
from ..base.partial_loss import PartialLoss
from ..base.settings import Settings
from .batch import Batch
from .routes import Route

Parameters = Mapping[Any, Number]  # under any keys that the objective likes

TUPLES = "the given tuples"  # a name for `Objective.constants`, which fills `Batch.all_indices`


class Objective:
    """What a loss computes: a tally over some anchors, and a value from the tally over all of them."""

    name: str
    route: Route
    # The arguments of which it reads every rank's rows, in `Batch.gathered`: with and without their gradient.
    references: Collection[str] = ()
    constants: Collection[str] = ()
    # Numbers and tensors that are equal on all ranks. `partial_loss` is given the ones to compute with.
    parameters: Parameters
    # Parameters of which each rank has a part of its own.
    shards: Sequence[Tensor] = ()
    # What else must be equal on all ranks, by the name that an error gives it.
    must_match: Mapping[str, object] = MappingProxyType({})
    # Whether it may draw random numbers. All ranks then make the draw of rank 0.
    uses_rng = False
    # The keys of its tally's `stats`, if they are known in advance.
    stats: Collection[str] = ()

    def settings(self) -> Settings:
        """The hyperparameters that the ranks compare in each call."""
        return {}

    def compute_partial(self, batch: Batch, parameters: Parameters) -> PartialLoss:
        """The part of `batch.local`. Its sums and counts must have the same names on every rank."""
        raise NotImplementedError

    def finalize(self, partial_loss: PartialLoss) -> object:
        """The result, from the tally of the global batch. By default it is the mean called "loss"."""
        count = partial_loss.counts["loss"]
        return partial_loss.sums["loss"] / (
            count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
        )

    def non_finite_result(self, nan: Tensor) -> object:
        """The result of a call in which some rank had a non-finite row."""
        return nan

    def check_labels(self, batch: Batch) -> None:
        """Raise if the global labels cannot be meant. A module calls this in its first call that trains."""

    def find_likely_mistake(self, batch: Batch) -> str | None:
        """A likely mistake to warn of. It is asked on a module's first call, and may wait for a GPU."""
        return None
