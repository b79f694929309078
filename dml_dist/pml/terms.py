"""Splits a pml loss into a weighted sum of plain losses, and builds the pipeline's terms from those."""

from collections.abc import Callable, Iterator

from pytorch_metric_learning import losses
from torch import nn

from ..base.autograd import Number
from ..pipeline.call import Numbering, QueueWrite, Term
from ..pipeline.objective import Method, Parameters, Route
from ..queues.storage import QueueStorage
from .arguments import CallSignature, LossPart, PairingMode
from .chunked import CHUNKED_OBJECTIVES
from .evaluate.classifiers import ClassifierByRows, FusedClassifier, ShardedClassifier
from .evaluate.fused import FusedLoss, ListedLoss
from .evaluate.objective import PmlLoss
from .evaluate.own_code import LossByRows, Regularization, WholeLoss
from .miner import DistributedMinerWrapper
from .routing.catalog import Loss, Miner, is_stock, uses_rng
from .routing.description import LossDescription

PAIR_OBJECTIVES: dict[Method, type[PmlLoss]] = {
    Method.TRITON: FusedLoss,
    Method.BLOCKWISE: FusedLoss,
    Method.LISTED: ListedLoss,
    Method.BY_ROWS: LossByRows,
}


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
        yield queue_part(loss, storage, part.weight)
    else:
        yield part


def queue_part(memory: Loss, storage: QueueStorage, weight: Number = 1) -> LossPart:
    miner = unwrap_miner(memory.miner)
    return LossPart(memory.loss, PairingMode.QUEUE, miner, weight, storage, storage.is_sharded)


def unwrap_miner(miner: Miner | None) -> Miner | None:
    """Inside a wrapped loss, a miner sees the global batch already, and needs no wrapper of its own."""
    return miner.miner if isinstance(miner, DistributedMinerWrapper) else miner


def _each_can_mine(loss: Loss, miner: Miner) -> bool:
    """Whether each loss in a MultipleLosses may run the shared miner by itself, with the same result."""
    for part in loss.modules():
        if isinstance(part, losses.CrossBatchMemory) or getattr(part, "miners", None):
            return False
    return not uses_rng(miner.modules())


def build_terms(
    part: LossPart,
    description: LossDescription,
    route: Route,
    parameters: Parameters,
    names: tuple[str, ...],
    signature: CallSignature,
) -> list[Term]:
    """The loss in each direction, and its embedding regularizer. `names` are the call's embeddings."""
    loss = part.loss
    directions, weight = [part.mode], part.weight
    if part.mode is PairingMode.BOTH:
        directions, weight = [PairingMode.FORWARD, PairingMode.BACKWARD], weight / 2
    formula = description.info.formula if route.method.is_fused else None
    is_one_pass = formula is not None and not formula.needs_whole_rows and part.miner is None

    write = None
    if part.queue is not None:
        mask = "enqueue_mask" if signature.mask else None
        sources = {"rows": ("embeddings",), "labels": ("labels",)}
        write = QueueWrite(part.queue, sources, before_scoring=True, mask=mask)
    numbering = Numbering.QUEUE_SLOTS if part.is_queue else Numbering.GLOBAL_ROWS
    kind = _objective_type(part, description, route.method)
    terms = []
    for mode in [part.mode] if is_one_pass else directions:
        objective = kind(part._replace(mode=mode), names, signature, description, route, parameters)
        terms.append(Term(objective, weight, write, numbering))
    if regularizes_apart(loss, route):
        for mode in directions:
            regularization = Regularization(loss, mode, names, objective.parameters, description.uses_rng)
            terms.append(Term(regularization, weight, numbering=numbering))
    return terms


def regularizes_apart(loss: Loss, route: Route) -> bool:
    """Whether an embedding regularizer is a term of its own, since only the loss's `forward` would add it."""
    return route.method is not Method.WHOLE and loss.embedding_regularizer is not None


def _objective_type(part: LossPart, description: LossDescription, method: Method) -> type[PmlLoss]:
    if method is Method.WHOLE:
        return WholeLoss
    if method is Method.CHUNKED:
        return CHUNKED_OBJECTIVES[type(part.loss)]
    if not description.is_classifier:
        return PAIR_OBJECTIVES[method]
    if not method.is_fused:
        return ClassifierByRows
    return ShardedClassifier if part.is_sharded else FusedClassifier
