"""Chooses how a pml loss is evaluated. The choice depends on no row count, so all ranks make the same."""

from typing import Any

from ...errors import UnsupportedError
from ...fused.backends import RowType, why_triton_cannot_run
from ...pipeline.objective import Method, Placement, Route
from ..arguments import CallSignature, LossPart, PairingMode
from .catalog import Miner, TermType, name_of
from .description import LossDescription, why_mined_whole

Options = dict[str, Any]  # a module's, by the names of its arguments
LACKS_LABELS = "the call has ref_emb but no ref_labels"


def choose_route(
    part: LossPart, loss: LossDescription, signature: CallSignature, rows: RowType | None, options: Options
) -> Route:
    """The fastest route that can serve the call. `rows` is None where there is no call, as in `repr`."""
    efficient, backend = options["efficient"], options["backend"]
    mode, sharded = part.mode, part.is_sharded
    if mode is PairingMode.QUEUE and loss.not_in_queue:
        raise UnsupportedError(f"a queue cannot serve {loss.name}: {loss.not_in_queue}")
    cannot_split = loss.whole_because or _why_call_cannot_split(loss, mode, signature)
    mined_whole = why_call_is_mined_whole(loss, mode, signature)
    no_formula = loss.not_fused or cannot_split or mined_whole
    has_tuples = "the call has an indices_tuple (a miner belongs in `miner=`)" if signature.indices else None
    is_sharded_head = sharded and mode is not PairingMode.QUEUE

    if backend == "pml":
        not_fused: str | None = "pml's own code needs all the references"
    elif is_sharded_head:
        not_fused = loss.not_sharded_by_class or ("the call has a ref_emb" if signature.ref_given else None)
    else:
        not_fused = (loss.not_sharded_in_queue if sharded else no_formula) or has_tuples
    if backend == "triton":
        not_fused = not_fused or (None if is_sharded_head else loss.not_triton) or why_triton_cannot_run(rows)
    placement = Placement.LOCAL_ANCHORS if efficient else Placement.ALL

    if not_fused is None:
        method = Method.TRITON if backend == "triton" else Method.BLOCKWISE
        syncs_device = loss.fused_syncs_device or is_sharded_head or loss.keeps_statistics or signature.mask
        return Route(method, Placement.LOCAL_REFERENCES if sharded else placement, syncs_device)
    if sharded or backend in ("blockwise", "triton"):
        option = "sharded=True" if sharded else f"backend={backend!r}"
        raise UnsupportedError(f"{option} cannot serve {loss.name}: {not_fused}")
    # Joining given pairs into triplets may make too many to list at once.
    joins_pairs = loss.info.term_type is TermType.TRIPLET and signature.indices == 4
    has_listed_formula = mode is PairingMode.GIVEN and not no_formula and not joins_pairs
    if backend == "auto" and signature.indices and has_listed_formula:
        return Route(Method.LISTED, placement, syncs_device=True)
    if cannot_split or (loss.is_classifier and not efficient):
        warning = _warning(efficient, "evaluates", loss.name, cannot_split)
        return Route(Method.WHOLE, Placement.ALL, syncs_device=True, warning=warning)
    warning = _warning(efficient, "mines", loss.miner, mined_whole)
    return Route(Method.BY_ROWS, placement, syncs_device=True, warning=warning)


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


def _why_call_cannot_split(loss: LossDescription, mode: PairingMode, signature: CallSignature) -> str | None:
    if mode is PairingMode.GIVEN and signature.references_lack_labels:
        return LACKS_LABELS
    if loss.is_classifier and (mode is not PairingMode.GIVEN or signature.ref_given):
        return "it takes no references"
    if loss.records_in_forward and mode is not PairingMode.QUEUE:
        return "collect_stats is on, and it records statistics of its own in forward"
    return None


def _warning(efficient: bool, verb: str, subject: str | None, reason: str | None) -> str | None:
    if efficient and reason:
        return f"With efficient=True, every rank still {verb} the whole batch for {subject}: {reason}."
    return None
