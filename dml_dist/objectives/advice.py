"""Likely mistakes that several losses warn of."""

import torch
from torch import Tensor

from .batch import Batch


def labels_that_count_rows(batch: Batch, fewest_views: int) -> str | None:
    """Warns if every rank numbers its own rows from 0, each in `fewest_views` or more views."""
    labels = batch.all.get("labels")
    if labels is None:
        return None
    by_rank = [own for own in labels.cpu().split(batch.counts["labels"]) if len(own)]
    if len(by_rank) < 2 or not all(_count_views(own) >= fewest_views for own in by_rank):
        return None
    return (
        "Every rank's labels count its own rows from 0, as in arange(n).repeat(2). Labels are compared "
        "across ranks, so unrelated rows become positives. If they stand for rows and not for classes, "
        "add rank * n to them, or use SelfSupervisedLoss or TwoTowerLoss without labels."
    )


def _count_views(labels: Tensor) -> int:
    """v, if `labels` is arange(n) repeated v times, whole or entry by entry; else 0.

    A few classes with many rows each look the same, so v may be at most half of n.
    """
    count = len(labels.unique())
    views, rows = len(labels) // count, torch.arange(count, dtype=labels.dtype, device=labels.device)
    is_repeated = torch.equal(labels, rows.repeat(views)) or torch.equal(
        labels, rows.repeat_interleave(views)
    )
    return views if is_repeated and 2 * views <= count else 0
