"""How many of one rank's references rank at or above each of a query's matches. No collectives."""

import torch
from torch import Tensor

from .corpus import Corpus, QueryBlock
from .nearest import Neighbours


def count_up_to(queries: QueryBlock, corpus: Corpus, matches: Neighbours) -> Tensor:
    """`matches` are in the order of their ranking, and so is the result, (queries, matches)."""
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
