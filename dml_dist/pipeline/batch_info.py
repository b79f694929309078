"""A call's first header: the checks that all calls share, and what every rank must hear of the others."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import needs_grad
from ..base.checks import describe_tensor, label_type
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..queues.owner import refuse_recomputation
from ..queues.sharded_storage import ShardedStorage
from . import finite
from .call import Call, Inputs
from .given_tuples import IndexBounds, find_index_bounds

NON_FINITE = "a row is known to be non-finite"


class BatchInfo(NamedTuple):
    """What the header said. The lists have one entry for each rank."""

    counts: dict[str, list[int]]  # the rows of each tensor
    lengths: dict[str, int]  # the longest axis 1 of each padded tensor
    trained: list[str]  # the embeddings that need a gradient on any rank
    label_types: dict[str, list[int]]
    flags: dict[str, bool]  # each true if it is on any rank
    index_bounds: list[IndexBounds]  # empty without an indices_tuple


def exchange_batch_info(
    comm: Communicator, call: Call, settings: Mapping[str, object], flags: Mapping[str, bool]
) -> BatchInfo:
    """Raise on every rank unless all can make this call. Collectives: one header.

    The module's `settings` must be equal on all ranks. Its `flags` come back with those of the inputs.
    """
    inputs = call.inputs
    with handshake(comm) as header:
        _check_queues(comm, call)
        local_flags = {**flags, **inputs.flags, NON_FINITE: finite.has_non_finite_row(comm, call)}
        header.per_rank = [*local_flags.values(), *_sizes(inputs), *_survey(comm, inputs)]
        if comm.size > 1:
            header.must_match |= _facts_of_inputs(inputs) | dict(settings) | _facts_of_terms(call)
    return _census(inputs, list(local_flags), header.integer_columns())


def _check_queues(comm: Communicator, call: Call) -> None:
    name, anchors = next(iter(call.inputs.rows.items()))
    for write in call.writes:
        if isinstance(write.storage, ShardedStorage):
            write.storage.assign(comm.rank, comm.size)
        write.storage.accept("rows", name, anchors)
        if write.storage.is_training:
            refuse_recomputation()


def _sizes(inputs: Inputs) -> list[int]:
    """Two numbers for each tensor: its rows; and whether it needs a gradient, or the type of its labels.

    Before them, the length of each padded one.
    """
    numbers = [inputs.rows[name].shape[1] for name in inputs.padded]
    for rows in inputs.rows.values():
        numbers += [rows.shape[0], needs_grad(rows)]
    for labels in inputs.labels.values():
        numbers += [labels.shape[0], 0 if labels.dtype == torch.bool else label_type(labels)]
    return numbers


def _survey(comm: Communicator, inputs: Inputs) -> Sequence[int]:
    if inputs.indices is None:
        return ()
    comm.wait_for_device()
    anchors = next(iter(inputs.rows.values()))
    return find_index_bounds(inputs.indices, len(anchors), alone=comm.size == 1)


def _census(inputs: Inputs, flag_names: Sequence[str], numbers: Sequence[list[int]]) -> BatchInfo:
    columns = iter(numbers)
    info = BatchInfo({}, {}, [], {}, {name: any(next(columns)) for name in flag_names}, [])
    for name in inputs.padded:
        info.lengths[name] = max(next(columns))
    for name in inputs.rows:
        info.counts[name] = next(columns)
        if any(next(columns)):
            info.trained.append(name)
    for name in inputs.labels:
        info.counts[name] = next(columns)
        info.label_types[name] = next(columns)
    info.index_bounds.extend(IndexBounds(*numbers) for numbers in zip(*columns, strict=True))
    return info


def _facts_of_inputs(inputs: Inputs) -> dict[str, object]:
    must_match: dict[str, object] = {}
    for name, rows in inputs.rows.items():
        must_match |= describe_tensor(name, rows, is_padded=name in inputs.padded)
    return must_match | inputs.must_match | {"grad mode": torch.is_grad_enabled()}


def _facts_of_terms(call: Call) -> dict[str, object]:
    routes = [objective.route for objective in call.objectives]
    parameters = [value for objective in call.objectives for value in objective.parameters.values()]
    must_match: dict[str, object] = {
        "loss": ", ".join(objective.name for objective in call.objectives),
        "evaluation": ", ".join(f"{route.method.value} ({route.placement.name.lower()})" for route in routes),
        "collect_stats": any(objective.stats for objective in call.objectives),
        "learnable tensors of the loss": [
            tuple(value.shape) for value in parameters if isinstance(value, Tensor) and value.requires_grad
        ],
    }
    for number, term in enumerate(call.terms):
        suffix = f" of loss {number}" if len(call.terms) > 1 else ""
        local = dict(term.objective.must_match)
        if term.queue is not None:
            local |= term.queue.storage.describe()
        must_match |= {name + suffix: value for name, value in local.items()}
    return must_match
