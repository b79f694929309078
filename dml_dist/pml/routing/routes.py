"""Chooses how a pml loss is evaluated. The choice depends on no row count, so all ranks make the same."""

from typing import NamedTuple

from ...errors import InputError, UnsupportedError
from ...fused.backends import RowType, why_triton_cannot_run
from ...pipeline.objective import Method, Placement, Route
from ..arguments import CallSignature, LossPart, PairingMode
from .catalog import Miner, TermType, name_of
from .description import LossDescription, why_mined_whole

LACKS_LABELS = "the call has ref_emb but no ref_labels"
HAS_TUPLES = "the call has an indices_tuple (a miner belongs in `miner=`)"


class Request(NamedTuple):
    """Everything that decides a route."""

    part: LossPart
    loss: LossDescription
    signature: CallSignature
    rows: RowType | None  # None where there is no call, as in `repr`
    efficient: bool
    backend: str

    @property
    def placement(self) -> Placement:
        if self.part.is_sharded:
            return Placement.LOCAL_REFERENCES
        return Placement.LOCAL_ANCHORS if self.efficient else Placement.ALL

    @property
    def mined_whole_because(self) -> str | None:
        return why_call_is_mined_whole(self.loss, self.part.mode, self.signature)


def choose_route(request: Request) -> Route:
    """The fastest route that can serve the request."""
    loss = request.loss
    if not loss.info.takes_tuples and (loss.miner or request.signature.indices):
        raise InputError(f"{loss.name} takes no miner and no indices_tuple")
    if request.part.mode is PairingMode.QUEUE:
        return _queue_route(request)
    if loss.is_classifier or request.part.is_sharded:
        return _head_route(request)
    return _pair_route(request)


def _head_route(request: Request) -> Route:
    """For a loss that compares each row with class weights."""
    loss = request.loss
    cannot_split = _why_call_cannot_split(request)
    if request.part.is_sharded:
        not_fused = loss.not_sharded_by_class or (
            "the call has a ref_emb" if request.signature.ref_given else None
        )
    else:
        not_fused = loss.not_fused_as_head or cannot_split
    if fused := _fused_route(request, not_fused, not_triton=None, syncs_device=True):
        return fused
    if cannot_split or not request.efficient:
        return _whole_route(request, cannot_split)
    return _split_route(request, Method.BY_ROWS)


def _pair_route(request: Request) -> Route:
    """For a loss that compares the rows with each other, or with `ref_emb`."""
    loss, signature = request.loss, request.signature
    cannot_split = _why_call_cannot_split(request)
    no_formula = loss.not_fused or cannot_split or request.mined_whole_because
    not_fused = no_formula or (HAS_TUPLES if signature.indices else None)
    if fused := _fused_route(request, not_fused, loss.not_triton, loss.fused_syncs_device):
        return fused
    if request.backend == "auto" and not no_formula and _has_listed_formula(loss, signature):
        return _split_route(request, Method.LISTED)
    return _unfused_route(request, cannot_split)


def _queue_route(request: Request) -> Route:
    loss, signature = request.loss, request.signature
    cannot_split = _why_call_cannot_split(request)
    only_ours = cannot_split and f"pml's implementation takes no references, and {cannot_split}"
    if reason := loss.not_in_queue or (None if loss.info.takes_references else only_ours):
        raise UnsupportedError(f"a queue cannot serve {loss.name}: {reason}")
    not_fused = loss.not_sharded_in_queue if request.part.is_sharded else loss.not_fused
    not_fused = not_fused or (HAS_TUPLES if signature.indices else None)
    syncs_device = loss.fused_syncs_device or signature.mask
    if fused := _fused_route(request, not_fused, loss.not_triton, syncs_device):
        return fused
    return _unfused_route(request, cannot_split)


