"""Choosing how a pml loss is evaluated: a pure function of what all the ranks agree on, and of no size."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from ..errors import UnsupportedError
from ..objectives.routes import Method, Placement, Route
from . import catalog
from .arguments import Form
from .catalog import Miner, Unit, name_of
from .comparison import View
from .description import REMEMBERED, Description

LACKS_LABELS = "the call has ref_emb but no ref_labels"


class Options(NamedTuple):
    efficient: bool
    backend: str
    sharded: bool = False


class Case(NamedTuple):
    """All that the choice depends on."""

    loss: Description
    view: View
    form: Form
    options: Options


def _why_not_triton(case: Case) -> str | None:
    is_sharded_head = case.options.sharded and case.view is not View.QUEUE
    return _why_not_blockwise(case) or (None if is_sharded_head else case.loss.not_triton)


def _why_not_blockwise(case: Case) -> str | None:
    if case.options.sharded:
        return _why_not_sharded(case)
    has_tuples = "the call has an indices_tuple (a miner belongs in `miner=`)" if case.form.indices else None
    return _why_no_formula(case) or has_tuples


def _why_not_listed(case: Case) -> str | None:
    if not case.form.indices or case.view is not View.GIVEN:
        return "the call has no indices_tuple of its own"
    splitting = case.loss.splitting
    if splitting is not None and splitting.unit is Unit.TRIPLET and case.form.indices == 4:
        return "the triplets of given pairs may be too many to list at once"
    return _why_not_whole(case) or _why_no_formula(case)


def _why_not_by_rows(case: Case) -> str | None:
    if case.loss.is_classifier and not case.options.efficient:
        return "a classifier is one chunk anyway"
    return _why_not_whole(case) or _why_it_cannot_split(case)


def _why_not_whole(case: Case) -> str | None:
    return "pml's own code needs all the references" if case.options.sharded else None


class Way(NamedTuple):
    method: Method
    backends: tuple[str, ...]  # the values of `backend=` under which it is tried
    why_not: Callable[[Case], str | None]


# A loss takes the first way that its backend allows and that nothing speaks against.
WAYS = (
    Way(Method.TRITON, ("triton",), _why_not_triton),
    Way(Method.BLOCKWISE, ("auto", "blockwise"), _why_not_blockwise),
    Way(Method.LISTED, ("auto",), _why_not_listed),
    Way(Method.BY_ROWS, ("auto", "pml"), _why_not_by_rows),
    Way(Method.WHOLE, ("auto", "pml"), _why_not_whole),
)


@lru_cache(REMEMBERED)
def choose_route(case: Case) -> Route:
    loss, options = case.loss, case.options
    if case.view is View.QUEUE and loss.not_in_queue:
        raise UnsupportedError(f"a queue cannot serve {loss.name}: {loss.not_in_queue}")
    allowed = [way for way in WAYS if options.backend in way.backends]
    for way in allowed:
        if way.why_not(case) is None:
            return _route(way.method, case)
    option = "sharded=True" if options.sharded else f"backend={options.backend!r}"
    explaining = allowed[-1] if options.backend == "pml" else allowed[0]
    raise UnsupportedError(f"{option} cannot serve {loss.name}: {explaining.why_not(case)}")


def choose_miner_route(miner: Miner, efficient: bool, form: Form) -> Route:
    """For a miner that is called by itself."""
    reason = _why_call_is_mined_whole(name_of(miner), form) or catalog.why_mined_whole(miner)
    keeps_statistics = any(getattr(part, "collect_stats", False) for part in miner.modules())
    method = Method.BY_ROWS if efficient and not reason and not keeps_statistics else Method.WHOLE
    placement = Placement.OWN_ANCHORS if efficient else Placement.ALL
    return Route(
        method, placement, reads_device=True, warning=_warning(efficient, "mines", name_of(miner), reason)
    )


def why_mined_whole(loss: Description, view: View, form: Form) -> str | None:
    if loss.miner is None:
        return None
    of_call = _why_call_is_mined_whole(loss.miner, form) if view is View.GIVEN else None
    return of_call or loss.mined_whole_because


def _route(method: Method, case: Case) -> Route:
    loss, view, form, options = case
    if method is Method.WHOLE:
        warning = _warning(options.efficient, "evaluates", loss.name, _why_it_cannot_split(case))
        return Route(method, Placement.ALL, reads_device=True, warning=warning)
    placement = Placement.OWN_ANCHORS if options.efficient else Placement.ALL
    if options.sharded:
        placement = Placement.OWN_REFERENCES
    is_plain_fused = method.is_fused and not (loss.is_classifier or loss.keeps_statistics or form.mask)
    warning = None
    if method is Method.BY_ROWS:
        warning = _warning(options.efficient, "mines", loss.miner, why_mined_whole(loss, view, form))
    reads_device = loss.fused_reads_device or not is_plain_fused
    return Route(method, placement, reads_device, warning)


def _warning(efficient: bool, verb: str, subject: str | None, reason: str | None) -> str | None:
    if efficient and reason:
        return f"With efficient=True, every rank still {verb} the whole batch for {subject}: {reason}."
    return None


def _why_no_formula(case: Case) -> str | None:
    loss, view, form, _ = case
    return loss.not_fused or _why_it_cannot_split(case) or why_mined_whole(loss, view, form)


def _why_not_sharded(case: Case) -> str | None:
    if case.view is View.QUEUE:
        has_tuples = "the call has an indices_tuple" if case.form.indices else None
        return case.loss.not_sharded_in_queue or has_tuples
    has_references = "the call has a ref_emb" if case.form.ref_given else None
    return case.loss.not_sharded_by_class or has_references


def _why_it_cannot_split(case: Case) -> str | None:
    loss, view, form, _ = case
    if loss.whole_because:
        return loss.whole_because
    if view is View.GIVEN and form.references_lack_labels:
        return LACKS_LABELS
    if loss.is_classifier and (view is not View.GIVEN or form.ref_given):
        return "it takes no references"
    if loss.records_in_forward and view is not View.QUEUE:
        return "collect_stats is on, and it records statistics of its own in forward"
    return None


def _why_call_is_mined_whole(miner: str, form: Form) -> str | None:
    if form.references_lack_labels:
        return LACKS_LABELS
    if miner == "MultiSimilarityMiner" and form.same_labels != form.same_rows:
        return "only one of ref_emb and ref_labels is the same object as its counterpart"
    return None
