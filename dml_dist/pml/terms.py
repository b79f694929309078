"""From the parts of a pml loss to the terms of a call."""

from pytorch_metric_learning import losses

from ..base.checks import require_aligned, require_matrix, whole_labels
from ..errors import InputError
from ..pipeline.call import Inputs, QueueWrite, Term
from ..pipeline.objective import Learned
from ..pipeline.routes import Method, Route
from ..queues.owner import refuse_recomputation
from .arguments import Form, View
from .evaluate.by_rows import LossByRows
from .evaluate.classifiers import ClassifierByRows
from .evaluate.fused import FusedLoss
from .evaluate.listed import ListedLoss
from .evaluate.objective import PmlLoss
from .evaluate.sharded_head import ShardedClassifier
from .evaluate.whole import Regularization, WholeLoss
from .parts import Part
from .routing import catalog
from .routing.description import Description

# For each method: the objective of a pair or triplet loss, and that of a classifier.
OBJECTIVES: dict[Method, tuple[type[PmlLoss], type[PmlLoss]]] = {
    Method.TRITON: (FusedLoss, ShardedClassifier),
    Method.BLOCKWISE: (FusedLoss, ShardedClassifier),
    Method.LISTED: (ListedLoss, ListedLoss),
    Method.BY_ROWS: (LossByRows, ClassifierByRows),
    Method.WHOLE: (WholeLoss, WholeLoss),
}


def terms_of(
    part: Part, description: Description, route: Route, learned: Learned, names: tuple[str, ...], form: Form
) -> list[Term]:
    """The loss in each direction, and its embedding regularizer. `names` are the call's embeddings."""
    loss = part.loss
    directions, weight = [part.view], part.weight
    if part.view is View.BOTH:
        directions, weight = [View.FORWARD, View.BACKWARD], weight / 2
    formula = description.info.formula if route.method.is_fused else None
    is_one_pass = formula is not None and not formula.needs_whole_rows and part.miner is None

    write = None
    if part.queue is not None:
        mask = "enqueue_mask" if form.mask else None
        write = QueueWrite(
            part.queue, {"rows": ("embeddings",), "labels": ("labels",)}, before_scoring=True, mask=mask
        )
    indexes_slots = part.queue is not None or isinstance(loss, losses.CrossBatchMemory)
    kind = OBJECTIVES[route.method][description.is_classifier]
    terms = []
    for view in [part.view] if is_one_pass else directions:
        objective = kind(loss, part.miner, view, names, form, description, route, learned, part.sample_rate)
        terms.append(Term(objective, weight, write, indexes_slots))
    if route.method is not Method.WHOLE and loss.embedding_regularizer is not None:
        for view in directions:
            regularization = Regularization(loss, view, names, objective.learned, description.uses_rng)
            terms.append(Term(regularization, weight, indexes_slots=indexes_slots))
    return terms


def check_call(part: Part, route: Route, inputs: Inputs, form: Form) -> None:
    """Raise unless the call's arguments suit this part. A queue's labels are made int64."""
    is_whole = route.method is Method.WHOLE
    if not is_whole or part.view is not View.GIVEN or catalog.is_pml_type(type(part.loss)):
        _check_shapes(inputs)  # a user's own loss may take rows of any shape
    is_queue = part.view is View.QUEUE or isinstance(part.loss, losses.CrossBatchMemory)
    if form.mask and not is_queue:
        raise InputError(
            f"enqueue_mask is for a CrossBatchMemory, and the loss is {catalog.name_of(part.loss)}"
        )
    if form.mask and form.indices:
        raise InputError("indices_tuple and enqueue_mask are mutually exclusive")
    for name in ("labels", "indices_tuple"):  # the second has ManifoldLoss's classes
        is_float = name in inputs.tags and inputs.tags[name].is_floating_point()
        counts_labels = isinstance(part.loss, losses.SmoothAPLoss)
        if is_float and (name != "labels" or counts_labels or catalog.takes_class_indices(part.loss)):
            inputs.tags[name] = whole_labels(inputs.tags[name], catalog.name_of(part.loss))
    if is_whole and _has_a_training_queue(part.loss):
        refuse_recomputation()  # such a queue runs its own step

    if is_queue and part.view in (View.QUEUE, View.GIVEN):
        _check_queue_call(part, inputs, form)
    elif part.view is not View.GIVEN:
        _check_two_views(inputs, form)
    elif part.miner is not None and form.indices:
        raise InputError("a loss with a miner of its own takes no indices_tuple")
    elif not form.labels and _needs_labels(part, is_whole, form):
        raise InputError(f"labels is None, but {catalog.name_of(part.loss)} needs labels here")


def _needs_labels(part: Part, is_whole: bool, form: Form) -> bool:
    """Given tuples stand in for the labels of a pair or triplet loss, but not for a classifier's."""
    if part.miner is not None:
        return True
    if is_whole:
        return False  # the loss's own forward decides
    return not form.indices or catalog.loss_info(part.loss).unit is catalog.Unit.ROW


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


def _check_queue_call(part: Part, inputs: Inputs, form: Form) -> None:
    if form.ref_given:
        raise InputError("a CrossBatchMemory takes no ref_emb: the queue holds the references")
    if not form.labels:
        raise InputError("labels is None, but a CrossBatchMemory needs labels")
    if part.queue is not None:
        inputs.tags["labels"] = whole_labels(inputs.tags["labels"])


def _check_two_views(inputs: Inputs, form: Form) -> None:
    if not form.ref_given or form.indices:
        raise InputError("SelfSupervisedLoss takes the second view as ref_emb=, and no indices_tuple")
    views = list(inputs.rows.values())
    require_aligned("embeddings and ref_emb", views[0], views[-1])
