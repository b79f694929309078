"""Searches all ranks' references in rounds of queries, which bounds the memory of each rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from ..base.tensors import local_slice, without_autocast
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..comm.payload import LocalRows, gather_rows, send_rows
from .corpus import Corpus, QueryBlock
from .nearest import Neighbours, count_up_to, nearest_local

MAX_QUERIES = 4096  # of all the ranks in one round
NEIGHBOUR_BUDGET = 2**19  # queries x neighbours in one round


@dataclass
class Round:
    """A block of queries from each rank. `depth` is the number of neighbours to find for each."""

    comm: Communicator
    local: slice  # of this rank's queries
    counts: list[int]  # how many each rank has in this round
    depth: int

    def gather(self, queries: QueryBlock, corpus: Corpus) -> QueryBlock:
        """Gathers all ranks' queries of this round. Collectives: one gather."""
        shards = [LocalRows(part.to(corpus.rows.device), self.counts) for part in queries]
        gathered = QueryBlock(*gather_rows(self.comm, shards))
        self.comm.wait_for_device()
        return gathered

    def nearest(self, queries: QueryBlock, corpus: Corpus) -> Neighbours:
        """This rank's queries' neighbours, given the gathered `queries`.

        Collectives: one handshake and two all-to-alls.
        """
        comm = self.comm
        with handshake(comm, "(searching)"), without_autocast(corpus.rows.device):
            result = nearest_local(queries, corpus, self.depth)
        if comm.size == 1:
            return result
        local = self.counts[comm.rank]
        received = (send_rows(comm, part, self.counts, [local] * comm.size) for part in result)
        by_query = [part.view(comm.size, local, self.depth).transpose(0, 1).flatten(1) for part in received]
        comm.wait_for_device()
        return Neighbours(*by_query).best(self.depth)

    def positions_in_ranking(self, queries: QueryBlock, corpus: Corpus, matches: Tensor) -> Tensor:
        """The 1-based positions, ascending, of `matches` in the full ranking of each of this rank's queries.

        `matches` is (queries, depth), padded with -1. Collectives: one gather, two handshakes and two
        all-reduces.
        """
        comm = self.comm
        ascending = matches.to(corpus.rows.device).sort(1).values
        (indices,) = gather_rows(comm, [LocalRows(ascending, self.counts)])
        with handshake(comm, "(scoring the matches)"):
            scores = _local_scores_at(queries, corpus, indices)
        scores = self._all_reduce(scores).masked_fill_(indices < 0, -torch.inf)
        with handshake(comm, "(counting)"):
            counts = count_up_to(queries, corpus, Neighbours(scores, indices).best(self.depth))
        return self._all_reduce(counts)[local_slice(self.counts, comm.rank)]

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        total = tensor if self.comm.size == 1 else self.comm.all_reduce(tensor.contiguous())
        self.comm.wait_for_device()
        return total


def plan_rounds(comm: Communicator, counts: Sequence[int], depth: int) -> Iterator[Round]:
    """`counts` are the ranks' numbers of queries, and `depth` is the number of neighbours of each."""
    share = max(1, min(MAX_QUERIES, NEIGHBOUR_BUDGET // max(1, depth)) // comm.size)
    for start in range(0, max(counts) if depth else 0, share):
        taken = [min(share, max(0, count - start)) for count in counts]
        yield Round(comm, slice(start, start + taken[comm.rank]), taken, depth)


def progress_bar(comm: Communicator, queries: int, is_shown: bool) -> tqdm:
    """A bar that only the first rank shows. Update it with each round's number of queries."""
    return tqdm(desc=comm.call, total=queries, unit="query", disable=not is_shown or comm.rank > 0)


def _local_scores_at(queries: QueryBlock, corpus: Corpus, indices: Tensor) -> Tensor:
    """The scores at `indices`, with zeros for the references of other ranks."""
    positions = indices - corpus.first
    is_held = (positions >= 0) & (positions < len(corpus))
    if len(corpus) == 0:
        return torch.zeros(indices.shape, dtype=corpus.metric.dtype, device=indices.device)
    return corpus.scores_at(queries, positions.where(is_held, 0)).where(is_held, 0)
