"""Searching for some queries, and summing each metric over them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .judges import ByGrades, ByLabels

NEIGHBOUR_BUDGET = 2**21  # queries x neighbours held at once


def metric_names(cutoffs: Sequence[int]) -> list[str]:
    at_k = [f"{name}_at_{cutoff}" for name in ("recall", "ndcg", "mrr") for cutoff in cutoffs]
    return ["precision_at_1", "r_precision", "mean_average_precision_at_r", *at_k]


def summed_metrics(
    rows: Tensor, queries: Tensor, references: Tensor, judge: ByLabels | ByGrades, cutoffs: Sequence[int]
) -> list[float]:
    """How many of `queries` (places in `rows`) have a match, and the sum of each metric over those."""
    queries = queries[judge.matches[queries] > 0]
    sums = torch.zeros(len(metric_names(cutoffs)), dtype=torch.float64)
    deepest = len(references) - (rows is references)
    for chunk, depth in _chunks(queries, judge.matches[queries].clamp(min=max(cutoffs, default=1)), deepest):
        gains, matches = judge.gains(chunk, _search(rows, chunk, references, depth)), judge.matches[chunk]
        hits, places = gains > 0, torch.arange(1, depth + 1, dtype=torch.float64)
        relevant = (hits & (places <= matches[:, None])).double()
        scores = [
            hits[:, 0],
            relevant.sum(1) / matches,
            (relevant.cumsum(1) / places * relevant).sum(1) / matches,
        ]
        scores += [hits[:, :k].any(1) for k in cutoffs]
        scores += [_discounted(gains[:, :k]) / _discounted(judge.best_gains(chunk, k)) for k in cutoffs]
        scores += [(hits[:, :k] / places[:k]).amax(1) for k in cutoffs]
        sums += torch.stack([score.sum(dtype=torch.float64) for score in scores])
    return [len(queries), *sums.tolist()]


def _chunks(queries: Tensor, depths: Tensor, deepest: int) -> Iterator[tuple[Tensor, int]]:
    """Queries of about the same depth go together, so that one large class slows only its own."""
    levels = depths.double().log2().ceil()
    for level in levels.unique() if deepest > 0 else ():
        depth = min(int(depths[levels == level].max()), deepest)
        for chunk in queries[levels == level].split(max(1, min(NEIGHBOUR_BUDGET // depth, 8192))):
            yield chunk, depth


def _search(rows: Tensor, queries: Tensor, references: Tensor, depth: int) -> Tensor:
    import faiss

    in_references = rows is references
    wanted = depth + in_references
    _, found = faiss.knn(rows[queries].numpy(), references.numpy(), wanted, faiss.METRIC_INNER_PRODUCT)
    neighbours = torch.from_numpy(found)
    if not in_references:
        return neighbours
    itself = neighbours == queries[:, None]
    itself[:, -1] |= ~itself.any(1)  # duplicates may have crowded the query out
    return neighbours[~itself].view(len(queries), depth)


def _discounted(gains: Tensor) -> Tensor:
    return gains @ torch.arange(2, gains.shape[1] + 2, dtype=torch.float64).log2().reciprocal()
