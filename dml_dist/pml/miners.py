"""A pml miner as an objective, whose result is its tuples."""

from typing import Any

import torch
from torch import Tensor

from ..base.checks import Indices, groups, shifted
from ..base.cuts import own_span
from ..objectives.objective import Batch, Objective, Placement, Route, Tally
from .arguments import MINED, Form
from .catalog import Miner, may_be_random, name_of, why_mined_whole
from .comparison import View, between, compare, no_tuples
from .mining import mine, mine_in_chunks
from .routes import whole_batch_warning, why_call_is_mined_whole


class PmlMiner(Objective):
    def __init__(self, miner: Miner, efficient: bool, form: Form) -> None:
        self.miner, self.name, self.form, self.learned = miner, name_of(miner), form, {}
        self.waits_for_nothing = False
        self.random = any(map(may_be_random, miner.modules()))
        reason = why_call_is_mined_whole(self.name, form) or why_mined_whole(miner)
        keeps_statistics = any(
            part.collect_stats for part in miner.modules() if hasattr(part, "collect_stats")
        )
        self.route = Route(
            "by anchor" if efficient and not reason and not keeps_statistics else "whole",
            Placement.OWN_ANCHORS if efficient else Placement.ALL,
            whole_batch_warning(efficient, "mines", self.name, reason),
        )

    def tally(self, batch: Batch, learned: Any) -> Tally:
        names = ("embeddings",) if self.form.same_rows else ("embeddings", "ref_emb")
        whole = compare(View.GIVEN, batch.whole(), names, self.form.same_labels).for_pml(batch.dtype)
        own, own_refs = (own_span(batch.counts[name], batch.rank) for name in (names[0], names[-1]))
        if self.route.placement is Placement.ALL or len(batch.counts["labels"]) == 1:
            mined = mine(self.miner, whole)
        elif self.route.method == "whole":
            mined = shifted(between(mine(self.miner, whole), own.start, own.stop), own.start)
        elif own.stop > own.start:
            mined = shifted(mine_in_chunks(self.miner, whole.part(own.start, own.stop)), own.start)
        else:  # only the miner knows whether it returns pairs or triplets
            mined = tuple(part[:0] for part in mine(self.miner, whole.part(0, 1)))
        parts = (
            part
            for anchors, *others in groups(mined)
            for part in (_own_first(anchors, own), *(_own_first(other, own_refs) for other in others))
        )
        return Tally(local=tuple(parts))

    def finish(self, tally: Tally) -> Indices:
        setattr(tally.local[0], MINED, True)
        return tally.local

    def spoiled(self, nan: Tensor) -> Indices:
        return no_tuples(nan.device)  # the loss will be NaN whatever is selected


def _own_first(indices: Tensor, own: slice) -> Tensor:
    """From rank order to pml's numbering on the rank whose rows are `own`."""
    if own.start == 0:
        return indices
    earlier = indices + (own.stop - own.start)
    return torch.where(
        indices < own.start, earlier, torch.where(indices < own.stop, indices - own.start, indices)
    )