def _fused_route(
    request: Request, not_fused: str | None, not_triton: str | None, syncs_device: bool
) -> Route | None:
    """None if there is a reason against it. Raises that reason if the options allow no other route."""
    backend, is_sharded = request.backend, request.part.is_sharded
    if backend == "pml":
        not_fused = "pml's own code needs all the references"
    elif backend == "triton":
        not_fused = not_fused or not_triton or why_triton_cannot_run(request.rows)
    if not_fused is None:
        method = Method.TRITON if backend == "triton" else Method.BLOCKWISE
        return _split_route(request, method)._replace(syncs_device=syncs_device)
    if is_sharded or backend in ("blockwise", "triton"):
        option = "sharded=True" if is_sharded else f"backend={backend!r}"
        raise UnsupportedError(f"{option} cannot serve {request.loss.name}: {not_fused}")
    return None


def _unfused_route(request: Request, cannot_split: str | None) -> Route:
    if cannot_split:
        return _whole_route(request, cannot_split)
    return _split_route(request, Method.CHUNKED if request.loss.info.is_chunked else Method.BY_ROWS)


def _split_route(request: Request, method: Method) -> Route:
    warning = _warning(request.efficient, "mines", request.loss.miner, request.mined_whole_because)
    return Route(method, request.placement, syncs_device=True, warning=warning)


def _whole_route(request: Request, reason: str | None) -> Route:
    warning = _warning(request.efficient, "evaluates", request.loss.name, reason)
    return Route(Method.WHOLE, Placement.ALL, syncs_device=True, warning=warning)


def _has_listed_formula(loss: LossDescription, signature: CallSignature) -> bool:
    formula = loss.info.formula
    # Joining given pairs into triplets may make too many to list at once.
    joins_pairs = loss.info.term_type is TermType.TRIPLET and signature.indices == 4
    return formula is not None and (formula.listed is not None or formula.ignores_repeats) and not joins_pairs


def _why_call_cannot_split(request: Request) -> str | None:
    loss, mode, signature = request.loss, request.part.mode, request.signature
    if loss.whole_because:
        return loss.whole_because
    if loss.info.is_chunked and request.backend == "pml":
        return "backend='pml' asks for its own code"
    if mode is PairingMode.QUEUE:
        return None
    if mode is PairingMode.GIVEN and signature.references_lack_labels:
        return LACKS_LABELS
    is_one_batch = mode is PairingMode.GIVEN and signature.same_rows and signature.same_labels
    if not is_one_batch and (loss.is_classifier or not loss.info.takes_references):
        return "it takes no references"
    if loss.records_in_forward:
        return "collect_stats is on, and it records statistics of its own in forward"
    return None


def choose_miner_route(miner: Miner, efficient: bool, signature: CallSignature) -> Route:
    """For a miner that is called by itself."""
    reason = _why_arguments_are_mined_whole(name_of(miner), signature) or why_mined_whole(miner)
    keeps_statistics = any(getattr(part, "collect_stats", False) for part in miner.modules())
    method = Method.BY_ROWS if efficient and not reason and not keeps_statistics else Method.WHOLE
    placement = Placement.LOCAL_ANCHORS if efficient else Placement.ALL
    return Route(method, placement, True, _warning(efficient, "mines", name_of(miner), reason))


def why_call_is_mined_whole(loss: LossDescription, mode: PairingMode, signature: CallSignature) -> str | None:
    if loss.miner is not None and mode is PairingMode.GIVEN:
        return _why_arguments_are_mined_whole(loss.miner, signature) or loss.mined_whole_because
    return loss.mined_whole_because


def _why_arguments_are_mined_whole(miner: str | None, signature: CallSignature) -> str | None:
    if signature.references_lack_labels:
        return LACKS_LABELS
    if miner == "MultiSimilarityMiner" and signature.same_labels != signature.same_rows:
        return "only one of ref_emb and ref_labels is the same object as its counterpart"
    return None


def _warning(efficient: bool, verb: str, subject: str | None, reason: str | None) -> str | None:
    if efficient and reason:
        return f"With efficient=True, every rank still {verb} the whole batch for {subject}: {reason}."
    return None
