"""Non-finite rows. One of them makes the loss and all gradients NaN on every rank, and nothing is enqueued.

The host looks before the call's first header, unless that would make it wait for a GPU without need. Then a
probe stays on the device, and is added to the result.
"""

import math
from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from ..comm.communicator import Communicator
from .call import Call


def is_checked_on_host(call: Call) -> bool:
    """A queue's position is kept by the host, and pml's own code must not be given such a row."""
    if call.inputs.type.device.type == "cpu" or call.writes:
        return True
    return not all(objective.route.method.tolerates_nan for objective in call.objectives)


def has_non_finite_row(comm: Communicator, call: Call) -> bool:
    """Of this rank's rows, also as a queue of a narrower dtype would store them."""
    if not call.inputs.must_be_finite or not is_checked_on_host(call):
        return False
    rows = list(call.inputs.rows.values())
    for write in call.writes:
        dtype = write.storage.columns["rows"].dtype
        given = (call.inputs.rows[name] for name in write.sources["rows"])
        rows += [each.detach().to(dtype) for each in given if each.dtype != dtype]
    comm.wait_for_device()
    return not math.isfinite(finite_sum(rows, call.inputs.compute_dtype).item())


def finite_sum(rows: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
    """A scalar that is finite only if all the rows are."""
    return reduce(torch.add, [each.detach().sum(dtype=dtype) for each in rows])
