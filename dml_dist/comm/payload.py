"""Moving rows between ranks that hold different numbers of them. No gradients here."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .channel import Channel


class Shard(NamedTuple):
    """This rank's rows of a tensor, and every rank's row count."""

    rows: Tensor
    counts: Sequence[int]


def own_span(counts: Sequence[int], rank: int) -> slice:
    start = sum(counts[:rank])
    return slice(start, start + counts[rank])


def gather_rows(channel: Channel, shards: Sequence[Shard]) -> list[Tensor]:
    """Every rank's rows of each shard, in rank order. Collectives: one gather for all the shards."""
    if channel.size == 1 or not shards:
        return [shard.rows.detach() for shard in shards]
    sizes = [max(counts) * _row_bytes(rows) for rows, counts in shards]
    sent = torch.zeros(sum(sizes), dtype=torch.uint8, device=shards[0].rows.device)
    for (rows, _), part in zip(shards, sent.split(sizes), strict=True):
        part[: len(rows) * _row_bytes(rows)] = _to_bytes(rows)
    gathered = []
    for (rows, counts), part in zip(shards, channel.all_gather(sent).split(sizes, dim=1), strict=True):
        if min(counts) < max(counts):
            part = torch.cat([own[: n * _row_bytes(rows)] for own, n in zip(part, counts, strict=True)])
        gathered.append(_from_bytes(part, sum(counts), rows))
    return gathered


def send_rows(channel: Channel, rows: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
    """Send `send[r]` consecutive rows to each rank r. Collectives: one all-to-all."""
    received = channel.all_to_all(_to_bytes(rows).view(len(rows), _row_bytes(rows)), send, receive)
    return _from_bytes(received, sum(receive), rows)


def sum_to_owners(channel: Channel, rows: Tensor, counts: Sequence[int]) -> Tensor:
    """(all rows, ...) -> (own rows, ...), summed over the ranks. Collectives: one all-to-all.

    This moves the bytes of a reduce-scatter. On gloo it is faster than one, and honours a timeout.
    """
    own = counts[channel.rank]
    received = send_rows(channel, rows, counts, [own] * channel.size)
    return received.view(channel.size, own, *rows.shape[1:]).sum(0)


def copy_from_first_rank(channel: Channel, tensor: Tensor) -> Tensor:
    """Rank 0's value of a tensor whose shape all ranks share. Collectives: one broadcast."""
    return _from_bytes(channel.broadcast(_to_bytes(tensor)), 1, tensor[None])[0]


def _row_bytes(rows: Tensor) -> int:
    return math.prod(rows.shape[1:]) * rows.element_size()


def _to_bytes(tensor: Tensor) -> Tensor:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8)


def _from_bytes(data: Tensor, rows: int, like: Tensor) -> Tensor:
    flat = like.new_empty(rows * math.prod(like.shape[1:]))
    flat.view(torch.uint8).view(data.shape).copy_(data)
    return flat.view(rows, *like.shape[1:])
