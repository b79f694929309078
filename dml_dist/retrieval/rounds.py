"""Searching every rank's references, in rounds whose size depends on neither the corpus nor the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.autograd import without_autocast
from ..base.slices import own_span
from ..comm.communicator import Channel
from ..comm.handshake import agreement
from ..comm.payload import Shard, gather_rows, send_rows
from .corpus import Corpus, QueryBlock
from .nearest import Neighbours, count_up_to, nearest_here

MOST_QUERIES = 4096  # of all the ranks in one round
NEIGHBOUR_BUDGET = 2**19  # queries x neighbours in one round


@dataclass
class Round:
    """Some queries of each rank."""

    channel: Channel
    own: slice  # of this rank's queries
    counts: list[int]  # how many each rank has in this round
    depth: int

    def gather(self, queries: QueryBlock, corpus: Corpus) -> QueryBlock:
        """From this rank's queries of the round, all of them. Collectives: one gather."""
        shards = [Shard(part.to(corpus.rows.device), self.counts) for part in queries]
        gathered = QueryBlock(*gather_rows(self.channel, shards))
        self.channel.await_device()
        return gathered

    def nearest(self, queries: QueryBlock, corpus: Corpus) -> Neighbours:
        """(own queries, depth), for the gathered `queries`. Collectives: one header and two all-to-alls."""
        channel = self.channel
        with agreement(channel, "(searching)"), without_autocast(corpus.rows.device):
            found = nearest_here(queries, corpus, self.depth)
        if channel.size == 1:
            return found
        own = self.counts[channel.rank]
        received = (send_rows(channel, part, self.counts, [own] * channel.size) for part in found)
        by_query = [part.view(channel.size, own, self.depth).transpose(0, 1).flatten(1) for part in received]
        channel.await_device()
        return Neighbours(*by_query).best(self.depth)

    def places(self, queries: QueryBlock, corpus: Corpus, matches: Tensor) -> Tensor:
        """Where `matches`, (own queries, depth) with -1 for none, stand in the whole ranking.

        The places count from 1, and ascend. Collectives: one gather, two headers and two all-reduces.
        """
        channel = self.channel
        ascending = matches.to(corpus.rows.device).sort(1).values
        (indices,) = gather_rows(channel, [Shard(ascending, self.counts)])
        with agreement(channel, "(scoring the matches)"):
            scores = _scores_of_those_held(queries, corpus, indices)
        scores = self._summed(scores).masked_fill_(indices < 0, -torch.inf)
        with agreement(channel, "(counting)"):
            counts = count_up_to(queries, corpus, Neighbours(scores, indices).best(self.depth))
        return self._summed(counts)[own_span(self.counts, channel.rank)]

    def _summed(self, tensor: Tensor) -> Tensor:
        total = tensor if self.channel.size == 1 else self.channel.all_reduce(tensor.contiguous())
        self.channel.await_device()
        return total


def rounds(channel: Channel, counts: Sequence[int], depth: int) -> Iterator[Round]:
    """`counts` are the ranks' numbers of queries, and `depth` is the number of neighbours of each."""
    share = max(1, min(MOST_QUERIES, NEIGHBOUR_BUDGET // max(1, depth)) // channel.size)
    for start in range(0, max(counts) if depth else 0, share):
        taken = [min(share, max(0, count - start)) for count in counts]
        yield Round(channel, slice(start, start + taken[channel.rank]), taken, depth)


def _scores_of_those_held(queries: QueryBlock, corpus: Corpus, indices: Tensor) -> Tensor:
    """Zeros for the references of other ranks."""
    places = indices - corpus.first
    is_held = (places >= 0) & (places < len(corpus))
    if len(corpus) == 0:
        return torch.zeros(indices.shape, dtype=corpus.dtype, device=indices.device)
    return corpus.scores_at(queries, places.where(is_held, 0)).where(is_held, 0)
