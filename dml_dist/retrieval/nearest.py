"""Each query's nearest neighbours among one rank's references. No collectives.

A float32 search finds a few more candidates than needed, and exact scores order them. If ties, rounding or
exclusions leave doubt that the candidates hold the true neighbours, all exact scores are scanned.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..base.chunked import chunk_budget
from ..base.slices import split_range
from .corpus import MIN_NORM, Corpus, QueryBlock

SPARE = 8  # candidates beyond those asked for
SCAN_SHARE = 16  # with more than 1 candidate per this many references, a scan is faster than fetching them
BLOCK_VALUES = 2**23  # of the references that are converted to float32 at once


class Neighbours(NamedTuple):
    """(queries, n) each. Empty entries hold -inf and -1."""

    scores: Tensor
    indices: Tensor

    @classmethod
    def none(cls, queries: int, n: int, dtype: torch.dtype, device: torch.device) -> "Neighbours":
        scores = torch.full((queries, n), -torch.inf, dtype=dtype, device=device)
        return cls(scores, torch.full((queries, n), -1, device=device))

    def best(self, k: int) -> "Neighbours":
        """The k best, best first. Among equal scores, earlier columns go first."""
        scores, indices = self
        if scores.shape[1] > k:
            columns = _columns_of_the_best(scores, k)
            scores, indices = scores.gather(1, columns), indices.gather(1, columns)
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        return Neighbours(scores[:, :k], indices.gather(1, order[:, :k]))


def _columns_of_the_best(scores: Tensor, k: int) -> Tensor:
    """(queries, k), ascending. `topk` alone would break ties arbitrarily."""
    lowest = scores.topk(k, sorted=False).values.amin(1, keepdim=True)
    above, level = scores > lowest, scores == lowest
    room = k - above.sum(1, keepdim=True, dtype=torch.int32)
    chosen = above | (level & (level.cumsum(1, dtype=torch.int32) <= room))
    return chosen.flatten().nonzero().view(len(scores), k).remainder_(scores.shape[1])


def nearest_local(queries: QueryBlock, corpus: Corpus, k: int) -> Neighbours:
    """(queries, k), with indices into all ranks' references."""
    if (k + SPARE) * SCAN_SHARE >= len(corpus):
        result = _scan(queries, corpus, k)
    else:
        candidates, best_of_the_rest = _candidates(queries.rows, corpus, k + SPARE)
        result = Neighbours(corpus.scores_at(queries, candidates), candidates).best(k)
        (unsure,) = torch.where(~(result.scores[:, -1] > best_of_the_rest))
        if len(unsure):
            result.scores[unsure], result.indices[unsure] = _scan(queries.part(unsure), corpus, k)
    indices = (result.indices + corpus.first).masked_fill_(result.scores == -torch.inf, -1)
    return Neighbours(result.scores, indices)


def _scan(queries: QueryBlock, corpus: Corpus, k: int) -> Neighbours:
    result = Neighbours.none(len(queries.rows), k, corpus.dtype, corpus.rows.device)
    for rows, columns, scores in corpus.tiles(queries):
        indices = torch.arange(columns.start, columns.stop, device=scores.device).expand_as(scores)
        new = Neighbours(scores, indices).best(k)
        both = Neighbours(*(torch.cat([old[rows], more], 1) for old, more in zip(result, new, strict=True)))
        result.scores[rows], result.indices[rows] = both.best(k)
    return result


def _candidates(rows: Tensor, corpus: Corpus, count: int) -> tuple[Tensor, Tensor]:
    """Each query's `count` best references in float32, ascending, and a bound on any other's exact score."""
    width = rows.shape[1]
    queries = rows.new_empty(rows.shape, dtype=torch.float32)
    query_lengths = _fill(queries, rows, corpus.normalize)
    result = Neighbours.none(len(queries), 0, torch.float32, queries.device)
    longest = queries.new_zeros(())
    buffer = queries.new_empty(min(len(corpus), max(count, BLOCK_VALUES // max(1, width))), width)
    for span in split_range(len(corpus), len(buffer)):
        block = buffer[: span.stop - span.start]
        longest = longest.maximum(_fill(block, corpus.take(span), corpus.normalize).max())
        scores, indices = _top(queries, block, min(count, len(block)))
        scores, best = torch.cat([result.scores, scores], 1).topk(count, sorted=False)
        result = Neighbours(scores, torch.cat([result.indices, indices + span.start], 1).gather(1, best))
    is_tf32 = queries.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    rounding = 2**-9 * is_tf32 + (width + 8) * torch.finfo(torch.float32).eps
    bound = result.scores.amin(1) + rounding * query_lengths * longest
    return result.indices.clamp(min=0).sort(1).values, bound


def _fill(block: Tensor, rows: Tensor, normalize: bool) -> Tensor:
    """Copies `rows` to `block`, normalised if asked. Returns the norms of the copies."""
    lengths = vector_norm(block.copy_(rows), dim=1)
    if not normalize:
        return lengths
    divisors = lengths.clamp(min=MIN_NORM)
    block.div_(divisors[:, None])
    return lengths / divisors


def _top(queries: Tensor, references: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if queries.is_cpu:
        import faiss

        scores, indices = faiss.knn(queries.numpy(), references.numpy(), count, faiss.METRIC_INNER_PRODUCT)
        return torch.from_numpy(scores), torch.from_numpy(indices)
    blocks = queries.split(max(1, chunk_budget(queries) // len(references)))
    tops = [(part @ references.T).topk(count, sorted=False) for part in blocks]
    return torch.cat([top.values for top in tops]), torch.cat([top.indices for top in tops])


def count_up_to(queries: QueryBlock, corpus: Corpus, matches: Neighbours) -> Tensor:
    """For each match, the number of this rank's references that rank no lower. `matches` must be sorted."""
    descending = -matches.scores  # torch searches in ascending rows
    span = max(int(matches.indices.max()), corpus.first + len(corpus)) + 2
    # A match or a reference is ranked by the number of matches with a higher score, then by its index.
    higher = torch.searchsorted(descending, descending)
    ranks = higher * span + matches.indices.where(matches.indices >= 0, span - 2) + 1
    counts = ranks.new_zeros(len(ranks), ranks.shape[1] + 1)
    for rows, columns, scores in corpus.tiles(queries):
        higher = torch.searchsorted(descending[rows], scores.neg_())
        is_tied = descending[rows].gather(1, higher.clamp(max=ranks.shape[1] - 1)) == scores
        indices = torch.arange(columns.start, columns.stop, device=scores.device) + (corpus.first + 1)
        matches_before = torch.searchsorted(ranks[rows], higher.mul_(span).add_(indices * is_tied))
        counts[rows].scatter_add_(1, matches_before, (scores != torch.inf).long())
    return counts.cumsum(1)[:, :-1]
