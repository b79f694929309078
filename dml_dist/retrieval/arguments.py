"""Validates the rows of a search, and turns ids into exclusion rules (see `corpus.is_excluded`)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.checks import describe_tensor, read_matrix
from ..base.ids import NO_ID
from ..errors import InputError

Rows = Tensor | np.ndarray


def read_rows(name: str, value: Any, must_match: dict[str, object]) -> Tensor:
    """`value` without a gradient. Its description is added to `must_match`."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        value = torch.from_numpy(value if min(value.strides, default=0) >= 0 else value.copy())
    rows = read_matrix(name, value).detach()
    must_match |= describe_tensor(name, rows)
    if rows.numel() and not all(bound.isfinite() for bound in (rows.amin(), rows.amax())):
        raise InputError(f"{name} has a non-finite row")
    return rows.cpu() if rows.is_mps else rows  # which has no float64


def require_same_width(names: Sequence[str], queries: Tensor, references: Tensor) -> None:
    if queries.shape[1] != references.shape[1]:
        raise InputError(f"{names[1]} has width {references.shape[1]}, but {names[0]} {queries.shape[1]}")


def same_id_rule(ids: Tensor, ref_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The keys, (rows, 2) for each side, of a rule that excludes references with the query's id."""
    return torch.stack([ids, (ids == NO_ID).long()], 1), torch.stack([ref_ids, torch.zeros_like(ref_ids)], 1)


def no_rules(rows: int, device: torch.device) -> Tensor:
    """The keys of rows to which no exclusion rule applies."""
    return torch.empty(rows, 0, 2, dtype=torch.int64, device=device)


def stacked_rules(
    rules: Sequence[tuple[Tensor, Tensor]], queries: int, references: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The queries' keys, (queries, rules, 2), and the references', (references, rules, 2)."""
    if not rules:
        return no_rules(queries, device), no_rules(references, device)
    keys, ref_keys = zip(*rules, strict=True)
    return torch.stack(keys, 1).to(device), torch.stack(ref_keys, 1).to(device)
