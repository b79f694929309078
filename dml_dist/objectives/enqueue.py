"""Writing to a queue without a loss."""

import warnings

from torch import Tensor

from .objective import Batch, Objective, Placement, Route


class Enqueue(Objective):
    """Of the rows called `rows`, and of "labels" if there are any."""

    name = "enqueue"
    route = Route("whole", Placement.ALL)
    always_writes = True

    def __init__(self, call: str, rows: str) -> None:
        self.call, self.rows, self.learned = call, rows, {}

    def entries(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return batch.all[self.rows], batch.all.get("labels")

    def spoiled(self, nan: Tensor) -> None:
        warnings.warn(f"{self.call} wrote nothing: some rank has a non-finite row.", stacklevel=2)
