"""Gathers the rows that each term needs, and connects their gradients back to the ranks that own them.

Inside a loss, backward carries the single-process gradient. It is multiplied by the world size only where it
leaves for this rank's rows, which DDP's averaging undoes.
"""

from collections.abc import Collection
from functools import partial
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from ..base.autograd import needs_grad
from ..base.tuples import Indices, aligned_groups, shift_anchors
from ..comm.communicator import Communicator
from ..comm.gradients import attach_replicated_gradient, attach_summed_gradient, scale_gradient_by_world_size
from ..comm.payload import LocalRows, gather_rows
from ..comm.sums import all_reduce_max, all_reduce_sum, gather_stacked
from ..fused.cross_rank import CrossRankOps
from .batch import Batch
from .batch_info import BatchInfo
from .call import Call, Term
from .local import LocalInputs, Numbering
from .objective import TUPLES, Parameters
from .routes import Placement

ADDING_UP = "(adding up the ranks' terms)"  # names this stage of a call in error messages


class PlacedBatches(NamedTuple):
    batches: list[Batch]  # one per term, like `parameters`
    parameters: list[Parameters]
    collective: list[Tensor]  # tensors whose backward is a collective, so every rank must reach them


class GatheredInputs(NamedTuple):
    """Every rank's rows and given tuples, in rank order and without a gradient."""

    tensors: dict[str, Tensor]
    tuples: dict[Numbering, Indices]


class VisibleRows(NamedTuple):
    """The fields of a Batch that depend on the placement."""

    local: dict[str, Tensor]
    gathered: dict[str, Tensor]
    starts: dict[str, int]


def place_batches(comm: Communicator, call: Call, info: BatchInfo, local: LocalInputs) -> PlacedBatches:
    """Collectives: one gather, unless no term reads other ranks' rows."""
    from_start = dict.fromkeys(local.tensors, 0)
    if comm.size == 1:
        visible = VisibleRows(local.tensors, local.tensors, from_start)
        batches = [_batch(comm, call, info, term, visible, local.tuples, local.tuples) for term in call.terms]
        return PlacedBatches(batches, local.parameters, [])

    gathered = _gather(comm, call, info, local)
    summed = _attach_split_gradients(comm, call, info, local, gathered)
    batches = []
    for term in call.terms:
        placement = term.objective.route.placement
        if placement is Placement.ALL:
            replicated = _attach_replicated_gradients(comm, info, local, gathered)
            visible = VisibleRows(replicated, replicated, from_start)
        elif placement is Placement.LOCAL_REFERENCES:
            visible = VisibleRows(summed.gathered, summed.gathered, from_start)
        else:
            starts = {name: sum(counts[: comm.rank]) for name, counts in info.counts.items()}
            visible = VisibleRows(summed.local, summed.gathered, starts)
        tuples = local.tuples if placement is Placement.LOCAL_ANCHORS else gathered.tuples
        batches.append(_batch(comm, call, info, term, visible, tuples, gathered.tuples))
    return PlacedBatches(batches, summed.parameters, summed.collective)


def _gathered_for(term: Term, local: LocalInputs) -> Collection[str]:
    """The names of the inputs that the term needs from all ranks."""
    objective = term.objective
    if objective.route.placement is not Placement.LOCAL_ANCHORS:
        return [*local.tensors, TUPLES]
    return [*objective.references, *objective.constants, *(term.queue.names if term.queue else ())]


def _summed_for(term: Term, local: LocalInputs) -> Collection[str]:
    """The names of the gathered inputs whose gradients have to be summed over the ranks."""
    placement = term.objective.route.placement
    if placement is Placement.LOCAL_REFERENCES:
        return local.tensors
    return term.objective.references if placement is Placement.LOCAL_ANCHORS else ()


