"""Refuses labels such as `torch.arange(n)`, with which every rank numbers its own rows from one start."""

import torch
from torch import Tensor

from ..errors import InputError
from .objective import Batch


def refuse_row_numbers(batch: Batch, min_views: int) -> None:
    """Raise if every rank's labels are `start + arange(n)`, repeated for `min_views` or more views."""
    labels = batch.gathered.get("labels")
    if labels is None:
        return
    by_rank = [local for local in labels.cpu().split(batch.counts["labels"]) if len(local)]
    patterns = {_start_and_views(local) for local in by_rank}
    if len(by_rank) < 2 or len(patterns) > 1 or (pattern := patterns.pop()) is None:
        return
    start, views = pattern
    max_rows = max(map(len, by_rank)) // views
    # A few classes with many rows each look the same, so there must be twice as many numbers as views.
    if views >= min_views and max_rows >= 2 * views:
        raise InputError(
            f"Every rank's labels number its own rows from {start}, as arange(n).repeat({views}) does. "
            "Labels are compared across ranks, so unrelated rows would become positives. Use "
            "dml_dist.global_arange(n) in place of torch.arange(n). If these labels are real classes, "
            "shuffle the rows of each rank's batch."
        )


def _start_and_views(labels: Tensor) -> tuple[float, int] | None:
    """Returns (start, v) if `labels` is `start + arange(n)` repeated v times, whole or entry by entry."""
    count = len(labels.unique())
    views = len(labels) // count
    numbers = labels[0] + torch.arange(count, device=labels.device)
    if torch.equal(labels, numbers.repeat(views)) or torch.equal(labels, numbers.repeat_interleave(views)):
        return labels[0].item(), views
    return None
