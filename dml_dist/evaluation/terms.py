"""A loss, taken apart into the plain losses that it is a weighted sum of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from pytorch_metric_learning import losses
from torch import Tensor, nn

from ..ring import Ring
from .catalog import Loss, Miner


class View(Enum):
    """Which rows of a call are a term's anchors, and which its references."""

    GIVEN = auto()  # embeddings against ref_emb, or against themselves
    QUEUE = auto()  # embeddings against the term's ring
    FORWARD = auto()  # embeddings against the aligned rows of ref_emb
    BACKWARD = auto()  # the other way round
    STACKED = auto()  # both, against both


@dataclass(frozen=True)
class Term:
    loss: Loss
    view: View = View.GIVEN
    miner: Miner | None = None
    weight: float | Tensor = 1
    ring: Ring | None = None


RingFinder = Callable[[nn.Module], Ring | None]
_QUEUE_METHODS = ("forward", "add_to_memory", "create_indices_tuple")


def is_plain_pml_queue(module: nn.Module) -> bool:
    """Whether this is pml's CrossBatchMemory, or a subclass that leaves its step alone."""
    return isinstance(module, losses.CrossBatchMemory) and all(
        getattr(type(module), name) is getattr(losses.CrossBatchMemory, name) for name in _QUEUE_METHODS
    )


def flatten(term: Term, ring_of: RingFinder) -> Iterator[Term]:
    """`ring_of` gives the ring of a module that is a queue, and None for any other."""
    loss = term.loss
    if type(loss) is losses.MultipleLosses and term.miner is None:
        for key, child in loss.losses.items() if loss.is_dict else enumerate(loss.losses):
            mined = loss.miners and (not loss.is_dict or key in loss.miners)
            miner, weight = loss.miners[key] if mined else None, term.weight * loss.weights[key]
            yield from flatten(replace(term, loss=child, miner=miner, weight=weight), ring_of)
    elif type(loss) is losses.SelfSupervisedLoss:
        yield replace(term, loss=loss.loss, view=View.STACKED if loss.symmetric else View.FORWARD)
    elif term.miner is None and (ring := ring_of(loss)) is not None:
        yield replace(term, loss=loss.loss, view=View.QUEUE, miner=loss.miner, ring=ring)
    else:
        yield term
