"""Choosing how each term is evaluated. The choice depends only on what all ranks agree on."""

from dataclasses import dataclass
from enum import Enum

from pytorch_metric_learning import losses, miners

from ..errors import InputError, UnsupportedError
from ..inputs import Inputs, require_aligned, require_matrix
from . import catalog, fusing
from .catalog import Loss, Miner, Split, Unit, name_of
from .reducing import reduces_per_anchor, why_reducer_is_whole
from .terms import Term, View

BACKENDS = ("auto", "pml", "blockwise", "triton")


class Route(Enum):
    TRITON = "triton"
    BLOCKWISE = "blockwise"
    BY_ANCHOR = "by anchor"
    BY_ROW = "by row"
    WHOLE = "whole"


@dataclass
class Plan:
    term: Term
    route: Route
    split: Split | None = None
    whole_because: str | None = None  # why the loss cannot be split
    mined_whole_because: str | None = None

    def adapt(self, splitting: bool, small: bool, backend: str) -> None:
        """Take the cheaper route where the size of the global batch offers one with the same result."""
        small = small and self.term.ring is None
        # The other fused losses are more exact in float32 than pml's code, which must not depend on the size.
        if (
            small
            and backend == "auto"
            and self.route is Route.BLOCKWISE
            and type(self.term.loss) is losses.ContrastiveLoss
        ):
            self.route = Route.BY_ANCHOR
        if not splitting and (self.route is Route.BY_ROW or (small and self.route is Route.BY_ANCHOR)):
            self.route = Route.WHOLE

    def __str__(self) -> str:
        return f"{name_of(self.term.loss)}: {self.route.value}"


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")


def plan_term(term: Term, efficient: bool, backend: str, inputs: Inputs | None = None) -> Plan:
    """Without `inputs`: the plan for a call with labels and no indices_tuple."""
    check_backend(backend)
    loss = term.loss
    split = catalog.split_of(loss)
    whole_because = _why_whole(term, split, inputs)
    if term.ring is not None:
        _check_queue_loss(loss, whole_because)
    if inputs is not None:
        _check_inputs(term, inputs, whole_because is None)
    mined_whole_because = None if term.miner is None else why_mined_whole(term.miner, term.view, inputs)

    not_fused = fusing.why_not_fused(loss, term.miner) or whole_because or mined_whole_because
    if inputs is not None and inputs.indices is not None:
        not_fused = not_fused or "the call has an indices_tuple (a queue's miner belongs in `miner=`)"
    if backend == "triton":
        rows, dtype = (None, None) if inputs is None else (inputs.embeddings, inputs.compute_dtype)
        not_fused = not_fused or fusing.why_not_triton(loss, term.miner)
        not_fused = not_fused or fusing.why_triton_cannot_run(rows, dtype)
    if backend in ("blockwise", "triton"):
        if not_fused:
            raise UnsupportedError(f"backend={backend!r} cannot serve {name_of(loss)}: {not_fused}")
        return Plan(term, Route(backend), split)

    if whole_because or split is None:
        return Plan(term, Route.WHOLE, None, whole_because, mined_whole_because)
    # pml records its statistics in forward, over the whole batch.
    wants_forward = loss.collect_stats or loss.reducer.collect_stats or split.unit is Unit.ROW
    if wants_forward and not efficient and term.ring is None:
        route = Route.WHOLE
    elif split.unit is Unit.ROW:
        route = Route.BY_ROW
    else:
        route = Route.BY_ANCHOR if not_fused or backend == "pml" else Route.BLOCKWISE
    return Plan(term, route, split, None, mined_whole_because)


def why_mined_whole(miner: Miner, view: View, inputs: Inputs | None) -> str | None:
    if inputs is not None and view is View.GIVEN:
        if _references_lack_labels(inputs):
            return "the call has ref_emb but no ref_labels"
        if type(miner) is miners.MultiSimilarityMiner and inputs.same_labels != (inputs.ref_emb is None):
            return "only one of ref_emb and ref_labels is the same object as its counterpart"
    return catalog.why_mined_whole(miner)


def _why_whole(term: Term, split: Split | None, inputs: Inputs | None) -> str | None:
    loss = term.loss
    if split is None:
        return catalog.WHOLE_BECAUSE.get(type(loss), f"it {catalog.not_opted_in()}")
    if getattr(loss, "swap", False):
        return "swap=True needs the distances from positives to negatives"
    if inputs is not None and term.view is View.GIVEN and _references_lack_labels(inputs):
        return "the call has ref_emb but no ref_labels"
    if split.unit is Unit.ROW and (term.view is not View.GIVEN or (inputs is not None and inputs.ref_given)):
        return "it takes no references"
    return catalog.why_distance_is_whole(loss) or why_reducer_is_whole(loss, split)


def _references_lack_labels(inputs: Inputs) -> bool:
    return inputs.labels is not None and inputs.ref_labels is None and not inputs.same_labels


def _check_queue_loss(loss: Loss, whole_because: str | None) -> None:
    if not catalog.compares_with_references(loss):
        reason = "it does not compare anchors with labelled references"
    elif isinstance(loss, losses.LiftedStructureLoss) or getattr(loss, "swap", False):
        reason = "pml reads a positive's queue slot as a row of the batch, which gives a wrong value"
    elif whole_because and reduces_per_anchor(loss):
        reason = f"pml's PerAnchorReducer assumes a square matrix, and {whole_because}"
    else:
        return
    option = " with swap=True" if getattr(loss, "swap", False) else ""
    raise UnsupportedError(f"a queue cannot serve {name_of(loss)}{option}: {reason}")


def _check_inputs(term: Term, inputs: Inputs, splits: bool) -> None:
    name, embeddings = name_of(term.loss), inputs.embeddings
    if splits or term.view is not View.GIVEN or catalog.is_pml_type(type(term.loss)):
        require_matrix("embeddings", embeddings)
        if inputs.ref_emb is not None and inputs.ref_emb.shape[1:] != embeddings.shape[1:]:
            shape, width = tuple(inputs.ref_emb.shape), embeddings.shape[1]
            raise InputError(f"ref_emb has shape {shape}, but embeddings has width {width}")
    if inputs.enqueue_mask is not None:
        if term.ring is None and not isinstance(term.loss, losses.CrossBatchMemory):
            raise InputError(f"enqueue_mask is for a CrossBatchMemory, and the loss is {name}")
        if inputs.indices is not None:
            raise InputError("indices_tuple and enqueue_mask are mutually exclusive")

    if term.view is View.QUEUE or isinstance(term.loss, losses.CrossBatchMemory):
        if inputs.ref_given:
            raise InputError("a CrossBatchMemory takes no ref_emb: the queue holds the references")
        if inputs.labels is None:
            raise InputError("labels is None, but a CrossBatchMemory needs labels")
    elif term.view is not View.GIVEN:
        if not inputs.ref_given or inputs.indices is not None:
            raise InputError("SelfSupervisedLoss takes the second view as ref_emb=, and no indices_tuple")
        if inputs.ref_emb is not None:
            require_aligned("embeddings and ref_emb", embeddings, inputs.ref_emb)
    elif term.miner is not None and inputs.indices is not None:
        raise InputError("a MultipleLosses with miners takes no indices_tuple")
    elif inputs.labels is None and (term.miner is not None or (splits and inputs.indices is None)):
        raise InputError(f"labels is None, but {name} needs labels here")
