"""Handles non-finite rows. One such row makes the loss and all gradients NaN on every rank.

Nothing is enqueued then. The host checks the rows before the handshake, unless that would sync a GPU without
need. In that case their sum stays on the device, and is multiplied by 0 and added to the loss.
"""

import math
from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from ..comm.communicator import Communicator
from .call import Call


def is_checked_on_host(call: Call) -> bool:
    """The host must know if it has to skip a queue write, or to keep the row from pml's own code."""
    if call.inputs.type.device.type == "cpu" or call.writes:
        return True
    return not all(objective.route.method.tolerates_nan for objective in call.objectives)


def has_non_finite_row(comm: Communicator, call: Call) -> bool:
    """Checks this rank's rows, also in the dtype in which a queue would store them."""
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
