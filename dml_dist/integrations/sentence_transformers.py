"""sentence-transformers' SentenceTransformerTrainer."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..base.checks import require_positive_int
from ..base.interpreter import running_trainer
from ..errors import InputError, InputTypeError, UnsupportedError
from ..grad_cache import cached_loss
from ..infonce import InfoNCELoss
from ..memory import CrossBatchMemory
from ..pipeline.under_trainer import PREPARED
from ..queues.ring import Ring
from ..two_tower import TwoTowerLoss
from ..wrapper import DistributedLossWrapper
from .columns import row_ids, split_column
from .datasets import DatasetLosses
from .transformers import prepare, restore

__all__ = ["Loss"]

DATASETS = "_dml_dist_datasets"  # an attribute of the Trainer
IGNORED_LABELS = (
    "The dataset has a label or score column, which InfoNCELoss ignores: it takes every row's second text as "
    "a positive. Remove the column, or use a loss that reads it."
)


class Loss(nn.Module):
    """The `loss` of a SentenceTransformerTrainer. It follows the model's mode, and is in its checkpoints.

    Args:
        model: the SentenceTransformer.
        loss_fn: an InfoNCELoss, for columns of queries, documents and any negatives, among which duplicate
            rows are left out; a TwoTowerLoss, for two columns; or a DistributedLossWrapper or a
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
        self._refuse_modifiers()
        # The Trainer puts its DDP wrapper in the model's place, and that stays in training mode.
        self.loss_fn.train(getattr(self.model, "module", self.model).training)
        columns, embed = list(sentence_features), _Embedding(self.model)
        wanted = 2 if isinstance(self.loss_fn, InfoNCELoss | TwoTowerLoss) else 1
        if len(columns) < wanted or (len(columns) > wanted and not isinstance(self.loss_fn, InfoNCELoss)):
            raise InputError(
                f"{type(self.loss_fn).__name__} needs {wanted} columns of text, not {len(columns)}"
            )

        if isinstance(self.loss_fn, InfoNCELoss) and labels is not None:
            self.loss_fn._warn_once(IGNORED_LABELS)

        def loss(*rows: Tensor) -> Tensor:
            if not isinstance(self.loss_fn, InfoNCELoss):
                return self.loss_fn(*rows, labels)
            ids, *others = (row_ids(features, len(rows[0])) for features in columns[1:])
            known = [each for each in others if each is not None]
            negative_ids = torch.stack(known, 1) if others and len(known) == len(others) else None
            negatives = torch.stack(rows[2:], 1) if others else None
            return self.loss_fn(rows[0], rows[1], negatives, ids=ids, negative_ids=negative_ids)

        if self.chunk_size is None:
            return loss(*(embed(**features) for features in columns))
        return cached_loss(loss, embed, columns, chunk_size=self.chunk_size, split=split_column)

    def get_config_dict(self) -> dict[str, Any]:
        """For the model card."""
        return {
            "loss_fn": f"{type(self.loss_fn).__name__}({self.loss_fn.extra_repr()})",
            "chunk_size": self.chunk_size,
        }

    def _join_trainer(self) -> None:
        running = running_trainer()
        if running is None:
            return
        trainer = running.trainer
        if not hasattr(trainer, DATASETS):
            given = getattr(trainer, "loss", self)
            losses = given if isinstance(given, dict) else {"": given}
            by_dataset = {name: _loss_fns_in(loss) for name, loss in losses.items()}
            setattr(trainer, DATASETS, DatasetLosses(by_dataset))
            if not hasattr(trainer, PREPARED):
                prepare(trainer, *dict.fromkeys(chain(*by_dataset.values())))
                restore(getattr(trainer, PREPARED))
        getattr(trainer, DATASETS).require_one(self.loss_fn, self.loss_fn.group, self.loss_fn.timeout)

    def _refuse_modifiers(self) -> None:
        """Their modifiers replace the model's forward, and call the loss inside several times in a step."""
        replaced = (vars(part).get("forward") for part in (self.model, *self.model.children()))
        homes = {type(forward).__module__.rpartition(".losses.")[2] for forward in replaced}
        if "adaptive_layer" in homes:
            raise UnsupportedError(
                "AdaptiveLayerLoss cannot stand around Loss: its ranks would draw different layers."
            )
        has_queue = any(isinstance(part, Ring) for part in self.loss_fn.modules())
        if "matryoshka" in homes and (has_queue or self.chunk_size is not None):
            raise UnsupportedError(
                "MatryoshkaLoss cannot stand around a Loss with chunk_size or a queue. Use "
                "Loss(model, InfoNCELoss(dims=...)), which takes both."
            )


def _loss_fns_in(loss: nn.Module) -> list[nn.Module]:
    return [part.loss_fn for part in loss.modules() if isinstance(part, Loss)]


class _Embedding(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **features: Any) -> Tensor:
        return self.model(features)["sentence_embedding"]
