"""sentence-transformers' SentenceTransformerTrainer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..base.checks import require_positive_int
from ..base.interpreter import running_trainer
from ..errors import InputError, InputTypeError
from ..grad_cache import cached_loss
from ..infonce import InfoNCELoss
from ..memory import CrossBatchMemory
from ..two_tower import TwoTowerLoss
from ..wrapper import DistributedLossWrapper
from .transformers import prepare, restore

__all__ = ["Loss"]

# Odd multipliers that scatter a token and its place over 64 bits.
SCATTER = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F


class Loss(nn.Module):
    """The `loss` of a SentenceTransformerTrainer. It follows the model's mode, and is in its checkpoints.

    Args:
        model: the SentenceTransformer.
        loss_fn: an InfoNCELoss, for columns of queries, documents and any negatives, among which duplicate
            texts are left out; a TwoTowerLoss, for two columns; or a DistributedLossWrapper or a
            CrossBatchMemory, for one column and the labels.
        chunk_size: the most texts that the model sees at once, through `cached_loss`. None is all of them.

    Collectives: those of `loss_fn`.
    """

    def __init__(self, model: nn.Module, loss_fn: nn.Module, *, chunk_size: int | None = None) -> None:
        super().__init__()
        if not isinstance(loss_fn, InfoNCELoss | TwoTowerLoss | DistributedLossWrapper | CrossBatchMemory):
            raise InputTypeError(
                "loss_fn must be an InfoNCELoss, a TwoTowerLoss, a DistributedLossWrapper or a "
                f"CrossBatchMemory, not a {type(loss_fn).__name__}"
            )
        if chunk_size is not None:
            require_positive_int("chunk_size", chunk_size)
        self.model, self.loss_fn, self.chunk_size = model, loss_fn, chunk_size

    def forward(self, sentence_features: Iterable[dict[str, Any]], labels: Tensor | None = None) -> Tensor:
        """One dict of features for each column, and the labels (rows,) -> the global loss, a scalar."""
        self._join_trainer()
        # The Trainer puts its DDP wrapper in the model's place, and that stays in training mode.
        self.loss_fn.train(getattr(self.model, "module", self.model).training)
        columns, embed = list(sentence_features), _Embedding(self.model)
        wanted = 2 if isinstance(self.loss_fn, InfoNCELoss | TwoTowerLoss) else 1
        if len(columns) < wanted or (len(columns) > wanted and not isinstance(self.loss_fn, InfoNCELoss)):
            raise InputError(
                f"{type(self.loss_fn).__name__} needs {wanted} columns of text, not {len(columns)}"
            )

        def loss(*rows: Tensor) -> Tensor:
            if not isinstance(self.loss_fn, InfoNCELoss):
                return self.loss_fn(*rows, labels)
            ids, *others = (_ids(features, len(rows[0])) for features in columns[1:])
            negative_ids = (
                None if not others or any(each is None for each in others) else torch.stack(others, 1)
            )
            negatives = torch.stack(rows[2:], 1) if others else None
            return self.loss_fn(rows[0], rows[1], negatives, ids=ids, negative_ids=negative_ids)

        if self.chunk_size is None:
            return loss(*(embed(**features) for features in columns))
        return cached_loss(loss, embed, columns, chunk_size=self.chunk_size)

    def get_config_dict(self) -> dict[str, Any]:
        """For the model card."""
        return {
            "loss_fn": f"{type(self.loss_fn).__name__}({self.loss_fn.extra_repr()})",
            "chunk_size": self.chunk_size,
        }

    def _join_trainer(self) -> None:
        running = running_trainer()
        if running is not None and not hasattr(running.trainer, "_dml_dist_losses"):
            given = getattr(running.trainer, "loss", self)
            parts = (
                part
                for loss in (given.values() if isinstance(given, dict) else [given])
                for part in loss.modules()
            )
            prepare(running.trainer, *dict.fromkeys(part.loss_fn for part in parts if isinstance(part, Loss)))
            restore(running.trainer._dml_dist_losses)


class _Embedding(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **features: Any) -> Tensor:
        return self.model(features)["sentence_embedding"]


def _ids(features: dict[str, Any], rows: int) -> Any:
    """A hash of each text's tokens, however they are padded or packed. None if the column is not text."""
    tokens = features.get("input_ids")
    if tokens is None:
        return None
    starts = features.get("offsets", features.get("cu_seq_lens_q"))
    if starts is None:
        mask = features.get("attention_mask", torch.ones_like(tokens)).long()
        return (_scattered(tokens, mask.cumsum(1)) * mask).sum(1)
    places, starts = torch.arange(tokens.numel(), device=tokens.device), starts[:rows].long()
    texts = torch.searchsorted(starts, places, right=True) - 1
    return places.new_zeros(rows).index_add_(
        0, texts, _scattered(tokens.flatten(), places - starts[texts] + 1)
    )


def _scattered(tokens: Tensor, places: Tensor) -> Tensor:
    bits = tokens.long() * SCATTER[0] + places * SCATTER[1]
    bits = (bits ^ (bits >> 31)) * SCATTER[2]
    return bits ^ (bits >> 29)
