"""Checks for the usual mistakes of a program on several ranks, which run in a module's first step."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..base.settings import fingerprint
from ..base.tuples import aligned_groups
from ..comm.absence import name_ranks
from ..comm.communicator import Communicator
from ..comm.handshake import handshake, list_sides, ranks_by_value
from ..errors import InputError, RankMismatchError
from .call import Call, Inputs, Numbering
from .objective import Batch

COMPARED_ROWS = 256


def refuse_row_numbers(batch: Batch, min_views: int, name: str = "labels") -> None:
    """Raise if every rank's labels are `start + arange(n)`, repeated for `min_views` or more views."""
    labels = batch.gathered.get(name)
    if labels is None:
        return
    by_rank = [local for local in labels.cpu().split(batch.counts[name]) if len(local)]
    patterns = {_start_and_views(local) for local in by_rank}
    if len(by_rank) < 2 or len(patterns) > 1 or (pattern := patterns.pop()) is None:
        return
    start, views = pattern
    max_rows = max(map(len, by_rank)) // views
    # A few classes with many rows each look the same, so there must be twice as many numbers as views.
    if views >= min_views and max_rows >= 2 * views:
        raise InputError(
            f"Every rank's {name} number its own rows from {start}, as arange(n).repeat({views}) does. They "
            "are compared across ranks, so unrelated rows would be joined. Use dml_dist.global_arange(n) in "
            "place of torch.arange(n). If equal numbers do mean the same class or item on every rank, pass "
            "check_labels=False to the constructor."
        )


def _start_and_views(labels: Tensor) -> tuple[float, int] | None:
    """Returns (start, v) if `labels` is `start + arange(n)` repeated v times, whole or entry by entry."""
    count = len(labels.unique())
    views = len(labels) // count
    numbers = labels[0] + torch.arange(count, device=labels.device)
    if torch.equal(labels, numbers.repeat(views)) or torch.equal(labels, numbers.repeat_interleave(views)):
        return labels[0].item(), views
    return None


def warnings_of_isolated_ranks(comm: Communicator, call: Call) -> Iterator[str]:
    """Finds ranks with the same rows, and tuples that never leave their rank. Collectives: one handshake."""
    inputs = call.inputs
    reads_rows = any(term.numbering is Numbering.GLOBAL_ROWS for term in call.terms)
    indices = inputs.indices if reads_rows and inputs.mined_references is None else None
    others = [part for group in aligned_groups(indices) for part in group[1:]] if indices else []
    own_references = len([*inputs.rows.values()][-1])
    with handshake(comm, "(comparing the ranks' rows)") as header:
        header.per_rank = {
            "rows": _fingerprint_of_distinct_rows(inputs),
            "has tuples": any(len(part) for part in others),
            "reaches others": any((part >= own_references).any() for part in others),
        }
    by_rank = header.gathered()
    ranks_of = ranks_by_value(dict(zip(comm.ranks, by_rank["rows"], strict=True)))
    if same := [ranks for value, ranks in ranks_of.items() if value and len(ranks) > 1]:
        yield (
            f"{comm.call} was given the same rows on {name_ranks(same[0])}, so the global batch holds them "
            "several times. The usual causes are a sampler that knows nothing of ranks, and tensor "
            "parallelism without `group`, which should be the data-parallel group."
        )
    if any(by_rank["has tuples"]) and not any(by_rank["reaches others"]):
        yield (
            f"No tuple given to {comm.call} refers to another rank's row. If they come from a miner that is "
            "not wrapped, each rank mines its own rows alone: give the miner to the wrapper, as `miner=`."
        )


def _fingerprint_of_distinct_rows(inputs: Inputs) -> int:
    """0 unless most rows differ from each other, since a collapsed model gives equal rows for any input."""
    tensors = [rows[:COMPARED_ROWS].detach().cpu() for rows in inputs.rows.values() if rows.numel()]
    embeddings = [rows for rows in tensors if rows.is_floating_point()]
    distinct = (len({fingerprint([row]) for row in rows}) > max(1, len(rows) / 2) for rows in embeddings)
    return fingerprint(tensors) if any(distinct) else 0


def require_equal_loss_scales(comm: Communicator, upstream: Tensor) -> None:
    """Raises unless `upstream`, the loss's gradient, is equal on all ranks. Collectives: one handshake."""
    with comm:
        comm.wait_for_device()
        with handshake(comm, "backward (comparing the loss's factors)") as header:
            header.vector = [upstream.detach().sum().item()]
    factors = [factor for (factor,) in header.gathered_vectors(float)]
    if all(map(math.isfinite, factors)) and not math.isclose(min(factors), max(factors), rel_tol=1e-5):
        sides = ranks_by_value(
            {rank: f"{factor:g}" for rank, factor in zip(comm.ranks, factors, strict=True)}
        )
        raise RankMismatchError(
            f"The result of {comm.call} was multiplied by {list_sides(sides)}, so its gradient would be "
            "wrong. Use one factor on all ranks: for mixup, draw it from a generator that they seed alike. "
            "Factors may differ only where each rank computes its own rows' terms, as with efficient=True "
            "and no sharding."
        )
