"""A call's first handshake: checks that all ranks make the same call, and shares their inputs' sizes."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.autograd import needs_grad
from ..base.checks import NO_LABELS, describe_tensor, label_type
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..queues.owner import refuse_recomputation
from ..queues.sharded_storage import ShardedStorage
from ..sharding.class_weights import refuse_equal_shards, shard_fingerprints
from .call import Call, Inputs
from .given_tuples import IndexBounds, find_index_bounds

NON_FINITE = "a row is known to be non-finite"


class BatchInfo(NamedTuple):
    """What every rank knows of all ranks' inputs. The dicts are keyed by input name, and lists by rank."""

    counts: dict[str, list[int]]  # the number of rows
    lengths: dict[str, int]  # the longest axis 1, for padded inputs
    trained: list[str]  # the embeddings that need a gradient on any rank
    label_types: dict[str, list[int]]  # indices into LABEL_TYPES
    flags: dict[str, bool]  # each is true if it is true on any rank
    index_bounds: list[IndexBounds]  # empty without an indices_tuple

    @property
    def anchor_counts(self) -> list[int]:
        return next(iter(self.counts.values()))


def exchange_batch_info(
    comm: Communicator, call: Call, must_match: Mapping[str, object], flags: Mapping[str, bool]
) -> BatchInfo:
    """Raises on every rank unless all can make this call. Collectives: one handshake.

    `must_match` and `flags` are the module's own, in addition to those of the call's inputs.
    """
    inputs = call.inputs
    fingerprints: dict[Any, int] = {}
    with handshake(comm) as header:
        _check_queues(comm, call)
        flags = {**flags, **inputs.flags, NON_FINITE: _has_non_finite_row(comm, call)}
        header.per_rank = {("flag", name): value for name, value in flags.items()}
        header.per_rank |= _local_sizes(inputs)
        header.vector = _local_index_bounds(comm, inputs)
        if comm.size > 1:
            fingerprints = _shard_fingerprints(comm, call)
            header.per_rank |= fingerprints
            header.must_match |= _describe_inputs(inputs) | dict(must_match) | _describe_terms(call)

    by_rank = header.gathered()
    for number, what in fingerprints:
        refuse_equal_shards(comm, what, by_rank[number, what])
    return BatchInfo(
        counts={name: by_rank["rows", name] for name in (*inputs.rows, *inputs.labels)},
        lengths={name: max(by_rank["axis 1", name]) for name in inputs.padded},
        trained=[name for name in inputs.rows if any(by_rank["needs grad", name])],
        label_types={name: by_rank["label type", name] for name in inputs.labels},
        flags={name: any(by_rank["flag", name]) for name in flags},
        index_bounds=[IndexBounds(each[0], each[1], each[2:]) for each in header.gathered_vectors() if each],
    )


def _check_queues(comm: Communicator, call: Call) -> None:
    name, anchors = next(iter(call.inputs.rows.items()))
    for write in call.writes:
        if isinstance(write.storage, ShardedStorage):
            write.storage.assign(comm.rank, comm.size)
        write.storage.accept("rows", name, anchors)
        if write.storage.is_training:
            refuse_recomputation()


def _shard_fingerprints(comm: Communicator, call: Call) -> dict[Any, int]:
    shards = [shard for objective in call.objectives for shard in objective.shards]
    if shards:
        comm.wait_for_device()
    by_shard = enumerate(map(shard_fingerprints, shards))
    return {(number, what): value for number, values in by_shard for what, value in values.items()}


def _has_non_finite_row(comm: Communicator, call: Call) -> bool:
    """Checks this rank's rows, also in the dtype in which a queue would store them."""
    if not call.inputs.must_be_finite or not call.is_checked_on_host:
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


def _local_sizes(inputs: Inputs) -> dict[Hashable, int]:
    sizes: dict[Hashable, int] = {("axis 1", name): inputs.rows[name].shape[1] for name in inputs.padded}
    for name, rows in inputs.rows.items():
        sizes["rows", name] = rows.shape[0]
        sizes["needs grad", name] = needs_grad(rows)
    for name, labels in inputs.labels.items():
        sizes["rows", name] = labels.shape[0]
        sizes["label type", name] = NO_LABELS if labels.dtype == torch.bool else label_type(labels)
    return sizes


def _local_index_bounds(comm: Communicator, inputs: Inputs) -> Sequence[int]:
    if inputs.indices is None:
        return ()
    comm.wait_for_device()
    anchors = next(iter(inputs.rows.values()))
    return find_index_bounds(inputs.indices, len(anchors), alone=comm.size == 1)


def _describe_inputs(inputs: Inputs) -> dict[str, object]:
    must_match: dict[str, object] = {}
    for name, rows in inputs.rows.items():
        must_match |= describe_tensor(name, rows, is_padded=name in inputs.padded)
    return must_match | inputs.must_match | {"grad mode": torch.is_grad_enabled()}


def _describe_terms(call: Call) -> dict[str, object]:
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
        if term.queue is not None:
            must_match |= {name + suffix: value for name, value in term.queue.storage.describe().items()}
    return must_match
