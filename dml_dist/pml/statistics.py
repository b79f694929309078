"""What `collect_stats=True` records, for the global batch. A pass of its own, so it changes no value."""

import torch

from ..base.overrides import Attributes
from .by_anchor import tally_by_anchor
from .catalog import Loss, Miner, Unit
from .comparison import Comparison
from .description import Description
from .mining import mine
from .reducing import reducers_of


@torch.no_grad()
def record_statistics(
    loss: Loss, miner: Miner | None, description: Description, whole: Comparison, learned: Attributes
) -> None:
    if (
        len(whole) == 0
        or len(whole.refs) == 0
        or description.split is None
        or description.split.unit is Unit.ROW
    ):
        return
    with torch.random.fork_rng([whole.anchors.device] * whole.anchors.is_cuda):
        mined = None if miner is None or description.random else mine(miner, whole)
        if any(getattr(part, "collect_stats", False) for part in loss.reducer.modules()):
            counts = tally_by_anchor(loss, description, whole, learned, miner, mined).counts
            is_open = description.split.gate.is_open(counts.get("positives", 0), counts.get("negatives", 0))
            for name in description.sub_losses:
                for depth, reducer in enumerate(reducers_of(loss, name)):
                    reducer.reset_stats()
                    for stat in getattr(reducer, "_record_these_stats", ()):
                        count = int(counts.get(f"{name} {depth} {stat}", 0)) * is_open
                        setattr(reducer, stat, max(count, 1) if stat == "losses_size" else count)
    if loss.distance.collect_stats:
        rows = whole.anchors, whole.refs
        loss.distance.set_default_stats(*rows, *map(loss.distance.maybe_normalize, rows))
