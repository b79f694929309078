"""A route says how an objective is evaluated: by which method, and on which rows."""

from enum import Enum, auto
from typing import NamedTuple

from ..errors import InputError, UnsupportedError
from ..fused.backends import RowType, why_triton_cannot_run

BACKENDS = ("auto", "pml", "blockwise", "triton")


class Method(Enum):
    """The values are what `repr` shows. BLOCKWISE and TRITON are the two fused backends."""

    WHOLE = "whole"
    BY_ROWS = "by rows"
    LISTED = "listed"
    BLOCKWISE = "blockwise"
    TRITON = "triton"

    @property
    def is_fused(self) -> bool:
        return self in (Method.BLOCKWISE, Method.TRITON)

    @property
    def tolerates_nan(self) -> bool:
        """pml's own code may index out of range on a non-finite row."""
        return self.is_fused or self is Method.LISTED


class Placement(Enum):
    """Which anchors and references a rank evaluates."""

    ALL = auto()
    LOCAL_ANCHORS = auto()
    LOCAL_REFERENCES = auto()  # all the anchors, against this rank's shard of a queue or of the classes


class Route(NamedTuple):
    """Chosen once per call, so `repr`, the warnings, the handshake and the computation cannot disagree."""

    method: Method
    placement: Placement
    syncs_device: bool = False  # True if evaluating syncs the device
    warning: str | None = None  # why every rank does the whole work despite efficient=True


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")


def fused_route(
    name: str,
    backend: str,
    rows: RowType | None = None,
    *,
    not_triton: str | None = None,
    sharded: bool = False,
) -> Route:
    """The route of one of our own fused losses."""
    check_backend(backend)
    if backend == "pml":
        raise UnsupportedError(f"backend='pml' cannot serve {name}: it wraps no pml loss")
    if backend == "triton" and (reason := not_triton or why_triton_cannot_run(rows)):
        raise UnsupportedError(f"backend='triton' cannot serve {name}: {reason}")
    method = Method.TRITON if backend == "triton" else Method.BLOCKWISE
    return Route(method, Placement.LOCAL_REFERENCES if sharded else Placement.LOCAL_ANCHORS)
