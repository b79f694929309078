"""Checking one rank's arguments, and describing them for the header. No collectives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .errors import InputError, InputTypeError

Indices = tuple[Tensor, ...]  # pml's (a, p, n) or (a1, p, a2, n)
Labels = Tensor | np.ndarray | Sequence[float]

# A header gives a label type by its place here; NO_LABELS stands for absent or empty labels.
LABEL_TYPES = (torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
NO_LABELS = -1


class Sizes(NamedTuple):
    """What may differ between ranks in a call."""

    rows: int
    ref_rows: int
    enqueued: int
    label_type: int
    ref_label_type: int
    needs_grad: int
    ref_needs_grad: int
    positive_tuples: int = 0
    negative_tuples: int = 0
    largest_anchor: int = -1
    largest_reference: int = -1


@dataclass
class Inputs:
    """One rank's checked arguments.

    pml treats an argument that is the very same object as another specially, so `ref_emb` is None when it
    is `embeddings`, and `ref_labels` is None, with `same_labels`, when it is `labels`.
    """

    embeddings: Tensor
    labels: Tensor | None = None
    indices: Indices | None = None
    row_indices: Tensor | None = None  # ManifoldLoss's indices_tuple: one class for each row
    ref_emb: Tensor | None = None
    ref_labels: Tensor | None = None
    enqueue_mask: Tensor | None = None
    ref_given: bool = False
    same_labels: bool = True

    @property
    def dtype(self) -> torch.dtype:
        references = self.embeddings if self.ref_emb is None else self.ref_emb
        return torch.promote_types(self.embeddings.dtype, references.dtype)

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def facts(self) -> dict[str, object]:
        facts = tensor_facts("embeddings", self.embeddings)
        if self.ref_emb is not None:
            facts |= tensor_facts("ref_emb", self.ref_emb)
        indices = self.row_indices if self.indices is None else f"a tuple of {len(self.indices)}"
        return facts | {
            "labels": presence(self.labels),
            "indices_tuple": indices if isinstance(indices, str) else presence(indices),
            "ref_emb": "embeddings itself"
            if self.ref_given and self.ref_emb is None
            else presence(self.ref_emb),
            "ref_labels": "labels itself"
            if self.ref_given and self.same_labels and self.labels is not None
            else presence(self.ref_labels),
            "enqueue_mask": presence(self.enqueue_mask),
            "grad mode": torch.is_grad_enabled(),
        }

    def sizes(self) -> Sizes:
        references = self.embeddings if self.ref_emb is None else self.ref_emb
        sizes = Sizes(
            rows=len(self.embeddings),
            ref_rows=len(references),
            enqueued=len(self.embeddings) if self.enqueue_mask is None else int(self.enqueue_mask.sum()),
            label_type=label_type(self.labels),
            ref_label_type=label_type(self.ref_labels),
            needs_grad=self.embeddings.requires_grad and torch.is_grad_enabled(),
            ref_needs_grad=references.requires_grad and torch.is_grad_enabled(),
        )
        if self.indices is None:
            return sizes
        a1, p, a2, n = as_pairs(self.indices)
        return sizes._replace(
            positive_tuples=int((a1 < sizes.rows).sum()),
            negative_tuples=int((a2 < sizes.rows).sum()),
            largest_anchor=_largest(a1, a2),
            largest_reference=_largest(p, n),
        )


def read_inputs(
    embeddings: Any,
    labels: Any = None,
    indices_tuple: Any = None,
    ref_emb: Any = None,
    ref_labels: Any = None,
    enqueue_mask: Any = None,
    *,
    indices_per_row: bool = False,
) -> Inputs:
    inputs = Inputs(read_embeddings("embeddings", embeddings))
    inputs.labels = read_labels("labels", labels, "embeddings", embeddings)
    if indices_per_row:
        inputs.row_indices = read_labels("indices_tuple", indices_tuple, "embeddings", embeddings)
    elif indices_tuple is not None:
        inputs.indices = _read_indices(indices_tuple, embeddings.device)
    if ref_emb is not None:
        read_embeddings("ref_emb", ref_emb)
        if ref_emb.device != embeddings.device:
            raise InputError(f"ref_emb is on {ref_emb.device}, but embeddings is on {embeddings.device}")
        checked_labels = read_labels("ref_labels", ref_labels, "ref_emb", ref_emb)
        inputs.ref_given, inputs.same_labels = True, ref_labels is labels
        inputs.ref_emb = None if ref_emb is embeddings else ref_emb
        inputs.ref_labels = None if inputs.same_labels else checked_labels
    if enqueue_mask is not None:
        mask = _one_per_row("enqueue_mask", enqueue_mask, "embeddings", embeddings)
        if mask.dtype != torch.bool and len(mask):
            raise InputTypeError(f"enqueue_mask must be boolean (torch.bool), not {mask.dtype}")
        inputs.enqueue_mask = mask.bool()
    return inputs


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InputTypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided:
        raise InputTypeError(f"{name} must be a dense tensor, not {value.layout}")


def require_positive_int(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
        raise InputError(f"{name} must be a positive integer, not {value!r}")


def check_temperature(value: object) -> None:
    """A tensor's value is not looked at: that would wait for its device."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise InputError(f"temperature must have one element, but has shape {tuple(value.shape)}")
    elif not isinstance(value, int | float | np.floating) or not value > 0:
        raise InputError(f"temperature must be a positive number or a tensor, not {value!r}")


