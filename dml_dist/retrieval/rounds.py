"""Searching every rank's references, in rounds whose size depends on neither the corpus nor the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.autograd import without_autocast
from ..base.slices import local_slice
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..comm.payload import LocalRows, gather_rows, send_rows
from .corpus import Corpus, QueryBlock
from .nearest import Neighbours, count_up_to, nearest_here

MAX_QUERIES = 4096  # of all the ranks in one round
NEIGHBOUR_BUDGET = 2**19  # queries x neighbours in one round


@dataclass
class Round:
    """Some queries of each rank."""

    comm: Communicator
    local: slice  # of this rank's queries
    counts: list[int]  # how many each rank has in this round
    depth: int

    def gather(self, queries: QueryBlock, corpus: Corpus) -> QueryBlock:
        """From this rank's queries of the round, all of them. Collectives: one gather."""
        shards = [LocalRows(part.to(corpus.rows.device), self.counts) for part in queries]
        gathered = QueryBlock(*gather_rows(self.comm, shards))
        self.comm.wait_for_device()
        return gathered

    def nearest(self, queries: QueryBlock, corpus: Corpus) -> Neighbours:
        """(own queries, depth), for the gathered `queries`. Collectives: one header and two all-to-alls."""
        comm = self.comm
        with handshake(comm, "(searching)"), without_autocast(corpus.rows.device):
            result = nearest_here(queries, corpus, self.depth)
        if comm.size == 1:
            return result
        local = self.counts[comm.rank]
        received = (send_rows(comm, part, self.counts, [local] * comm.size) for part in result)
        by_query = [part.view(comm.size, local, self.depth).transpose(0, 1).flatten(1) for part in received]
        comm.wait_for_device()
        return Neighbours(*by_query).best(self.depth)

    def places(self, queries: QueryBlock, corpus: Corpus, matches: Tensor) -> Tensor:
        """Where `matches`, (own queries, depth) with -1 for none, stand in the whole ranking.

        The places count from 1, and ascend. Collectives: one gather, two headers and two all-reduces.
        """
        comm = self.comm
        ascending = matches.to(corpus.rows.device).sort(1).values
        (indices,) = gather_rows(comm, [LocalRows(ascending, self.counts)])
        with handshake(comm, "(scoring the matches)"):
            scores = _scores_of_those_held(queries, corpus, indices)
        scores = self._summed(scores).masked_fill_(indices < 0, -torch.inf)
        with handshake(comm, "(counting)"):
            counts = count_up_to(queries, corpus, Neighbours(scores, indices).best(self.depth))
        return self._summed(counts)[local_slice(self.counts, comm.rank)]

    def _summed(self, tensor: Tensor) -> Tensor:
        total = tensor if self.comm.size == 1 else self.comm.all_reduce(tensor.contiguous())
        self.comm.wait_for_device()
        return total


def plan_rounds(comm: Communicator, counts: Sequence[int], depth: int) -> Iterator[Round]:
    """`counts` are the ranks' numbers of queries, and `depth` is the number of neighbours of each."""
    share = max(1, min(MAX_QUERIES, NEIGHBOUR_BUDGET // max(1, depth)) // comm.size)
    for start in range(0, max(counts) if depth else 0, share):
        taken = [min(share, max(0, count - start)) for count in counts]
        yield Round(comm, slice(start, start + taken[comm.rank]), taken, depth)


def _scores_of_those_held(queries: QueryBlock, corpus: Corpus, indices: Tensor) -> Tensor:
    """Zeros for the references of other ranks."""
    positions = indices - corpus.first
    is_held = (positions >= 0) & (positions < len(corpus))
    if len(corpus) == 0:
        return torch.zeros(indices.shape, dtype=corpus.dtype, device=indices.device)
    return corpus.scores_at(queries, positions.where(is_held, 0)).where(is_held, 0)
