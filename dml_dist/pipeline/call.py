"""One rank's call as plain data: its validated inputs, and the terms to compute from them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number, needs_grad
from ..base.checks import describe_presence, read_labels, read_matrix, require_aligned
from ..base.settings import Settings, flatten_settings
from ..base.tensors import autocast_dtype, widen_dtype
from ..base.tuples import Indices
from ..fused.backends import RowType
from ..queues.storage import QueueStorage
from .objective import Batch, Objective, Placement


@dataclass
class Inputs:
    """A call's tensors by name, whose row counts may differ between ranks. The first holds the anchors."""

    rows: dict[str, Tensor]  # embeddings, which may need a gradient
    labels: dict[str, Tensor] = field(default_factory=dict)  # labels, ids and masks
    indices: Indices | None = None  # in pml's numbering, into the first and the last of `rows`
    must_match: dict[str, object] = field(default_factory=dict)  # compared across ranks in the handshake
    flags: dict[str, bool] = field(default_factory=dict)  # may differ between ranks
    settings: dict[str, object] = field(default_factory=dict)  # hyperparameters, equal on all ranks
    mined_references: slice | None = None  # if a wrapped miner made `indices`: this rank's references
    padded: Collection[str] = ()  # those of `rows` whose axis 1 may differ between the ranks

    must_be_finite = True  # then a non-finite row makes the loss and all gradients NaN

    def __post_init__(self) -> None:
        anchors = next(iter(self.rows.values()))
        floats = {rows.dtype for rows in self.rows.values() if rows.is_floating_point()}
        dtype = reduce(torch.promote_types, floats or {torch.float32})
        self.needs_grad = any(map(needs_grad, self.rows.values()))
        self.type = RowType(dtype, anchors.device, anchors.shape[-1])
        self.compute_dtype = torch.float64 if dtype == torch.float64 else torch.float32
        self.autocast = autocast_dtype(anchors.device) if dtype != torch.float64 else None

    def drop_rows(self) -> None:
        """Makes this a rank without rows."""
        self.rows = {name: rows[:0] for name, rows in self.rows.items()}
        self.labels = {name: labels[:0] for name, labels in self.labels.items()}
        self.indices = self.indices and tuple(part[:0] for part in self.indices)

    def working_dtype(self, tensor: Tensor) -> torch.dtype:
        """The dtype in which an objective is given `tensor`."""
        return self.compute_dtype

    def scalar(self, value: Number) -> Tensor:
        """`value` on the rows' device, in the dtype of the loss."""
        if isinstance(value, Tensor):
            return value.to(self.compute_dtype)
        return torch.full((), value, dtype=self.compute_dtype, device=self.type.device)


class AnyTensors(Inputs):
    """Inputs of a user's function. They may hold -inf as a mask, and only half precision is widened."""

    must_be_finite = False

    def working_dtype(self, tensor: Tensor) -> torch.dtype:
        return widen_dtype(tensor.dtype)


class QueueWrite(NamedTuple):
    """What a call adds to a queue."""

    storage: QueueStorage
    sources: Mapping[str, tuple[str, ...]]  # for each column, the names of the inputs that are appended to it
    before_scoring: bool = False  # True if the loss compares with the queue after this write
    mask: str | None = None  # the name of a boolean input that selects the rows to write

    @property
    def names(self) -> list[str]:
        names = [name for sources in self.sources.values() for name in sources]
        return names if self.mask is None else [*names, self.mask]

    def new_rows(self, batch: Batch) -> dict[str, Tensor]:
        """Every rank's rows for each column, in its dtype. Raises unless the queue can hold them."""
        columns = self.storage.columns
        rows = {
            column: torch.cat([batch.gathered[name].detach() for name in names]).to(columns[column].dtype)
            for column, names in self.sources.items()
        }
        if self.mask is not None:
            (chosen,) = torch.where(batch.gathered[self.mask])
            rows = {column: values[chosen] for column, values in rows.items()}
        self.storage.require_room(len(rows["rows"]))
        return rows


class Numbering(Enum):
    """What the reference indices of given tuples point to."""

    GLOBAL_ROWS = auto()
    QUEUE_SLOTS = auto()


class Term(NamedTuple):
    """A module's value is the weighted sum of its terms."""

    objective: Objective
    weight: Number = 1
    queue: QueueWrite | None = None
    numbering: Numbering = Numbering.GLOBAL_ROWS


class Call(NamedTuple):
    inputs: Inputs
    terms: list[Term]

    @property
    def objectives(self) -> list[Objective]:
        return [term.objective for term in self.terms]

    def settings(self) -> Settings:
        """The hyperparameters of the inputs and of every term."""
        settings: Settings = {}
        for name, value in self.inputs.settings.items():
            settings |= flatten_settings(name, value)
        for number, term in enumerate(self.terms):
            suffix = f" of loss {number}" if len(self.terms) > 1 else ""
            of_term = flatten_settings("weight", term.weight) | term.objective.settings()
            settings |= {name + suffix: value for name, value in of_term.items()}
        return settings

    @property
    def writes(self) -> list[QueueWrite]:
        return [term.queue for term in self.terms if term.queue is not None]

    @property
    def trains(self) -> bool:
        learned = (value for each in self.objectives for value in (*each.parameters.values(), *each.shards))
        return self.inputs.needs_grad or any(map(needs_grad, learned))

    @property
    def allows_unequal_loss_scales(self) -> bool:
        """Whether a factor that one rank puts on the result weighs exactly the terms of its own anchors."""
        return all(
            objective.route.placement is Placement.LOCAL_ANCHORS
            and not objective.merges_across_ranks
            and not needs_grad(weight)
            for objective, weight, *_ in self.terms
        )

    @property
    def is_checked_on_host(self) -> bool:
        """Whether the host looks for non-finite rows before the handshake, which syncs a GPU.

        It must, to skip a queue write or to keep such a row from pml's own code. Otherwise the rows' sum
        stays on the device, and is multiplied by 0 and added to the loss.
        """
        if self.inputs.type.device.type == "cpu" or self.writes:
            return True
        return not all(objective.route.method.tolerates_nan for objective in self.objectives)


def read_two_towers(a: Tensor, b: Tensor, labels: object) -> Inputs:
    require_aligned("a and b", read_matrix("a", a), read_matrix("b", b))
    checked = read_labels("labels", labels, "a", a)
    label_tensors = {} if checked is None else {"labels": checked}
    rows = {"a": a, "b": b.to(a.device)}
    return Inputs(rows, label_tensors, must_match={"labels": describe_presence(labels)})
