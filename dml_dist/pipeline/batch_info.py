"""A call's first header: the checks that all calls share, and what every rank must hear of the others."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import needs_grad
from ..base.checks import label_type, tensor_facts
from ..comm.communicator import Channel
from ..comm.handshake import agreement
from ..queues.owner import refuse_recomputation
from ..queues.sharded_storage import ShardedStorage
from . import finite
from .call import Call, Inputs
from .given_tuples import Survey, survey

SPOILED = "a row is known to be non-finite"


class Census(NamedTuple):
    """What the header said. The lists have one entry for each rank."""

    counts: dict[str, list[int]]  # the rows of each tensor
    lengths: dict[str, int]  # the longest axis 1 of each padded tensor
    trained: list[str]  # the embeddings that need a gradient on any rank
    label_types: dict[str, list[int]]
    flags: dict[str, bool]  # each true if it is on any rank
    surveys: list[Survey]  # empty without an indices_tuple


def admit(channel: Channel, call: Call, settings: Mapping[str, object], flags: Mapping[str, bool]) -> Census:
    """Raise on every rank unless all can make this call. Collectives: one header.

    The module's `settings` must be equal on all ranks. Its `flags` come back with those of the inputs.
    """
    inputs = call.inputs
    with agreement(channel) as header:
        _check_queues(channel, call)
        own_flags = {**flags, **inputs.flags, SPOILED: finite.is_known_to_be_spoiled(channel, call)}
        header.numbers = [*own_flags.values(), *_sizes(inputs), *_survey(channel, inputs)]
        if channel.size > 1:
            header.facts |= _facts_of_inputs(inputs) | dict(settings) | _facts_of_terms(call)
    return _census(inputs, list(own_flags), header.integer_columns())


def _check_queues(channel: Channel, call: Call) -> None:
    name, anchors = next(iter(call.inputs.rows.items()))
    for write in call.writes:
        if isinstance(write.storage, ShardedStorage):
            write.storage.assign(channel.rank, channel.size)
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
    for tag in inputs.tags.values():
        numbers += [tag.shape[0], 0 if tag.dtype == torch.bool else label_type(tag)]
    return numbers


def _survey(channel: Channel, inputs: Inputs) -> Sequence[int]:
    if inputs.indices is None:
        return ()
    channel.await_device()
    anchors = next(iter(inputs.rows.values()))
    return survey(inputs.indices, len(anchors), alone=channel.size == 1)


def _census(inputs: Inputs, flag_names: Sequence[str], numbers: Sequence[list[int]]) -> Census:
    columns = iter(numbers)
    census = Census({}, {}, [], {}, {name: any(next(columns)) for name in flag_names}, [])
    for name in inputs.padded:
        census.lengths[name] = max(next(columns))
    for name in inputs.rows:
        census.counts[name] = next(columns)
        if any(next(columns)):
            census.trained.append(name)
    for name in inputs.tags:
        census.counts[name] = next(columns)
        census.label_types[name] = next(columns)
    census.surveys.extend(Survey(*numbers) for numbers in zip(*columns, strict=True))
    return census


def _facts_of_inputs(inputs: Inputs) -> dict[str, object]:
    facts: dict[str, object] = {}
    for name, rows in inputs.rows.items():
        facts |= tensor_facts(name, rows, is_padded=name in inputs.padded)
    return facts | inputs.facts | {"grad mode": torch.is_grad_enabled()}


def _facts_of_terms(call: Call) -> dict[str, object]:
    routes = [objective.route for objective in call.objectives]
    learned = [value for objective in call.objectives for value in objective.learned.values()]
    facts: dict[str, object] = {
        "loss": ", ".join(objective.name for objective in call.objectives),
        "evaluation": ", ".join(f"{route.method.value} ({route.placement.name.lower()})" for route in routes),
        "collect_stats": any(objective.stats for objective in call.objectives),
        "learnable tensors of the loss": [
            tuple(value.shape) for value in learned if isinstance(value, Tensor) and value.requires_grad
        ],
    }
    for number, term in enumerate(call.terms):
        suffix = f" of loss {number}" if len(call.terms) > 1 else ""
        own = dict(term.objective.facts)
        if term.queue is not None:
            own |= term.queue.storage.describe()
        facts |= {name + suffix: value for name, value in own.items()}
    return facts
