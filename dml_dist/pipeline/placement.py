"""Builds each term's Batch: gathers the rows it needs, and connects their gradients back to their ranks.

Inside a loss, backward carries the single-process gradient. It is multiplied by the world size only where it
leaves for this rank's rows, which DDP's averaging undoes.
"""

from collections.abc import Collection
from itertools import islice

import torch
from torch import Tensor

from ..base.autograd import Number, needs_grad
from ..base.tensors import move_to
from ..base.tuples import Indices, aligned_groups, shift_anchors
from ..comm.communicator import Communicator
from ..comm.gradients import (
    attach_replicated_gradient,
    attach_summed_gradient,
    ensure_requires_grad,
    scale_gradient_by_world_size,
)
from ..comm.payload import LocalRows, gather_rows, unify_label_dtype
from .batch_info import BatchInfo
from .call import Call, Inputs, Numbering, Term
from .given_tuples import local_tuples
from .objective import TUPLES, Batch, Placement


class BatchBuilder:
    """The constructor casts this rank's inputs and parameters, and issues no collective."""

    def __init__(self, comm: Communicator, call: Call, info: BatchInfo) -> None:
        self.comm = comm
        self.call = call
        self.info = info
        self.tuples = local_tuples(comm, call, info.counts, info.index_bounds)
        inputs = call.inputs
        self.tensors = {name: rows.to(inputs.working_dtype(rows)) for name, rows in inputs.rows.items()}
        for name in info.trained:
            self.tensors[name] = ensure_requires_grad(self.tensors[name])
        for name, labels in inputs.labels.items():
            types = info.label_types[name]
            self.tensors[name] = labels if comm.size == 1 else unify_label_dtype(comm, name, labels, types)

        # What backward must reach on every rank: inputs, learned tensors, and the nodes that communicate.
        self.needs_backward = [self.tensors[name] for name in info.trained]
        for objective in call.objectives:
            self.needs_backward += filter(needs_grad, objective.parameters.values())
            for value in (*objective.parameters.values(), *objective.shards):
                _move_class_weights(value, inputs.type.device)

    def batches(self) -> list[Batch]:
        """One for each term. Collectives: one gather, unless no term reads other ranks' rows."""
        if self.comm.size == 1:
            return [self._whole_batch(term, self.tensors, self.tuples) for term in self.call.terms]
        gathered, all_tuples = self._gather()
        batches = [self._whole_batch(term, gathered, all_tuples) for term in self.call.terms]
        split = []
        for term, batch in zip(self.call.terms, batches, strict=True):
            if batch.route.placement is Placement.ALL:
                batch.local = batch.gathered = gathered | self._with_replicated_gradients(gathered)
            else:
                split.append((term, batch))
        if split:
            self._split_across_ranks(split, gathered)
        return batches

    def _whole_batch(
        self, term: Term, gathered: dict[str, Tensor], tuples: dict[Numbering, Indices]
    ) -> Batch:
        """The batch of a term that this rank evaluates for all the anchors and references."""
        inputs = self.call.inputs
        return Batch(
            local=gathered,
            gathered=gathered,
            starts=dict.fromkeys(self.tensors, 0),
            counts=self.info.counts,
            flags=self.info.flags,
            rank=self.comm.rank,
            route=term.objective.route,
            parameters={key: _cast(value, inputs) for key, value in term.objective.parameters.items()},
            dtype=inputs.compute_dtype,
            given_dtype=inputs.type.dtype,
            autocast=inputs.autocast,
            indices=tuples.get(term.numbering),
            all_indices=tuples.get(term.numbering),
        )

    def _gather(self) -> tuple[dict[str, Tensor], dict[Numbering, Indices]]:
        """Every rank's rows and given tuples, without a gradient. Rows are sent in their given dtype."""
        wanted = {name for term in self.call.terms for name in self._gathered_for(term)}
        given = self.tensors | self.call.inputs.rows
        names = [name for name in given if name in wanted]
        shards = [LocalRows(given[name], self.info.counts[name]) for name in names]

        tuples = self.tuples if TUPLES in wanted else {}
        for indices in tuples.values():
            shifted = shift_anchors(indices, sum(self.info.anchor_counts[: self.comm.rank]))
            for number, group in enumerate(aligned_groups(shifted)):
                counts = [bounds.local[number] for bounds in self.info.index_bounds]
                shards += [LocalRows(part, counts) for part in group]

        received = iter(gather_rows(self.comm, shards))
        gathered = {name: next(received).to(self.tensors[name].dtype) for name in names}
        all_tuples = {numbering: tuple(islice(received, len(parts))) for numbering, parts in tuples.items()}
        return gathered, all_tuples

    def _gathered_for(self, term: Term) -> Collection[str]:
        """The names of the inputs that the term needs from all ranks."""
        objective = term.objective
        if objective.route.placement is not Placement.LOCAL_ANCHORS:
            return [*self.tensors, TUPLES]
        return [*objective.references, *objective.constants, *(term.queue.names if term.queue else ())]

    def _with_replicated_gradients(self, gathered: dict[str, Tensor]) -> dict[str, Tensor]:
        shards = {name: LocalRows(self.tensors[name], self.info.counts[name]) for name in self.info.trained}
        return {name: attach_replicated_gradient(self.comm, shards[name], gathered[name]) for name in shards}

    def _split_across_ranks(self, split: list[tuple[Term, Batch]], gathered: dict[str, Tensor]) -> None:
        """Narrows the batches to this rank's part. One autograd node sums their gradients over ranks."""
        comm, info = self.comm, self.info
        scaled = {name: scale_gradient_by_world_size(comm, self.tensors[name]) for name in info.trained}
        summed: set[str] = set()
        for term, batch in split:
            has_all_anchors = batch.route.placement is Placement.LOCAL_REFERENCES
            summed.update(self.tensors if has_all_anchors else term.objective.references)
        names = [name for name in info.trained if name in summed and any(info.counts[name])]
        tables = [batch.parameters for _, batch in split]
        learned = [(table, key) for table in tables for key in table if needs_grad(table[key])]

        rows, parameters = attach_summed_gradient(
            comm,
            [LocalRows(scaled[name], info.counts[name]) for name in names],
            [gathered[name] for name in names],
            [table[key] for table, key in learned],
        )
        self.needs_backward += [*rows, *parameters]
        for (table, key), parameter in zip(learned, parameters, strict=True):
            table[key] = parameter

        for term, batch in split:
            batch.cross_rank = comm
            batch.local = batch.gathered = gathered | dict(zip(names, rows, strict=True))
            if batch.route.placement is Placement.LOCAL_ANCHORS:
                batch.local = self.tensors | scaled
                batch.starts = {name: sum(counts[: comm.rank]) for name, counts in info.counts.items()}
                batch.indices = self.tuples.get(term.numbering)


def _cast(value: Number, inputs: Inputs) -> Number:
    """Returns a cast copy. pml would change the parameter's dtype permanently."""
    if not isinstance(value, Tensor):
        return value
    return move_to(value, inputs.type.device, inputs.working_dtype(value))


def _move_class_weights(value: Number, device: torch.device) -> None:
    """Class weights follow the embeddings to their device, as in pml."""
    if isinstance(value, torch.nn.Parameter) and value.device != device and value.numel() > 1:
        gradient = value.grad
        value.grad = None
        value.data = value.data.to(device)
        value.grad = None if gradient is None else gradient.to(device)
