"""The walks by name. Triton is imported only when it is asked for."""

import importlib
import importlib.util
import os
from typing import NamedTuple

import torch

from .walk import Walk

TRITON_MAX_WIDTH = 2048


class RowType(NamedTuple):
    """What a backend may have to know of a call's rows."""

    dtype: torch.dtype
    device: torch.device
    width: int


def backend_named(name: str) -> type[Walk]:
    return importlib.import_module("dml_dist.fused.triton_backend").TritonWalk if name == "triton" else Walk


def why_triton_cannot_run(rows: RowType | None) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if rows is None:
        return None
    if rows.dtype == torch.float64:
        return "the kernels take float32, bfloat16 and float16, not float64"
    if rows.width > TRITON_MAX_WIDTH:
        return f"the kernels take a width up to {TRITON_MAX_WIDTH}, not {rows.width}"
    if rows.device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return (
            f"the embeddings are on {rows.device.type}, not on a CUDA device (and TRITON_INTERPRET is not 1)"
        )
    return None
