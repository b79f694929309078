"""Writing to a queue without a loss."""

import warnings

from torch import Tensor

from ..base.tally import Tally
from .batch import Batch
from .objective import Learned, Objective
from .routes import Method, Placement, Route


class Enqueue(Objective):
    """It computes nothing. Its term says what is written."""

    name = "enqueue"
    route = Route(Method.WHOLE, Placement.ALL)

    def __init__(self, call: str) -> None:
        self.call = call
        self.learned = {}

    def tally(self, batch: Batch, learned: Learned) -> Tally:
        return Tally()

    def finish(self, tally: Tally) -> None:
        return None

    def spoiled(self, nan: Tensor) -> None:
        warnings.warn(f"{self.call} wrote nothing: some rank has a non-finite row.", stacklevel=2)
