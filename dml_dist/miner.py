"""Any pml miner, on the global batch."""

from typing import Any

import torch
from pytorch_metric_learning.miners import BaseMiner
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .batch import GlobalBatch, to_own_first
from .comm.agreement import agreement
from .comm.payload import own_span
from .comm.randomness import first_ranks_draw
from .errors import InputError, InputTypeError
from .evaluation.catalog import may_be_random, name_of
from .evaluation.comparison import between, groups, no_tuples, shifted
from .evaluation.mining import mine, mine_in_chunks
from .evaluation.plan import why_mined_whole
from .evaluation.terms import Term, View
from .inputs import Indices, Labels, Sizes, read_inputs, require_matrix
from .module import DistributedModule
from .result import nan_unless_finite, sum_over_ranks


class DistributedMinerWrapper(DistributedModule):
    """Selects what `miner` selects on the global batch.

    Args:
        miner: any pml miner.
        efficient: return, and where the miner allows it mine, only the tuples of this rank's anchors.
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    def __init__(
        self,
        miner: nn.Module,
        efficient: bool = False,
        *,
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(group, timeout)
        if not isinstance(miner, BaseMiner):
            raise InputTypeError(f"miner must extend pml's BaseMiner, not be a {name_of(miner)}")
        self.miner = miner
        self.efficient = efficient

    def extra_repr(self) -> str:
        route = (
            "whole" if why_mined_whole(self.miner, View.GIVEN, None) or not self.efficient else "by anchor"
        )
        return f"efficient={self.efficient}, evaluation=[{name_of(self.miner)}: {route}]"

    @torch.compiler.disable
    def forward(
        self,
        embeddings: Tensor | None = None,
        labels: Labels | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Labels | None = None,
        *,
        emb: Tensor | None = None,
    ) -> Indices:
        """(rows, width), (rows,) -> pml's index tuple. `emb` is pml's name for `embeddings`.

        Indices number this rank's rows first, then the other ranks' in rank order.
        Collectives: one header and one gather; one more header with efficient=True; one broadcast for
        a miner that may draw at random.
        """
        rows: Any = emb if embeddings is None else embeddings
        channel = self._channel(rows)
        with torch.no_grad(), agreement(channel) as header:
            if emb is not None and embeddings is not None:
                raise InputTypeError("pass either embeddings or emb, not both")
            inputs = read_inputs(rows, labels, None, ref_emb, ref_labels)
            require_matrix("embeddings", rows)
            if inputs.labels is None:
                raise InputError("labels is None, but a miner needs labels")
            header.facts |= inputs.facts() | {"miner": name_of(self.miner), "efficient": bool(self.efficient)}
            header.numbers = inputs.sizes()
        whole_because = why_mined_whole(self.miner, View.GIVEN, inputs)
        splitting = self.efficient and channel.size > 1
        if splitting and whole_because:
            self._warn_whole(name_of(self.miner), "mines", whole_because)

        sizes = [Sizes(*map(int, row)) for row in header.by_rank]
        with torch.no_grad(), torch.autocast(channel.device.type, enabled=False):
            batch = GlobalBatch(channel, inputs, sizes, rows=True, tuples=False)
            whole = batch.replicated().comparison(Term(self.miner))
            own = own_span(batch.counts, channel.rank)
            mined: Indices = ()

            def select() -> list[float]:
                nonlocal mined
                if not splitting:
                    mined = mine(self.miner, whole)
                elif whole_because:
                    mined = shifted(between(mine(self.miner, whole), own.start, own.stop), own.start)
                elif own.stop > own.start:
                    mined = shifted(mine_in_chunks(self.miner, whole.part(own.start, own.stop)), own.start)
                else:  # only the miner knows whether it returns pairs or triplets
                    mined = tuple(part[:0] for part in mine(self.miner, whole.part(0, 1)))
                return []

            with first_ranks_draw(channel, needed=may_be_random(self.miner)):
                probe = nan_unless_finite([rows.all for rows in batch.embeddings])
                if sum_over_ranks(channel if splitting else None, probe, select) is None:
                    return no_tuples(rows.device)  # the loss will be NaN whatever is selected
        own_refs = own_span(batch.ref_counts, channel.rank)
        return tuple(
            part
            for anchors, *others in groups(mined)
            for part in (to_own_first(anchors, own), *(to_own_first(other, own_refs) for other in others))
        )
