"""What all modules with a queue share: saving and loading it, and enqueueing every rank's rows."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.autograd import is_in_backward
from ..comm.absence import name_ranks
from ..comm.groups import rank_and_size
from ..comm.handshake import handshake, require_same
from ..comm.module import WHICH_MODULE, GroupModule
from ..comm.payload import LocalRows, gather_rows
from ..errors import UnsupportedError
from ..sharding.spec import ShardSpec
from ..sharding.state_tensor import ShardedStateTensor, for_state_dict, local_part, unpack_state
from .checkpoint import check_saved_queue, check_shapes
from .sharded_storage import ShardedStorage
from .storage import QueueStorage


class QueueOwner(GroupModule):
    """A module whose submodule `queue` holds the same rows on every rank, or its share of them."""

    queue: QueueStorage

    @property
    def memory_size(self) -> int:
        return self.queue.memory_size if "queue" in vars(self)["_modules"] else 0

    def reset_queue(self) -> None:
        """Empty the queue in place. Call it on every rank. Collectives: none."""
        if self.memory_size:
            self.queue.reset()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        storage = self._storage() if self.memory_size else None
        state = super().state_dict(*args, **kwargs)
        if isinstance(storage, ShardedStorage) and not storage.spec.is_whole:
            for key in self._column_keys(kwargs.get("prefix", "".join(args[1:2]))).values():
                state[key] = for_state_dict(state[key], storage.spec, self.group)
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.memory_size:
            state |= self._check_state(state, prefix)
        super()._load_from_state_dict(state, prefix, *args)

    def _check_state(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        """Raises unless `state` fits this module. Returns the part of each column that this rank loads."""
        storage, keys = self._storage(), self._column_keys(prefix)
        saved = [key for key in keys.values() if key in state]
        for key in saved:
            saved_spec, values = unpack_state(state[key])
            if saved_spec is not None:
                state[key] = ShardedStateTensor(values, saved_spec)
        check_saved_queue(storage, state, keys, f"{prefix}queue._extra_state")
        check_shapes(self, state, prefix)
        whole = ShardSpec(0, storage.memory_size, ((0, storage.memory_size),))
        spec = storage.spec if isinstance(storage, ShardedStorage) else whole
        return {key: local_part(spec, state[key], key) for key in saved}

    def _column_keys(self, prefix: str) -> dict[str, str]:
        return {name: f"{prefix}queue.{name}._extra_state" for name in self.queue.columns}

    def _storage(self) -> QueueStorage:
        """`queue`, after a sharded one has allocated this rank's share."""
        if isinstance(self.queue, ShardedStorage):
            self.queue.assign(*rank_and_size(self.group))
        return self.queue

    def _enqueue(self, like: object, read: Callable[[], dict[str, Tensor]], writes: bool = True) -> None:
        """Writes every rank's rows, in rank order. The call's device is that of the tensor `like`.

        `read` validates the arguments and returns them by column. If it raises on any rank, all ranks raise.
        Without `writes`, the call is only checked.
        """
        with self._communicator(like, ".enqueue") as comm:
            comm.wait_for_device()
            with handshake(comm) as header:
                rows = self._in_stored_dtypes(read())
                storage = self.queue
                if writes:
                    refuse_recomputation()
                header.must_match |= storage.describe() | {"device": comm.device.type}
                is_checked = True
                if comm.size > 1:
                    header.must_match[WHICH_MODULE] = comm.connection.first_calls.get(storage, "this call")
                    is_checked = storage in comm.connection.first_calls and not storage.was_loaded
                header.per_rank = {
                    "rows": 0 if comm.is_padding_only else len(next(iter(rows.values()))),
                    "finite": all(each.isfinite().all() for each in rows.values()),
                    "checked": is_checked,
                }
            by_rank = header.gathered()
            if not all(by_rank["checked"]):
                require_same(comm, "(comparing state)", storage.describe_contents())
                comm.connection.first_calls[storage], storage.was_loaded = comm.connection.collectives, False
            if not writes:
                return
            if not all(by_rank["finite"]):
                ranks = name_ranks([rank for i, rank in enumerate(comm.ranks) if not by_rank["finite"][i]])
                warnings.warn(f"{comm.call} wrote nothing: a row on {ranks} is not finite.", stacklevel=2)
                return
            counts = by_rank["rows"]
            storage.require_room(sum(counts))
            shards = [LocalRows(values[: counts[comm.rank]], counts) for values in rows.values()]
            storage.write(dict(zip(rows, gather_rows(comm, shards), strict=True)))

    def _in_stored_dtypes(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Raises unless the rows fit their columns."""
        storage = self._storage()
        for name, values in rows.items():
            storage.accept(name, name, values)
        return {name: values.detach().to(storage.columns[name].dtype) for name, values in rows.items()}


def refuse_recomputation() -> None:
    """Raise while an activation checkpoint repeats a forward pass, which would enqueue its rows again."""
    if is_in_backward() and torch.is_grad_enabled():  # a backward hook, which may enqueue, builds no graph
        raise UnsupportedError(
            "a queue cannot be written inside an activation checkpoint, which would enqueue twice. "
            "Call it outside: it keeps no activations that a checkpoint could save."
        )
