"""This rank's part of a call, made ready to compute with. No collectives."""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number, needs_grad
from ..base.devices import moved
from ..base.slices import own_span
from ..base.tuples import Indices
from ..comm.communicator import Channel
from ..comm.gradients import requiring_grad
from ..comm.labels import reconciled
from . import given_tuples
from .batch_info import Census
from .call import Call, Inputs, Term
from .objective import Learned


class Numbering(Enum):
    """What the references of given tuples count."""

    GLOBAL_ROWS = auto()
    QUEUE_SLOTS = auto()

    @classmethod
    def of(cls, term: Term) -> "Numbering":
        return cls.QUEUE_SLOTS if term.indexes_slots else cls.GLOBAL_ROWS


class Local(NamedTuple):
    tensors: dict[str, Tensor]  # embeddings in the compute dtype, and labels in the dtype of all ranks
    tuples: dict[Numbering, Indices]  # the given ones whose anchor is this rank's own
    learned: list[Learned]  # for each term, on the device and in the dtype of the embeddings
    leaves: list[Tensor]  # the embeddings and learned tensors that backward must reach
    shards: list[Tensor]  # the sharded parameters that need a gradient


def localise(channel: Channel, call: Call, census: Census) -> Local:
    inputs = call.inputs
    tensors = {name: rows.to(inputs.working_dtype(rows)) for name, rows in inputs.rows.items()}
    for name in census.trained:
        tensors[name] = requiring_grad(tensors[name])
    for name, tag in inputs.tags.items():
        tensors[name] = tag if channel.size == 1 else reconciled(channel, name, tag, census.label_types[name])

    learned: list[Learned] = []
    leaves = [tensors[name] for name in census.trained]
    shards: list[Tensor] = []
    for objective in call.objectives:
        learned.append({key: _cast(value, inputs) for key, value in objective.learned.items()})
        leaves += filter(needs_grad, objective.learned.values())
        for shard in objective.shards:
            _move_once(shard, inputs.type.device)
        shards += filter(needs_grad, objective.shards)
    return Local(tensors, _own_tuples(channel, call, census), learned, leaves, shards)


def _own_tuples(channel: Channel, call: Call, census: Census) -> dict[Numbering, Indices]:
    if call.inputs.indices is None:
        return {}
    counts = [census.counts[name] for name in call.inputs.rows]
    anchor_counts, reference_counts = counts[0], counts[-1]
    for term in call.terms:
        references = None if term.indexes_slots else sum(reference_counts)
        if term.queue is not None:
            references = min(
                term.queue.storage.memory_size, term.queue.storage.num_filled + sum(anchor_counts)
            )
        given_tuples.check_range(channel, census.surveys, sum(anchor_counts), references)

    own = given_tuples.of_own_anchors(
        call.inputs.indices, census.surveys[channel.rank], anchor_counts[channel.rank]
    )
    tuples = dict.fromkeys(map(Numbering.of, call.terms), own)
    if Numbering.GLOBAL_ROWS in tuples:
        tuples[Numbering.GLOBAL_ROWS] = given_tuples.in_rank_order(
            own, own_span(reference_counts, channel.rank)
        )
    if Numbering.QUEUE_SLOTS in tuples and call.inputs.mined_references is not None:
        # In one process, the queue would read the miner's global row numbers as slots.
        tuples[Numbering.QUEUE_SLOTS] = given_tuples.in_rank_order(own, call.inputs.mined_references)
    return tuples


def _cast(value: Number, inputs: Inputs) -> Number:
    """A copy, where pml would change a parameter's dtype for good."""
    if not isinstance(value, Tensor):
        return value
    _move_once(value, inputs.type.device)
    return moved(value, inputs.type.device, inputs.working_dtype(value))


def _move_once(value: Tensor, device: torch.device) -> None:
    """Class weights follow the embeddings to their device, as in pml."""
    if isinstance(value, torch.nn.Parameter) and value.device != device and value.numel() > 1:
        gradient = value.grad
        value.grad = None
        value.data = value.data.to(device)
        value.grad = None if gradient is None else gradient.to(device)
