"""Exact nearest neighbours among every rank's references, in rounds of queries that bound the memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from tqdm import tqdm

from ..base.checks import describe_presence, require_positive_int
from ..base.ids import Ids, read_ids
from ..base.tensors import local_slice, without_autocast
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..comm.payload import LocalRows, gather_rows, send_rows
from ..errors import InputError
from .corpus import Corpus, QueryBlock, Rows, no_keys, query_id_keys, read_rows, require_same_width
from .exact_scores import read_metric
from .nearest import Neighbours, count_up_to, nearest_local

MAX_QUERIES = 4096  # of all the ranks in one round
NEIGHBOUR_BUDGET = 2**19  # queries x neighbours in one round


@torch.compiler.disable
@torch.no_grad()
def search(
    queries: Rows,
    references: Rows,
    k: int,
    *,
    ids: Ids | None = None,
    ref_ids: Ids | None = None,
    normalize: bool = True,
    metric: str = "dot",
    progress: bool = False,
    group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The k nearest of every rank's references, for each of this rank's queries. References are not sent.

    (queries, width), (references, width) -> scores and indices, each (queries, k), best first, on the
    queries' device. An index counts through the ranks' references in rank order. Equal scores go to the lower
    index, and empty entries hold -inf and -1. Scores are float32, or float64 if the rows are.

    Args:
        ids, ref_ids: an integer or a string for each row. A reference with the query's id is left out.
        normalize: scale each row to unit length first.
        metric: "dot" for dot products, which are cosines with `normalize`; or "euclidean" for minus the
            distance.
        progress: show a bar on the first rank.

    Collectives: one handshake; then for each round of up to 4,096 queries, a gather, a handshake
    and two all-to-alls.
    """
    with Communicator("search", group, timeout, references) as comm:
        comm.wait_for_device()
        with handshake(comm) as header:
            require_positive_int("k", k)
            header.must_match |= {"k": int(k), "ids": describe_presence(ids)}
            header.must_match |= {"normalize": bool(normalize), "metric": metric}
            local = read_rows("queries", queries, header.must_match)
            held = read_rows("references", references, header.must_match)
            require_same_width(("queries", "references"), local, held)
            keys, ref_keys = _keys(ids, ref_ids, local, held)
            device = queries.device if isinstance(queries, Tensor) else local.device
            scoring = read_metric(metric, normalize, local, held)
            result = Neighbours.none(len(local), int(k), scoring.dtype, device)
            header.per_rank = {"queries": len(local), "references": len(held)}
        counts, sizes = header.gathered()["queries"], header.gathered()["references"]
        corpus = Corpus(held, ref_keys, sum(sizes[: comm.rank]), scoring)
        depth = min(int(k), sum(sizes))
        with progress_bar(comm, sum(counts), progress) as bar:
            for each in plan_rounds(comm, counts, depth):
                found = each.nearest(each.gather(QueryBlock(local, keys).part(each.local), corpus), corpus)
                result.scores[each.local, :depth] = found.scores.to(device)
                result.indices[each.local, :depth] = found.indices.to(device)
                bar.update(sum(each.counts))
    return result.scores, result.indices


def _keys(ids: Ids | None, ref_ids: Ids | None, queries: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
    if (ids is None) != (ref_ids is None):
        raise InputError(
            f"ids is {describe_presence(ids)}, but ref_ids is {describe_presence(ref_ids)}: pass both or "
            "neither"
        )
    device = references.device
    if ids is None:
        return no_keys(len(queries), device), no_keys(len(references), device)
    keys = query_id_keys(read_ids("ids", ids, (len(queries),), device))
    return keys[:, None], read_ids("ref_ids", ref_ids, (len(references),), device)[:, None]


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
        if isinstance(corpus.indices, Tensor):  # equal scores go to the lower index, whichever rank holds it
            order = by_query[1].argsort(1)
            by_query = [part.gather(1, order) for part in by_query]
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
    if len(corpus) == 0:
        return torch.zeros(indices.shape, dtype=corpus.metric.dtype, device=indices.device)
    positions = corpus.local_positions(indices)
    return corpus.scores_at(queries, positions.clamp(min=0)).where(positions >= 0, 0)
