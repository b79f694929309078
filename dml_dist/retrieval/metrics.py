"""Per-query retrieval metrics, from the relevance of each query's neighbours. No collectives."""

from collections.abc import Sequence

import torch
from torch import Tensor

OVER_THE_WHOLE_RANKING = "mean_average_precision"
AT_EACH_CUTOFF = ("recall", "precision", "map", "ndcg", "mrr", "trec_recall")


def metric_names(cutoffs: Sequence[int], full_ranking: bool) -> list[str]:
    at_k = [f"{name}_at_{cutoff}" for name in AT_EACH_CUTOFF for cutoff in cutoffs]
    whole = [OVER_THE_WHOLE_RANKING] if full_ranking else []
    return list(
        dict.fromkeys(["precision_at_1", "r_precision", "mean_average_precision_at_r", *at_k, *whole])
    )


def metrics_of(gains: Tensor, grades: Tensor, cutoffs: Sequence[int]) -> dict[str, Tensor]:
    """`gains` is the relevance of each query's neighbours, best first, and `grades` that of its matches."""
    hits, matches = gains > 0, (grades > 0).sum(1)
    indices = torch.arange(1, gains.shape[1] + 1, dtype=torch.float64)
    precisions = hits.cumsum(1, dtype=torch.float64).div_(indices).mul_(hits)  # at each hit
    within_r = indices <= matches[:, None]
    ideal = grades.topk(min(max(cutoffs, default=1), grades.shape[1])).values
    metrics = {
        "precision_at_1": hits[:, 0],
        "r_precision": (hits & within_r).sum(1, dtype=torch.float64) / matches,
        "mean_average_precision_at_r": (precisions * within_r).sum(1) / matches,
    }
    for k in cutoffs:
        metrics[f"recall_at_{k}"] = hits[:, :k].any(1)
        metrics[f"precision_at_{k}"] = hits[:, :k].sum(1, dtype=torch.float64) / k
        metrics[f"map_at_{k}"] = precisions[:, :k].sum(1) / matches
        metrics[f"ndcg_at_{k}"] = _discounted(gains[:, :k]) / _discounted(ideal[:, :k])
        metrics[f"mrr_at_{k}"] = (hits[:, :k] / indices[:k]).amax(1)
        metrics[f"trec_recall_at_{k}"] = hits[:, :k].sum(1, dtype=torch.float64) / matches
    return metrics


def average_precision(indices: Tensor, ranked: Tensor, grades: Tensor) -> Tensor:
    """`indices` starts with the 1-based positions, ascending, of each query's `ranked` matches."""
    numbers = torch.arange(1, indices.shape[1] + 1, dtype=torch.float64)
    precisions = numbers / indices.double().maximum(numbers)
    return (precisions * (numbers <= ranked[:, None])).sum(1) / (grades > 0).sum(1)


def _discounted(gains: Tensor) -> Tensor:
    return gains @ torch.arange(2, gains.shape[1] + 2, dtype=torch.float64).log2().reciprocal()
