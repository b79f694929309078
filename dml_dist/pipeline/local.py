"""Prepares this rank's inputs and parameters for computing: dtypes, devices and indices. No collectives."""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number, needs_grad
from ..base.devices import move_to
from ..base.slices import local_slice
from ..base.tuples import Indices
from ..comm.communicator import Communicator
from ..comm.gradients import ensure_requires_grad
from ..comm.labels import unify_label_dtype
from . import given_tuples
from .batch_info import BatchInfo
from .call import Call, Inputs, Term
from .objective import Parameters


class Numbering(Enum):
    """What the reference indices of given tuples point to."""

    GLOBAL_ROWS = auto()
    QUEUE_SLOTS = auto()

    @classmethod
    def of(cls, term: Term) -> "Numbering":
        return cls.QUEUE_SLOTS if term.indexes_slots else cls.GLOBAL_ROWS


class LocalInputs(NamedTuple):
    tensors: dict[str, Tensor]  # embeddings in the compute dtype, and labels in a dtype common to all ranks
    tuples: dict[Numbering, Indices]  # the given tuples whose anchor is on this rank
    parameters: list[Parameters]  # for each term, on the device and in the dtype of the embeddings
    leaves: list[Tensor]  # the embeddings and learned tensors that backward must reach
    shards: list[Tensor]  # the sharded parameters that need a gradient


def prepare_local(comm: Communicator, call: Call, info: BatchInfo) -> LocalInputs:
    inputs = call.inputs
    tensors = {name: rows.to(inputs.working_dtype(rows)) for name, rows in inputs.rows.items()}
    for name in info.trained:
        tensors[name] = ensure_requires_grad(tensors[name])
    for name, labels in inputs.labels.items():
        types = info.label_types[name]
        tensors[name] = labels if comm.size == 1 else unify_label_dtype(comm, name, labels, types)

    parameters: list[Parameters] = []
    leaves = [tensors[name] for name in info.trained]
    shards: list[Tensor] = []
    for objective in call.objectives:
        parameters.append({key: _cast(value, inputs) for key, value in objective.parameters.items()})
        leaves += filter(needs_grad, objective.parameters.values())
        for shard in objective.shards:
            _move_once(shard, inputs.type.device)
        shards += filter(needs_grad, objective.shards)
    return LocalInputs(tensors, _local_tuples(comm, call, info), parameters, leaves, shards)


def _local_tuples(comm: Communicator, call: Call, info: BatchInfo) -> dict[Numbering, Indices]:
    if call.inputs.indices is None:
        return {}
    counts = [info.counts[name] for name in call.inputs.rows]
    anchor_counts, reference_counts = counts[0], counts[-1]
    for term in call.terms:
        references = None if term.indexes_slots else sum(reference_counts)
        if term.queue is not None:
            storage = term.queue.storage
            references = min(storage.memory_size, storage.num_filled + sum(anchor_counts))
        given_tuples.check_range(comm, info.index_bounds, sum(anchor_counts), references)

    bounds = info.index_bounds[comm.rank]
    local = given_tuples.keep_local_anchors(call.inputs.indices, bounds, anchor_counts[comm.rank])
    tuples = dict.fromkeys(map(Numbering.of, call.terms), local)
    if Numbering.GLOBAL_ROWS in tuples:
        local_references = local_slice(reference_counts, comm.rank)
        tuples[Numbering.GLOBAL_ROWS] = given_tuples.in_rank_order(local, local_references)
    if Numbering.QUEUE_SLOTS in tuples and call.inputs.mined_references is not None:
        # In one process, the queue would read the miner's global row numbers as slots.
        tuples[Numbering.QUEUE_SLOTS] = given_tuples.in_rank_order(local, call.inputs.mined_references)
    return tuples


def _cast(value: Number, inputs: Inputs) -> Number:
    """Returns a cast copy. pml would change the parameter's dtype permanently."""
    if not isinstance(value, Tensor):
        return value
    _move_once(value, inputs.type.device)
    return move_to(value, inputs.type.device, inputs.working_dtype(value))


def _move_once(value: Tensor, device: torch.device) -> None:
    """Class weights follow the embeddings to their device, as in pml."""
    if isinstance(value, torch.nn.Parameter) and value.device != device and value.numel() > 1:
        gradient = value.grad
        value.grad = None
        value.data = value.data.to(device)
        value.grad = None if gradient is None else gradient.to(device)
