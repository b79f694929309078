"""A pml loss, taken apart into the objectives that it is a weighted sum of."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pytorch_metric_learning import losses
from torch import nn

from ..base.autograd import Number
from ..base.checks import require_aligned, require_matrix, whole_labels
from ..errors import InputError, UnsupportedError
from ..fused.backends import why_triton_cannot_run
from ..objectives.objective import check_backend
from ..pipeline.inputs import Inputs, Term
from ..queues.ring import Ring
from . import catalog, fusing
from .arguments import PLAIN_CALL, Form
from .catalog import Loss, Miner
from .classifiers import ShardedClassifier
from .comparison import View
from .description import describe
from .losses import PmlLoss, Regularization
from .routes import Options, choose_route


class Part(NamedTuple):
    """A loss that is no container of others."""

    loss: Loss
    view: View = View.GIVEN
    miner: Miner | None = None
    weight: Number = 1
    queue: Ring | None = None


def parts_of(part: Part, ring_of: Callable[[nn.Module], Ring | None] = lambda _: None) -> Iterator[Part]:
    """`ring_of` gives the ring of a module that is a queue, and None for any other."""
    loss = part.loss
    if type(loss) is losses.MultipleLosses and (part.miner is None or _each_can_mine(loss, part.miner)):
        for key, child in loss.losses.items() if loss.is_dict else enumerate(loss.losses):
            mined = loss.miners and (not loss.is_dict or key in loss.miners)
            miner, weight = loss.miners[key] if mined else part.miner, part.weight * loss.weights[key]
            yield from parts_of(part._replace(loss=child, miner=miner, weight=weight), ring_of)
    elif type(loss) is losses.SelfSupervisedLoss:
        yield part._replace(loss=loss.loss, view=View.STACKED if loss.symmetric else View.FORWARD)
    elif part.miner is None and (ring := ring_of(loss)) is not None:
        yield part._replace(loss=loss.loss, view=View.QUEUE, miner=loss.miner, queue=ring)
    else:
        yield part


def _each_can_mine(loss: Loss, miner: Miner) -> bool:
    """Whether the parts of a MultipleLosses, which share a miner's tuples, may each run it alone."""
    inside = [*loss.modules()]
    has_own = any(
        isinstance(part, losses.CrossBatchMemory) or getattr(part, "miners", None) for part in inside
    )
    return not has_own and not any(map(catalog.may_be_random, miner.modules()))


def terms_of(
    parts: list[Part],
    options: Options,
    inputs: Inputs | None = None,
    form: Form = PLAIN_CALL,
    **replaced: Any,
) -> list[Term]:
    """Without `inputs`, those of a plain call. `replaced` attributes stand in for those of each loss."""
    check_backend(options.backend)
    names = ("embeddings",) if inputs is None else tuple(inputs.rows)
    terms = []
    for part in parts:
        description, learned = describe(part.loss, part.miner)
        learned |= {(part.loss, name): value for name, value in replaced.items() if hasattr(part.loss, name)}
        sharded = options.sharded if part.queue is None else part.queue.is_sharded
        route = choose_route(description, part.view, form, Options(*options[:2], sharded))
        kind = ShardedClassifier if sharded and part.queue is None else PmlLoss
        if route.method == "triton" and (
            reason := why_triton_cannot_run(None if inputs is None else inputs.type)
        ):
            raise UnsupportedError(f"backend='triton' cannot serve {description.name}: {reason}")
        if inputs is not None:
            _check(part, inputs, form, splits=route.method != "whole")
        directions = [View.FORWARD, View.BACKWARD] if part.view is View.BOTH else [part.view]
        one_walk = route.fused and part.view is View.BOTH and fusing.mirrors(part.loss, part.miner)
        share = 1 / len(directions)
        for view in [part.view] if one_walk else directions:
            objective = kind(part.loss, part.miner, view, names, form, description, route, learned, share)
            terms.append(Term(objective, part.weight, part.queue))
        if route.method != "whole" and part.loss.embedding_regularizer is not None:
            for view in directions:
                regularization = Regularization(part.loss, view, names, description, objective.learned, share)
                terms.append(Term(regularization, part.weight))
    return terms


def _check(part: Part, inputs: Inputs, form: Form, splits: bool) -> None:
    (name, anchors), *others = inputs.rows.items()
    loss, refs = catalog.name_of(part.loss), others[0][1] if others else anchors
    if splits or part.view is not View.GIVEN or catalog.is_pml_type(type(part.loss)):
        require_matrix(name, anchors)
        if refs.shape[1:] != anchors.shape[1:]:
            raise InputError(
                f"ref_emb has shape {tuple(refs.shape)}, but embeddings has width {anchors.shape[1]}"
            )
    queue = part.view is View.QUEUE or isinstance(part.loss, losses.CrossBatchMemory)
    if form.mask and not queue:
        raise InputError(f"enqueue_mask is for a CrossBatchMemory, and the loss is {loss}")
    if form.mask and form.indices:
        raise InputError("indices_tuple and enqueue_mask are mutually exclusive")

    if queue and part.view in (View.QUEUE, View.GIVEN):
        if form.ref_given:
            raise InputError("a CrossBatchMemory takes no ref_emb: the queue holds the references")
        if not form.labels:
            raise InputError("labels is None, but a CrossBatchMemory needs labels")
        if part.queue is not None:
            inputs.tags["labels"] = whole_labels(inputs.tags["labels"])
    elif part.view is not View.GIVEN:
        if not form.ref_given or form.indices:
            raise InputError("SelfSupervisedLoss takes the second view as ref_emb=, and no indices_tuple")
        require_aligned("embeddings and ref_emb", anchors, refs)
    elif part.miner is not None and form.indices:
        raise InputError("a loss with a miner of its own takes no indices_tuple")
    elif not form.labels and (part.miner is not None or (splits and not form.indices)):
        raise InputError(f"labels is None, but {loss} needs labels here")
