"""Builds the pipeline's terms from the parts of a pml loss, and checks a call's arguments against them."""

from pytorch_metric_learning import losses

from ..base.checks import require_aligned, require_matrix, whole_labels
from ..errors import InputError
from ..pipeline.call import Inputs, Numbering, QueueWrite, Term
from ..pipeline.objective import Parameters
from ..pipeline.routes import Method, Route
from ..queues.owner import refuse_recomputation
from .arguments import CallSignature, PairingMode
from .evaluate.by_rows import LossByRows
from .evaluate.classifiers import ClassifierByRows
from .evaluate.fused import FusedLoss
from .evaluate.listed import ListedLoss
from .evaluate.objective import PmlLoss
from .evaluate.sharded_head import ShardedClassifier
from .evaluate.whole import Regularization, WholeLoss
from .parts import LossPart
from .routing import catalog
from .routing.description import LossDescription

# For each method: the objective of a pair or triplet loss, and that of a classifier.
OBJECTIVES: dict[Method, tuple[type[PmlLoss], type[PmlLoss]]] = {
    Method.TRITON: (FusedLoss, ShardedClassifier),
    Method.BLOCKWISE: (FusedLoss, ShardedClassifier),
    Method.LISTED: (ListedLoss, ListedLoss),
    Method.BY_ROWS: (LossByRows, ClassifierByRows),
    Method.WHOLE: (WholeLoss, WholeLoss),
}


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
    kind = OBJECTIVES[route.method][description.is_classifier]
    terms = []
    for mode in [part.mode] if is_one_pass else directions:
        objective = kind(
            loss, part.miner, mode, names, signature, description, route, parameters, part.sample_rate
        )
        terms.append(Term(objective, weight, write, numbering))
    if route.method is not Method.WHOLE and loss.embedding_regularizer is not None:
        for mode in directions:
            regularization = Regularization(loss, mode, names, objective.parameters, description.uses_rng)
            terms.append(Term(regularization, weight, numbering=numbering))
    return terms


def check_call(part: LossPart, route: Route, inputs: Inputs, signature: CallSignature) -> None:
    """Raises unless the call's arguments suit this part.

    Converts labels to int64 where the loss needs that.
    """
    is_whole = route.method is Method.WHOLE
    if not is_whole or part.mode is not PairingMode.GIVEN or catalog.is_pml_type(type(part.loss)):
        _check_shapes(inputs)  # a user's own loss may take rows of any shape
    if signature.mask and not part.is_queue:
        raise InputError(
            f"enqueue_mask is for a CrossBatchMemory, and the loss is {catalog.name_of(part.loss)}"
        )
    if signature.mask and signature.indices:
        raise InputError("indices_tuple and enqueue_mask are mutually exclusive")
    for name in ("labels", "indices_tuple"):  # the second has ManifoldLoss's classes
        is_float = name in inputs.labels and inputs.labels[name].is_floating_point()
        counts_labels = isinstance(part.loss, losses.SmoothAPLoss)
        if is_float and (name != "labels" or counts_labels or catalog.takes_class_indices(part.loss)):
            inputs.labels[name] = whole_labels(inputs.labels[name], catalog.name_of(part.loss))
    if is_whole and _has_a_training_queue(part.loss):
        refuse_recomputation()  # such a queue writes in its own forward

    if part.is_queue and part.mode in (PairingMode.QUEUE, PairingMode.GIVEN):
        _check_queue_call(part, inputs, signature)
    elif part.mode is not PairingMode.GIVEN:
        _check_two_views(inputs, signature)
    elif part.miner is not None and signature.indices:
        raise InputError("a loss with a miner of its own takes no indices_tuple")
    elif not signature.labels and _needs_labels(part, is_whole, signature):
        raise InputError(f"labels is None, but {catalog.name_of(part.loss)} needs labels here")


def _needs_labels(part: LossPart, is_whole: bool, signature: CallSignature) -> bool:
    """Given tuples stand in for the labels of a pair or triplet loss, but not for a classifier's."""
    if part.miner is not None:
        return True
    if is_whole:
        return False  # the loss's own forward decides
    return not signature.indices or catalog.loss_info(part.loss).term_type is catalog.TermType.ROW


def _has_a_training_queue(loss: catalog.Loss) -> bool:
    return any(isinstance(part, losses.CrossBatchMemory) and part.training for part in loss.modules())


def _check_shapes(inputs: Inputs) -> None:
    (name, anchors), *others = inputs.rows.items()
    require_matrix(name, anchors)
    for _, refs in others:
        if refs.shape[1:] != anchors.shape[1:]:
            raise InputError(
                f"ref_emb has shape {tuple(refs.shape)}, but embeddings has width {anchors.shape[1]}"
            )


def _check_queue_call(part: LossPart, inputs: Inputs, signature: CallSignature) -> None:
    if signature.ref_given:
        raise InputError("a CrossBatchMemory takes no ref_emb: the queue holds the references")
    if not signature.labels:
        raise InputError("labels is None, but a CrossBatchMemory needs labels")
    if part.queue is not None:
        inputs.labels["labels"] = whole_labels(inputs.labels["labels"])


def _check_two_views(inputs: Inputs, signature: CallSignature) -> None:
    if not signature.ref_given or signature.indices:
        raise InputError("SelfSupervisedLoss takes the second view as ref_emb=, and no indices_tuple")
    views = list(inputs.rows.values())
    require_aligned("embeddings and ref_emb", views[0], views[-1])
