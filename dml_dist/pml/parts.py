"""Splits pml's container losses into a weighted sum of plain losses."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytorch_metric_learning import losses
from torch import nn

from ..base.autograd import Number
from ..queues.storage import QueueStorage
from .arguments import PairingMode
from .miner import DistributedMinerWrapper
from .routing.catalog import Loss, Miner, is_stock, uses_rng


class LossPart(NamedTuple):
    """A plain loss, and how it is called."""

    loss: Loss
    mode: PairingMode = PairingMode.GIVEN
    miner: Miner | None = None
    weight: Number = 1
    queue: QueueStorage | None = None
    sample_rate: float = 1.0  # the fraction of a sharded head's classes to use

    @property
    def is_queue(self) -> bool:
        return self.queue is not None or isinstance(self.loss, losses.CrossBatchMemory)


def split_into_parts(
    part: LossPart, storage_of: Callable[[nn.Module], QueueStorage | None] = lambda _: None
) -> Iterator[LossPart]:
    """`storage_of` returns the storage of a module that is a queue, and None for any other."""
    loss = part.loss
    part = part._replace(miner=unwrap_miner(part.miner))
    if is_stock(loss, losses.MultipleLosses) and (part.miner is None or _each_can_mine(loss, part.miner)):
        children = loss.losses.items() if loss.is_dict else enumerate(loss.losses)
        for key, child in children:
            has_own_miner = loss.miners and (not loss.is_dict or key in loss.miners)
            miner = loss.miners[key] if has_own_miner else part.miner
            weight = part.weight * loss.weights[key]
            yield from split_into_parts(part._replace(loss=child, miner=miner, weight=weight), storage_of)
    elif is_stock(loss, losses.SelfSupervisedLoss):
        mode = PairingMode.STACKED if loss.symmetric else PairingMode.FORWARD
        yield part._replace(loss=loss.loss, mode=mode)
    elif part.miner is None and (storage := storage_of(loss)) is not None:
        yield LossPart(loss.loss, PairingMode.QUEUE, unwrap_miner(loss.miner), part.weight, storage)
    else:
        yield part


def unwrap_miner(miner: Miner | None) -> Miner | None:
    """Inside a wrapped loss, a miner sees the global batch already, and needs no wrapper of its own."""
    return miner.miner if isinstance(miner, DistributedMinerWrapper) else miner


def _each_can_mine(loss: Loss, miner: Miner) -> bool:
    """Whether each loss in a MultipleLosses may run the shared miner by itself, with the same result."""
    for part in loss.modules():
        if isinstance(part, losses.CrossBatchMemory) or getattr(part, "miners", None):
            return False
    return not uses_rng(miner.modules())
