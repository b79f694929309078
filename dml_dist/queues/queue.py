"""A FIFO queue with any columns, for use outside our losses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.checks import as_tensor, require_positive_int, require_tensor
from ..errors import InputError, InputTypeError
from .owner import QueueOwner
from .storage import QueueStorage


class Queue(QueueOwner):
    """Keeps the last `memory_size` rows that the ranks have enqueued, in the same order on every rank.

    It is saved in `state_dict`, follows `.to()`, and is not broadcast by DDP.

    Args:
        memory_size: the number of rows to keep. It must hold one global batch.
        columns: maps each column's name to an example row, which gives its shape and dtype, as in
            `{"image": torch.empty(256), "id": torch.tensor(0)}`.
        group: the ranks that share the queue. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    def __init__(
        self,
        memory_size: int,
        columns: Mapping[str, Tensor],
        *,
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(group, timeout)
        require_positive_int("memory_size", memory_size)
        _check_columns(columns)
        # Sorted, since the ranks' dicts may be in different orders.
        self.queue = QueueStorage(int(memory_size), {name: columns[name] for name in sorted(columns)})

    def enqueue(self, rows: Mapping[str, Any]) -> None:
        """Appends every rank's rows in rank order, detached. Row counts may differ between ranks.

        `rows` maps each column's name to (rows, ...): a tensor, an array or a list. Nothing is written in
        eval mode, or if any rank has a non-finite value.

        Collectives: one handshake, and one gather if it writes.
        """
        self(rows)  # so that forward hooks run, such as the one by which a Trainer sets the mode

    @torch.compiler.disable
    def forward(self, rows: Mapping[str, Any]) -> None:
        """See `enqueue`."""
        given = rows.values() if isinstance(rows, Mapping) else ()
        tensors = [each for each in (*given, *self.queue.columns.values()) if isinstance(each, Tensor)]
        like = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
        self._enqueue(like, lambda: self._read(rows, like.device), writes=self.training)

    @torch.compiler.disable
    def __getitem__(self, name: str) -> Tensor:
        """A copy of a column's written rows, oldest first: (len(self), ...). Collectives: none."""
        columns = self.queue.columns
        if name not in columns:
            raise KeyError(f"the queue has no column {name!r}, only {list(columns)}")
        written, oldest = columns[name][: len(self)], self.queue.next_slot
        return torch.cat([written[oldest:], written[:oldest]])

    def __len__(self) -> int:
        """The number of rows written so far, at most `memory_size`."""
        return self.queue.num_filled

    def __repr__(self) -> str:
        return repr(self.queue)

    def _read(self, rows: Mapping[str, Any], device: torch.device) -> dict[str, Tensor]:
        columns = self.queue.columns
        if not isinstance(rows, Mapping):
            raise InputTypeError(
                f"rows must be a dict with the keys {list(columns)}, not a {type(rows).__name__}"
            )
        if rows.keys() != columns.keys():
            raise InputError(f"rows has the keys {list(rows)}, but the queue's columns are {list(columns)}")
        tensors = {name: _read_column(name, rows[name], column, device) for name, column in columns.items()}
        lengths = {name: len(tensor) for name, tensor in tensors.items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"all columns must have equally many rows, but have {lengths}")
        return tensors


def _check_columns(columns: object) -> None:
    if not isinstance(columns, Mapping) or not columns:
        raise InputTypeError(f"columns must be a dict from names to example rows, not {columns!r}")
    for name, example in columns.items():
        # Each column is a submodule of the storage.
        if not isinstance(name, str) or not name or "." in name or name in dir(QueueStorage(0, {})):
            raise InputError(
                f"{name!r} cannot name a column: use a string without dots that is not a module's attribute"
            )
        require_tensor(f"columns[{name!r}]", example)


def _read_column(name: str, value: Any, column: Tensor, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        require_tensor(name, value)
    tensor = as_tensor(name, value, device)
    if tensor.ndim == 0:
        raise InputError(f"{name} must have one entry for each row, but has 0 axes")
    if tensor.shape == (0,):  # as `[]` has
        return tensor.new_empty(0, *column.shape[1:])
    if not column.is_floating_point() and tensor.dtype != column.dtype:
        is_changed = tensor.to(column.dtype) != tensor
        if is_changed.any():
            raise InputError(
                f"{name} has {tensor[is_changed][0].item()}, which its column of {column.dtype} cannot hold"
            )
    return tensor
