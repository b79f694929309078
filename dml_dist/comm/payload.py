"""Moves rows and random state between ranks, without gradients. Row counts may differ between ranks."""

import math
import pickle
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ..base.checks import LABEL_TYPES, NO_LABELS
from ..base.random_state import RandomState, current_state, replay_rng
from ..base.tensors import widen_dtype
from ..errors import RankMismatchError
from .communicator import Communicator
from .handshake import handshake, list_sides, ranks_by_value


class LocalRows(NamedTuple):
    """This rank's rows of a tensor, and every rank's row count."""

    rows: Tensor
    counts: Sequence[int]


def gather_rows(comm: Communicator, shards: Sequence[LocalRows]) -> list[Tensor]:
    """Every rank's rows of each shard, in rank order. Collectives: one gather for all the shards."""
    if comm.size == 1 or not shards:
        return [shard.rows.detach() for shard in shards]
    sizes = [max(counts) * _row_bytes(rows) for rows, counts in shards]
    parts = [_to_bytes(rows) for rows, _ in shards]
    padded = [p if p.numel() == n else pad(p, (0, n - p.numel())) for p, n in zip(parts, sizes, strict=True)]
    sent = torch.cat(padded)
    gathered = []
    for (rows, counts), part in zip(shards, comm.all_gather(sent).split(sizes, dim=1), strict=True):
        if min(counts) < max(counts):
            part = torch.cat([local[: n * _row_bytes(rows)] for local, n in zip(part, counts, strict=True)])
        gathered.append(_from_bytes(part, sum(counts), rows))
    return gathered


def send_rows(comm: Communicator, rows: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
    """Send `send[r]` consecutive rows to each rank r. Collectives: one all-to-all."""
    received = comm.all_to_all(_to_bytes(rows).view(len(rows), _row_bytes(rows)), send, receive)
    return received.view(-1).view(rows.dtype).view(sum(receive), *rows.shape[1:])


def sum_to_owners(comm: Communicator, rows: Tensor, counts: Sequence[int]) -> Tensor:
    """(all rows, ...) -> (this rank's rows, ...), summed over the ranks. Collectives: one reduce-scatter.

    On gloo it is an all-to-all of the same bytes, which is faster there and honours a timeout. Not so on
    NCCL, which would keep buffers for every pair of ranks that an all-to-all has connected.
    """
    local, trailing = counts[comm.rank], rows.shape[1:]
    if not comm.connection.is_accelerated(rows.device):
        received = send_rows(comm, rows, counts, [local] * comm.size)
        return received.view(comm.size, local, *trailing).sum(0)
    sent = rows.detach().to(widen_dtype(rows.dtype))
    if min(counts) < max(counts):
        sent = pad_sequence(list(sent.split(list(counts))), batch_first=True)
    total = comm.reduce_scatter(sent.reshape(comm.size, sent.numel() // comm.size).contiguous())
    return total.view(max(counts), *trailing)[:local].to(rows.dtype)


def copy_from_first_rank(comm: Communicator, tensor: Tensor) -> Tensor:
    """Rank 0's value of a tensor whose shape all ranks share. Collectives: one broadcast."""
    return _from_bytes(comm.broadcast(_to_bytes(tensor)), 1, tensor[None])[0]


def overwrite_with_first_ranks(comm: Communicator, tensors: Iterable[Tensor]) -> None:
    """Gives each tensor rank 0's value, in place. Collectives: one broadcast for each."""
    for tensor in tensors:
        # Through .data, as the tensor may already be in this step's graph.
        tensor.data.copy_(copy_from_first_rank(comm, tensor))


def object_from_first_rank(comm: Communicator, stage: str, make: Callable[[], Any]) -> Any:
    """Every rank runs `make`, and gets rank 0's result. Collectives: one handshake and one broadcast."""
    with handshake(comm, stage) as header:
        value = make()
        data = pickle.dumps(value) if comm.rank == 0 else b""
        header.per_rank = {"bytes": len(data)}
    if comm.size == 1:
        return value
    padded = bytearray(data.ljust(header.gathered()["bytes"][0]))
    received = comm.broadcast(torch.frombuffer(padded, dtype=torch.uint8))
    return value if comm.rank == 0 else pickle.loads(received.numpy().tobytes())


def unify_label_dtype(comm: Communicator, name: str, labels: Tensor, types: Sequence[int]) -> Tensor:
    """`labels` in a dtype that holds those of all ranks. Empty ones are ignored, as `[]` has no dtype."""
    if labels.dtype == torch.bool:
        return labels
    codes = zip(comm.ranks, types, strict=True)
    ranks_of = ranks_by_value({rank: LABEL_TYPES[code] for rank, code in codes if code != NO_LABELS})
    if len(ranks_of) <= 1:
        return labels.to(next(iter(ranks_of), torch.int64))
    if torch.int64 not in ranks_of:
        return labels.to(torch.float64 if torch.float64 in ranks_of else torch.float32)
    raise RankMismatchError(f"{comm.call}: the ranks disagree. {name} dtype: {list_sides(ranks_of)}.")


def shared_rng(comm: Communicator) -> AbstractContextManager[None]:
    """A context in which every rank draws what rank 0 draws. Only rank 0's generators advance.

    Collectives: one broadcast, when this is called.
    """
    if comm.size == 1:
        return nullcontext()
    state = rng_of_first_rank(comm)
    return nullcontext() if comm.rank == 0 else replay_rng(state)


def rng_of_first_rank(comm: Communicator) -> RandomState:
    """Collectives: one broadcast."""
    local = current_state([comm.device])
    (version, words, _), (kind, keys, *cursor) = local.of_python, local.of_numpy
    numbers = torch.from_numpy(np.concatenate([words, keys, cursor], dtype=np.float64))
    parts = [numbers.view(torch.uint8), *local.of_torch.values()]
    numbers, *states = comm.broadcast(torch.cat(parts)).split([len(part) for part in parts])
    if comm.rank == 0:
        return local
    *whole, gaussian = numbers.view(torch.float64).tolist()
    *whole, position, has_gaussian = map(int, whole)
    of_torch = {device: state.clone() for device, state in zip(local.of_torch, states, strict=True)}
    of_numpy = kind, whole[len(words) :], position, has_gaussian, gaussian
    return RandomState(of_torch, of_numpy, (version, tuple(whole[: len(words)]), None))


def _row_bytes(rows: Tensor) -> int:
    return math.prod(rows.shape[1:]) * rows.element_size()


def _to_bytes(tensor: Tensor) -> Tensor:
    # contiguous() may leave any stride on an axis of length 0 or 1, which a view as bytes refuses.
    return tensor.detach().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _from_bytes(data: Tensor, rows: int, like: Tensor) -> Tensor:
    result = like.new_empty(rows, *like.shape[1:])  # a copy, because `data` may not be aligned for the dtype
    result.view(-1).view(torch.uint8).view(data.shape).copy_(data)
    return result