def _batch(
    comm: Communicator,
    call: Call,
    info: BatchInfo,
    term: Term,
    visible: VisibleRows,
    tuples: dict[Numbering, Indices],
    all_tuples: dict[Numbering, Indices],
) -> Batch:
    route = term.objective.route
    cross_rank = None
    if comm.size > 1 and route.placement is not Placement.ALL:
        cross_rank = CrossRankOps(
            comm.rank,
            comm.size,
            gather=partial(gather_stacked, comm, ADDING_UP),
            largest=partial(all_reduce_max, comm, ADDING_UP),
            total=partial(all_reduce_sum, comm, ADDING_UP),
        )
    return Batch(
        local=visible.local,
        gathered=visible.gathered,
        starts=visible.starts,
        counts=info.counts,
        flags=info.flags,
        has_all_anchors=comm.size == 1 or route.placement is not Placement.LOCAL_ANCHORS,
        rank=comm.rank,
        route=route,
        dtype=call.inputs.compute_dtype,
        given_dtype=call.inputs.type.dtype,
        autocast=call.inputs.autocast,
        cross_rank=cross_rank,
        indices=tuples.get(Numbering.of(term)),
        all_indices=all_tuples.get(Numbering.of(term)),
    )


def _gather(comm: Communicator, call: Call, info: BatchInfo, local: LocalInputs) -> GatheredInputs:
    """Embeddings are sent in the dtype in which they were given."""
    wanted = {name for term in call.terms for name in _gathered_for(term, local)}
    given = local.tensors | call.inputs.rows
    names = [name for name in given if name in wanted]
    shards = [LocalRows(given[name], info.counts[name]) for name in names]

    tuples = local.tuples if TUPLES in wanted else {}
    anchor_counts = next(iter(info.counts.values()))
    for local_rows in tuples.values():
        shifted = shift_anchors(local_rows, sum(anchor_counts[: comm.rank]))
        for number, group in enumerate(aligned_groups(shifted)):
            counts = [bounds.local[number] for bounds in info.index_bounds]
            shards += [LocalRows(part, counts) for part in group]

    received = iter(gather_rows(comm, shards))
    tensors = {name: next(received).to(local.tensors[name].dtype) for name in names}
    all_tuples = {numbering: tuple(islice(received, len(parts))) for numbering, parts in tuples.items()}
    return GatheredInputs(tensors, all_tuples)


def _attach_replicated_gradients(
    comm: Communicator, info: BatchInfo, local: LocalInputs, gathered: GatheredInputs
) -> dict[str, Tensor]:
    """The gathered tensors with their gradients, for a term that every rank evaluates whole."""
    tensors = dict(gathered.tensors)
    for name in info.trained:
        shard = LocalRows(local.tensors[name], info.counts[name])
        tensors[name] = attach_replicated_gradient(comm, shard, tensors[name])
    return tensors


class SplitInputs(NamedTuple):
    """The tensors for the terms that are split across ranks."""

    local: dict[str, Tensor]
    gathered: dict[str, Tensor]
    parameters: list[Parameters]
    collective: list[Tensor]


def _attach_split_gradients(
    comm: Communicator, call: Call, info: BatchInfo, local: LocalInputs, gathered: GatheredInputs
) -> SplitInputs:
    """Adds one autograd node that sums the gradients of references and learned tensors over the ranks."""
    split = [i for i, each in enumerate(call.objectives) if each.route.placement is not Placement.ALL]
    if not split:
        return SplitInputs({}, {}, local.parameters, [])
    scaled = {name: scale_gradient_by_world_size(comm, local.tensors[name]) for name in info.trained}
    local_rows = local.tensors | scaled
    wanted = {name for term in call.terms for name in _summed_for(term, local)}
    names = [name for name in info.trained if name in wanted and any(info.counts[name])]
    trained = {
        (number, key): value
        for number in split
        for key, value in local.parameters[number].items()
        if needs_grad(value)
    }

    rows, summed_parameters = attach_summed_gradient(
        comm,
        [LocalRows(local_rows[name], info.counts[name]) for name in names],
        [gathered.tensors[name] for name in names],
        list(trained.values()),
    )
    parameters = [dict(values) for values in local.parameters]
    for (number, key), summed_parameter in zip(trained, summed_parameters, strict=True):
        parameters[number][key] = summed_parameter
    return SplitInputs(
        local_rows,
        gathered.tensors | dict(zip(names, rows, strict=True)),
        list(parameters),
        [*rows, *summed_parameters],
    )
