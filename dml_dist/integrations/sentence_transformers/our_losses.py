"""Maps the columns of a sentence-transformers batch to the arguments of each of our losses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...base.ids import NO_ID
from ...base.modules import override_attributes
from ...errors import InputError
from ...losses.infonce import InfoNCELoss
from ...losses.row_loss import RowLoss
from ...losses.siglip import SigLIPLoss
from ...pml.memory import CrossBatchMemory
from ...pml.two_tower import TwoTowerLoss
from ...pml.wrapper import DistributedLossWrapper
from .columns import POOLED, TOKENS, Features, row_ids

OURS = (InfoNCELoss, TwoTowerLoss, SigLIPLoss, DistributedLossWrapper, CrossBatchMemory, RowLoss)
IGNORED_LABELS = (
    "The dataset has a label or score column, which InfoNCELoss ignores: it takes every row's second text as "
    "a positive. Remove the column, or use a loss that reads it."
)
Embed = Callable[[int], dict[str, Tensor]]  # from a column's number to the model's outputs for it


def call_ours(
    loss_fn: nn.Module,
    columns: Sequence[Features],
    labels: Tensor | None,
    embed: Embed,
    shared: dict[str, Any],
) -> Tensor:
    _check_columns(loss_fn, len(columns))
    outputs = [embed(number) for number in range(len(columns))]
    if isinstance(loss_fn, RowLoss):
        return _call_row_loss(loss_fn, outputs, labels, shared)
    rows = [each[POOLED[0]] for each in outputs]
    if not isinstance(loss_fn, InfoNCELoss):
        return loss_fn(*rows, labels, **shared)
    if labels is not None:
        loss_fn._warn_once(IGNORED_LABELS)
    ids, *others = (row_ids(features, len(rows[0])) for features in columns[1:])
    unknown = torch.full((len(rows[0]),), NO_ID, device=rows[0].device)
    negative_ids = [unknown if each is None else each.to(unknown.device) for each in others]
    return loss_fn(
        rows[0],
        rows[1],
        torch.stack(rows[2:], 1) if others else None,
        ids=ids,
        negative_ids=torch.stack(negative_ids, 1) if others else None,
        **shared,
    )


def _check_columns(loss_fn: nn.Module, count: int) -> None:
    wanted = 2 if isinstance(loss_fn, InfoNCELoss | TwoTowerLoss | SigLIPLoss) else 1
    takes_more = isinstance(loss_fn, InfoNCELoss | RowLoss)
    if count < wanted or (count > wanted and not takes_more):
        raise InputError(f"{type(loss_fn).__name__} needs {wanted} columns of text, not {count}")


def _call_row_loss(
    loss_fn: RowLoss, outputs: Sequence[dict[str, Tensor]], labels: Tensor | None, shared: dict[str, Any]
) -> Tensor:
    names = ["queries", "documents", "negatives", *(f"negatives_{n}" for n in range(2, len(outputs)))]
    rows = {}
    for name, output in zip(names, outputs, strict=False):
        rows[name], *mask = output.values()
        if mask:
            rows[f"{name}_mask"] = mask[0].bool()
    padded = tuple(rows) if TOKENS[0] in outputs[0] else ()
    if labels is not None:
        rows["labels"] = labels
    with override_attributes({(loss_fn, "pad"): (*loss_fn.pad, *padded)}):
        return loss_fn(rows, **shared)
