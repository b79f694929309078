"""Records what `collect_stats=True` asks for, in a separate pass over the global batch."""

from collections.abc import Callable

import torch

from ...base.chunked import PartialLoss, Scalars
from ...base.tuples import Indices
from ...fused.masks import PairType
from ..routing.catalog import Loss, Miner
from ..routing.description import LossDescription
from ..routing.reducers import reducers_of
from .comparison import Comparison
from .mining import mine
from .partial_sums import StatisticKey


@torch.no_grad()
def record_statistics(
    loss: Loss,
    miner: Miner | None,
    description: LossDescription,
    whole: Comparison,
    evaluate: Callable[[Indices | None], PartialLoss],
) -> None:
    """`evaluate` takes the miner's tuples, or None if it is to mine them, and evaluates the global batch."""
    if whole.is_empty or description.is_classifier:
        return
    with torch.random.fork_rng([whole.anchors.device] if whole.anchors.is_cuda else []):
        # The miner records its own statistics as it runs.
        mined = mine(miner, whole) if miner is not None and not description.uses_rng else None
        if any(getattr(part, "collect_stats", False) for part in loss.reducer.modules()):
            _record_in_reducers(loss, description, evaluate(mined).counts)
    if loss.distance.collect_stats:
        rows = whole.anchors, whole.refs
        loss.distance.set_default_stats(*rows, *map(loss.distance.maybe_normalize, rows))


def _record_in_reducers(loss: Loss, description: LossDescription, counts: Scalars) -> None:
    positives, negatives = (counts.get(pair_type, 0) for pair_type in PairType)
    has_enough_pairs = description.info.zero_rule.has_enough_pairs(positives, negatives)
    for name in description.sub_losses:
        for depth, reducer in enumerate(reducers_of(loss, name)):
            reducer.reset_stats()
            for statistic in getattr(reducer, "_record_these_stats", ()):
                count = int(counts.get(StatisticKey(name, depth, statistic), 0)) if has_enough_pairs else 0
                setattr(reducer, statistic, max(count, 1) if statistic == "losses_size" else count)
