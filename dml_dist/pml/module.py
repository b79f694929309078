"""The base class of the modules that hold a pml loss. It checks a call's arguments against that loss."""

from pytorch_metric_learning import losses
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.autograd import Number
from ..base.checks import require_aligned, require_matrix, whole_labels
from ..errors import InputError
from ..fused.backends import RowType
from ..pipeline.call import Inputs, Term
from ..pipeline.module import DistributedModule
from ..pipeline.objective import Method, Route, check_backend
from ..queues.owner import refuse_recomputation
from .arguments import PLAIN_CALL, CallSignature, LossPart, PairingMode
from .evaluate.own_code import Regularization
from .routing.catalog import Loss, is_pml_type, name_of, takes_class_indices
from .routing.description import LossDescription, describe
from .routing.routes import Request, choose_route
from .terms import build_terms, regularizes_apart

MINER_BESIDE_A_QUEUE = (
    "A queue was given a DistributedMinerWrapper's tuples. They number the batch's rows, but a queue reads "
    "them as its own slots, as pml's does. Give the miner to the queue, as `miner=`."
)


class PmlModule(DistributedModule):
    def __init__(
        self, efficient: bool, backend: str, group: ProcessGroup | None, timeout: float | None
    ) -> None:
        super().__init__(group, timeout)
        self.efficient = efficient
        self.backend = backend

    def _parts(self) -> list[LossPart]:
        raise NotImplementedError

    def _backend(self) -> str:
        return self.backend

    def _options(self) -> dict[str, object]:
        return {"efficient": bool(self.efficient), "backend": self._backend()}

    def _routes(self) -> list[tuple[str, Route]]:
        routes = []
        for part in self._parts():
            description, _ = describe(part.loss, part.miner)
            route = self._route(part, description, PLAIN_CALL, None)
            routes.append((description.name, route))
            if regularizes_apart(part.loss, route):
                routes.append((name_of(part.loss.embedding_regularizer), Regularization.route))
        return routes

    def _route(
        self, part: LossPart, description: LossDescription, signature: CallSignature, rows: RowType | None
    ) -> Route:
        backend = self._backend()
        check_backend(backend)
        return choose_route(Request(part, description, signature, rows, bool(self.efficient), backend))

    def _terms(
        self, signature: CallSignature, inputs: Inputs, temperature: Number | None = None
    ) -> list[Term]:
        """`temperature`, if given, replaces that of each loss that has one."""
        terms = []
        for part in self._parts():
            description, parameters = describe(part.loss, part.miner)
            route = self._route(part, description, signature, inputs.type)
            _check_call(part, description, route, inputs, signature)
            if inputs.mined_references and part.is_queue:
                self._warn_once(MINER_BESIDE_A_QUEUE)
            own_temperature = part.loss.temperature if description.info.has_temperature else None
            if temperature is not None and hasattr(part.loss, "temperature"):
                parameters[part.loss, "temperature"] = temperature
            elif isinstance(own_temperature, Tensor) and own_temperature.numel() == 1:
                parameters[part.loss, "temperature"] = self._checked_temperature(own_temperature)
            terms += build_terms(part, description, route, parameters, tuple(inputs.rows), signature)
        return terms


def _check_call(
    part: LossPart, description: LossDescription, route: Route, inputs: Inputs, signature: CallSignature
) -> None:
    """Raises unless the call's arguments suit this part, and casts labels to int64 where it needs that."""
    is_whole = route.method is Method.WHOLE
    if not is_whole or part.mode is not PairingMode.GIVEN or is_pml_type(type(part.loss)):
        _check_shapes(inputs)  # a user's own loss may take rows of any shape
    if signature.mask and not part.is_queue:
        raise InputError(f"enqueue_mask is for a CrossBatchMemory, and the loss is {name_of(part.loss)}")
    if signature.mask and signature.indices:
        raise InputError("indices_tuple and enqueue_mask are mutually exclusive")
    for name in ("labels", "indices_tuple"):  # the second has ManifoldLoss's classes
        is_float = name in inputs.labels and inputs.labels[name].is_floating_point()
        counts_labels = isinstance(part.loss, losses.SmoothAPLoss)
        if is_float and (name != "labels" or counts_labels or takes_class_indices(part.loss)):
            inputs.labels[name] = whole_labels(inputs.labels[name], name_of(part.loss))
    if is_whole and _has_a_training_queue(part.loss):
        refuse_recomputation()  # such a queue writes in its own forward

    if part.is_queue and part.mode in (PairingMode.QUEUE, PairingMode.GIVEN):
        _check_queue_call(part, inputs, signature)
    elif part.mode is not PairingMode.GIVEN:
        _check_two_views(inputs, signature)
    elif part.miner is not None and signature.indices:
        raise InputError("a loss with a miner of its own takes no indices_tuple")
    elif not signature.labels and _needs_labels(part, description, is_whole, signature):
        raise InputError(f"labels is None, but {name_of(part.loss)} needs labels here")


def _needs_labels(
    part: LossPart, description: LossDescription, is_whole: bool, signature: CallSignature
) -> bool:
    """Given tuples stand in for the labels of a loss, unless they only weight its rows."""
    if part.miner is not None:
        return True
    if is_whole:
        return False  # the loss's own forward decides
    return not signature.indices or description.is_classifier or description.info.needs_labels


def _has_a_training_queue(loss: Loss) -> bool:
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
