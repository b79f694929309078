"""Choosing how a pml loss is evaluated: a pure function of what all the ranks agree on, and of no size."""

from functools import lru_cache
from typing import NamedTuple

from ..errors import UnsupportedError
from ..objectives.objective import Placement, Route
from .arguments import Form
from .catalog import Unit
from .comparison import View
from .description import REMEMBERED, Description

LACKS_LABELS = "the call has ref_emb but no ref_labels"


class Options(NamedTuple):
    efficient: bool
    backend: str
    sharded: bool = False


@lru_cache(REMEMBERED)
def choose_route(loss: Description, view: View, form: Form, options: Options) -> Route:
    if view is View.QUEUE and loss.not_in_queue:
        raise UnsupportedError(f"a queue cannot serve {loss.name}: {loss.not_in_queue}")
    whole_because, mined_whole_because = _why_whole(loss, view, form), why_mined_whole(loss, view, form)
    not_fused = loss.not_fused or whole_because or mined_whole_because
    is_listed = form.indices and view is View.GIVEN and not not_fused
    if form.indices:
        not_fused = not_fused or "the call has an indices_tuple (a miner belongs in `miner=`)"
    if options.sharded:
        return _sharded_route(loss, view, form, options.backend)
    placement = Placement.OWN_ANCHORS if options.efficient else Placement.ALL

    if options.backend in ("blockwise", "triton"):
        if reason := not_fused or (options.backend == "triton" and loss.not_triton):
            raise UnsupportedError(f"backend={options.backend!r} cannot serve {loss.name}: {reason}")
        return Route(options.backend, placement)
    if options.backend == "auto" and (is_listed or not not_fused):
        return Route("listed" if is_listed else "blockwise", placement)

    by_row = loss.split is not None and loss.split.unit is Unit.ROW
    if whole_because or (by_row and not options.efficient):
        warning = whole_batch_warning(options.efficient, "evaluates", loss.name, whole_because)
        return Route("whole", Placement.ALL, warning)
    warning = whole_batch_warning(options.efficient, "mines", loss.miner, mined_whole_because)
    return Route("by row" if by_row else "by anchor", placement, warning)


def whole_batch_warning(efficient: bool, verb: str, subject: str, reason: str | None) -> str | None:
    text = f"With efficient=True, every rank still {verb} the whole batch for {subject}: {reason}."
    return text if efficient and reason else None


def _sharded_route(loss: Description, view: View, form: Form, backend: str) -> Route:
    reason = loss.not_sharded_in_queue if view is View.QUEUE else loss.not_sharded_by_class
    if backend == "pml":
        reason = reason or "pml's own code needs all the references"
    if backend == "triton" and view is View.QUEUE:
        reason = reason or loss.not_triton
    if form.ref_given or (form.indices and view is View.QUEUE):
        reason = reason or f"the call has {'a ref_emb' if form.ref_given else 'an indices_tuple'}"
    if reason:
        raise UnsupportedError(f"sharded=True cannot serve {loss.name}: {reason}")
    return Route("triton" if backend == "triton" else "blockwise", Placement.OWN_REFERENCES)


def why_mined_whole(loss: Description, view: View, form: Form) -> str | None:
    of_call = (
        why_call_is_mined_whole(loss.miner, form) if loss.miner != "None" and view is View.GIVEN else None
    )
    return of_call or loss.mined_whole_because


def why_call_is_mined_whole(miner: str, form: Form) -> str | None:
    if form.references_lack_labels:
        return LACKS_LABELS
    if miner == "MultiSimilarityMiner" and form.same_labels != form.same_rows:
        return "only one of ref_emb and ref_labels is the same object as its counterpart"
    return None


def _why_whole(loss: Description, view: View, form: Form) -> str | None:
    if loss.whole_because or loss.split is None:
        return loss.whole_because
    if view is View.GIVEN and form.references_lack_labels:
        return LACKS_LABELS
    if loss.split.unit is Unit.ROW and (view is not View.GIVEN or form.ref_given):
        return "it takes no references"
    if loss.records_in_forward and view is not View.QUEUE:
        return "collect_stats is on, and it records statistics of its own in forward"
    return None
