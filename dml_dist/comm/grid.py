"""CPU collectives in two hops, so that a rank's messages and connections grow with the root of the ranks.

The ranks form a grid. A row holds consecutive ranks, and a column has a member in every row. Each is a gloo
group. Where the ranks do not fill a rectangle, some rows end in a spare rank. It joins a column too, where it
only receives, since another member of its row is there to send.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import chain, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

MOST_RANKS_IN_ONE_HOP = 8
Limit = Callable[[], timedelta]  # the time that is left


def grid_layout(size: int) -> tuple[list[list[int]], list[list[int]]]:
    """The ranks of each row and of each column, ascending."""
    count = math.isqrt(size)
    edges = [size * row // count for row in range(count + 1)]
    rows = [list(range(start, stop)) for start, stop in pairwise(edges)]
    width = size // count
    columns = [[row[column] for row in rows] for column in range(width)]
    spares = [row[width] for row in rows if len(row) > width]
    for column, spare in zip(columns, spares, strict=False):
        column.append(spare)
    return rows, [sorted(column) for column in columns]


class Hops:
    """Several of gloo's works as one. Polling it starts each hop once the one before has completed."""

    def __init__(self, hops: Callable[[Limit], Iterator[Any]], limit: timedelta) -> None:
        deadline = time.monotonic() + limit.total_seconds()
        self.rest = hops(lambda: timedelta(seconds=max(0.01, deadline - time.monotonic())))
        self.current = next(self.rest)

    def is_completed(self) -> bool:
        try:
            while self.current is not None and self.current.is_completed():
                self._advance()
        except RuntimeError:
            return True  # `wait` raises it again
        return self.current is None

    def wait(self, *limit: timedelta) -> None:
        while self.current is not None:
            self._advance(*limit)

    def _advance(self, *limit: timedelta) -> None:
        self.current.wait(*limit)
        self.current = next(self.rest, None)


class Grid:
    """Stands in for a gloo group of all the ranks. `connect(name, members)` builds a row's or column's."""

    def __init__(self, rank: int, size: int, connect: Callable[[str, list[int]], Any]) -> None:
        self.rank = rank
        self.rows, self.columns = grid_layout(size)
        self.row = next(row for row in self.rows if rank in row)
        self.column = next(column for column in self.columns if rank in column)
        self.row_group = connect(f"row {self.row[0]}", self.row)
        self.column_group = connect(f"column {self.column[0]}", self.column)
        # The ranks that each member of the column sends for: its row, or nobody if it is a spare.
        senders = {member: row for row in self.rows for member in row[: len(self.columns)]}
        self.sources = [senders.get(member, []) for member in self.column]
        self.is_spare = rank not in senders

    def all_gather(self, received: Tensor, sent: Tensor, limit: timedelta) -> Hops:
        """(n,) -> `received`, (ranks, n)."""

        def hops(left: Limit) -> Iterator[Any]:
            of_row = sent.new_empty(len(self.row), len(sent))
            yield self.row_group.alltoall_base(of_row, sent.expand_as(of_row).contiguous(), [], [], left())
            passed_on = of_row[:0] if self.is_spare else of_row
            send, receive = [len(passed_on)] * len(self.column), list(map(len, self.sources))
            copies = passed_on.repeat(len(self.column), 1)
            yield self.column_group.alltoall_base(received, copies, receive, send, left())

        return Hops(hops, limit)

    def alltoall_base(
        self, received: Tensor, sent: Tensor, receive: Sequence[int], send: Sequence[int], limit: timedelta
    ) -> Hops:
        """Rows go to the member of the sender's row that is in their target's column, and on from there."""

        def hops(left: Limit) -> Iterator[Any]:
            parts = sent.split(list(send))
            targets = [*self.columns, []][: len(self.row)]  # by member of this row
            own_targets = 0 if self.is_spare else len(self.column)
            outgoing = torch.tensor([send[target] for target in chain(*targets)], device="cpu")
            sizes = outgoing.new_empty(len(self.row), own_targets)  # by source and target
            splits = [own_targets] * len(self.row), list(map(len, targets))
            yield self.row_group.alltoall_base(sizes.view(-1), outgoing, *splits, left())

            held = sent.new_empty(int(sizes.sum()), sent.shape[1])
            by_column = torch.cat([parts[target] for target in chain(*targets)])
            to_members = [sum(send[target] for target in column) for column in targets]
            yield self.row_group.alltoall_base(held, by_column, sizes.sum(1).tolist(), to_members, left())

            to_targets = [0] * len(self.column)
            if not self.is_spare:
                pieces = held.split(sizes.flatten().tolist())
                held = torch.cat(
                    [piece for target in range(own_targets) for piece in pieces[target::own_targets]]
                )
                to_targets = sizes.sum(0).tolist()
            from_members = [sum(receive[source] for source in row) for row in self.sources]
            yield self.column_group.alltoall_base(received, held, from_members, to_targets, left())

        return Hops(hops, limit)

    def allreduce(self, tensor: Tensor, operation: Any, limit: timedelta) -> Hops:
        """For a sum or a maximum. Only the first column reduces across rows, so all ranks round alike."""

        def hops(left: Limit) -> Iterator[Any]:
            yield self.row_group.allreduce(tensor, operation, left())
            if self.column[0] == 0:
                if self.is_spare and operation == dist.ReduceOp.SUM:
                    tensor.zero_()
                yield self.column_group.allreduce(tensor, operation, left())
            yield self.row_group.broadcast(tensor, 0, left())

        return Hops(hops, limit)

    def broadcast(self, tensor: Tensor, root: int, limit: timedelta) -> Hops:
        assert root == 0

        def hops(left: Limit) -> Iterator[Any]:
            if self.column[0] == 0:
                yield self.column_group.broadcast(tensor, 0, left())
            yield self.row_group.broadcast(tensor, 0, left())

        return Hops(hops, limit)
