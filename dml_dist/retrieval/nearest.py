"""Each query's nearest neighbours among one rank's references. No collectives.

A float32 search finds a few more candidates than needed, and exact scores order them. If ties, rounding or
exclusions leave doubt that the candidates hold the true neighbours, all exact scores are scanned.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .candidates import find_candidates, uses_tf32
from .corpus import Corpus, QueryBlock
from .exact_scores import key_bits, sort_keys

SPARE = 8  # candidates beyond those asked for
RETRY_FACTOR = 4  # a query whose candidates were too few is searched once more, for this many times as many
SCAN_SHARE = 16  # with more than 1 candidate per this many references, a scan is faster than fetching them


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
        free_bits = 64 - key_bits(scores.dtype)
        if scores.shape[1] > 2**free_bits:
            columns = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
        else:  # `topk` breaks ties arbitrarily, so the column goes into the low bits of the key
            keys = sort_keys(scores).long().bitwise_left_shift_(free_bits)
            torch.sub(torch.arange(scores.shape[1], device=scores.device), keys, out=keys)
            columns = _smallest(keys, min(k, scores.shape[1])) & (2**free_bits - 1)
        return Neighbours(scores.gather(1, columns), indices.gather(1, columns))


def _smallest(keys: Tensor, k: int) -> Tensor:
    """Each row's k smallest, ascending. It may reorder `keys`."""
    if not keys.is_cpu:
        return keys.topk(k, largest=False).values
    rows = keys.numpy()  # NumPy selects and sorts with SIMD instructions, and torch does not
    rows.partition(k - 1)
    rows[:, :k].sort()
    return keys[:, :k]


def nearest_local(queries: QueryBlock, corpus: Corpus, k: int) -> Neighbours:
    """(queries, k), with indices into all ranks' references."""
    count = 2 * (k + SPARE) if uses_tf32(corpus.rows) else k + SPARE  # TF32 leaves more scores in doubt
    result = _search(queries, corpus, k, [count, RETRY_FACTOR * count])
    indices = (result.indices + corpus.first).masked_fill_(result.scores == -torch.inf, -1)
    return Neighbours(result.scores, indices)


def _search(queries: QueryBlock, corpus: Corpus, k: int, counts: Sequence[int]) -> Neighbours:
    """Tries each of `counts` candidates in turn, for the queries that are still in doubt, and then scans."""
    if not counts or counts[0] * SCAN_SHARE >= len(corpus):
        return _scan(queries, corpus, k)
    candidates, best_of_the_rest = find_candidates(queries.rows, corpus, counts[0])
    result = Neighbours(corpus.scores_at(queries, candidates), candidates).best(k)
    (unsure,) = torch.where(~(result.scores[:, -1] > best_of_the_rest))
    if len(unsure):
        result.scores[unsure], result.indices[unsure] = _search(queries.part(unsure), corpus, k, counts[1:])
    return result


def _scan(queries: QueryBlock, corpus: Corpus, k: int) -> Neighbours:
    result = Neighbours.none(len(queries.rows), k, corpus.metric.dtype, corpus.rows.device)
    for rows, columns, scores in corpus.tiles(queries):
        indices = torch.arange(columns.start, columns.stop, device=scores.device).expand_as(scores)
        both = torch.cat([result.scores[rows], scores], 1), torch.cat([result.indices[rows], indices], 1)
        result.scores[rows], result.indices[rows] = Neighbours(*both).best(k)
    return result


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