def require_matrix(name: str, tensor: Tensor) -> None:
    if tensor.ndim != 2:
        raise InputError(
            f"{name} must have 2 axes (rows, width), but has {tensor.ndim}: shape {tuple(tensor.shape)}"
        )


def require_aligned(names: str, first: Tensor, second: Tensor) -> None:
    if first.shape != second.shape:
        raise InputError(
            f"{names} must be aligned row by row, but have shapes {tuple(first.shape)} and "
            f"{tuple(second.shape)}"
        )


def read_embeddings(name: str, value: Any) -> Tensor:
    require_tensor(name, value)
    if not value.is_floating_point():
        raise InputTypeError(f"{name} must have a floating-point dtype, not {value.dtype}")
    if value.ndim < 2:
        require_matrix(name, value)
    return value


def read_labels(name: str, value: Any, rows_name: str, rows: Tensor) -> Tensor | None:
    """One label for each row, on the rows' device: int64, or the given floating-point type."""
    if value is None:
        return None
    labels = _one_per_row(name, value, rows_name, rows)
    if not labels.is_floating_point():
        return labels.long()
    if labels.isnan().any():
        raise InputError(f"{name} contains NaN")
    return labels


def whole_labels(labels: Tensor) -> Tensor:
    if labels.is_floating_point() and (fractional := labels != labels.long()).any():
        raise InputError(f"the queue takes whole labels only, but labels has {labels[fractional][0].item()}")
    return labels.long()


def label_type(labels: Tensor | None) -> int:
    return NO_LABELS if labels is None or len(labels) == 0 else LABEL_TYPES.index(labels.dtype)


def tensor_facts(name: str, tensor: Tensor) -> dict[str, object]:
    return {
        f"{name} axes": tensor.ndim,
        f"{name} width": tensor.shape[1] if tensor.ndim == 2 else tuple(tensor.shape[1:]),
        f"{name} dtype": tensor.dtype,
        f"{name} device": tensor.device.type,
    }


def presence(value: object) -> str:
    return "None" if value is None else "given"


def as_pairs(indices: Indices) -> Indices:
    return indices if len(indices) == 4 else (indices[0], indices[1], indices[0], indices[2])


def _as_tensor(name: str, value: Any, device: torch.device) -> Tensor:
    try:
        if isinstance(value, list | tuple):
            value = [item.item() if isinstance(item, Tensor) else item for item in value]
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputTypeError(f"{name} must be a tensor, an array or a list of numbers: {error}") from error
    if tensor.is_complex():
        raise InputTypeError(f"{name} must be real, not {tensor.dtype}")
    return tensor.detach().to(device)


def _one_per_row(name: str, value: Any, rows_name: str, rows: Tensor) -> Tensor:
    tensor = _as_tensor(name, value, rows.device)
    if tensor.ndim != 1:
        raise InputError(f"{name} must have 1 axis, but has {tensor.ndim}: shape {tuple(tensor.shape)}")
    if len(tensor) != len(rows):
        raise InputError(f"{name} has {len(tensor)} entries, but {rows_name} has {len(rows)} rows")
    return tensor


def _read_indices(value: Any, device: torch.device) -> Indices:
    if not isinstance(value, tuple | list | Tensor | np.ndarray) or len(value) not in (3, 4):
        raise InputError("indices_tuple must be (anchors, positives, negatives) or (a1, p, a2, n)")
    parts = tuple(_as_tensor("indices_tuple", part, device) for part in value)
    for part in parts:
        if part.numel() and (part.is_floating_point() or part.dtype == torch.bool):
            raise InputTypeError(f"indices_tuple must hold integers, not {part.dtype}")
        if part.numel() and part.min() < 0:
            raise InputError(f"indices_tuple has index {int(part.min())}, but indices start at 0")
    a1, p, a2, n = as_pairs(parts)
    if a1.shape != p.shape or a2.shape != n.shape or any(part.ndim != 1 for part in parts):
        shapes = [tuple(part.shape) for part in parts]
        raise InputError(f"indices_tuple must hold vectors of matching lengths, but has shapes {shapes}")
    return tuple(part.long() for part in parts)


def _largest(*indices: Tensor) -> int:
    return max((int(part.max()) for part in indices if len(part)), default=-1)
