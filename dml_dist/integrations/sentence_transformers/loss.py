"""The `Loss` adapter for sentence-transformers' dense, sparse and multi-vector trainers."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from ...base.checks import require_positive_int
from ...base.migration import Migrating
from ...errors import InputError, InputTypeError, UnsupportedError
from ...losses.row_loss import RowLoss
from ...losses.siglip import SigLIPLoss
from ...pipeline.trainer import require_prepared_trainer, running_trainer
from ...queues.storage import QueueStorage
from ..transformers.evaluation import count_real_rows
from ..transformers.trainer import prepared_losses
from .columns import POOLED, TOKENS, Features, embed, is_multi_vector, split_column, unwrap_model
from .our_losses import OURS, call_ours
from .their_losses import TheirLoss, is_theirs

SIGLIP = {"scale": 10.0, "bias": -10.0}  # the paper's initial values


class Loss(Migrating, nn.Module):
    """The `loss` of a sentence-transformers trainer, with the value and gradients of the global batch.

    It follows the model's mode, and is in the trainer's checkpoints.

    Args:
        model: the model that is trained.
        loss_fn: one of sentence-transformers' own losses; an InfoNCELoss, for columns of queries, documents
            and any negatives, among which duplicate rows are left out; a TwoTowerLoss or a SigLIPLoss, for
            two columns; a DistributedLossWrapper or a CrossBatchMemory, for one column and the labels; or a
            RowLoss, which gets "queries", "documents", "negatives", "negatives_2" and so on, and "labels".
        chunk_size: the most rows that the model sees at once, through `cached_loss`. None is all of them.
        tokens: give a RowLoss token embeddings, with masks such as "queries_mask". A multi-vector model
            always does.
        shared: keyword arguments for each call of `loss_fn`. Parameters among them are trained. A
            SigLIPLoss learns whichever of `scale` and `bias` is not given.

    Collectives: those of `loss_fn`. For one of theirs: a handshake, and those of `all_gather` for the labels
    and for each column.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: nn.Module,
        *,
        chunk_size: int | None = None,
        tokens: bool = False,
        shared: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if chunk_size is not None:
            require_positive_int("chunk_size", chunk_size)
        self.model = model
        self.loss_fn = loss_fn
        self.chunk_size = chunk_size
        self.tokens = tokens or is_multi_vector(model)
        self._theirs: TheirLoss | None = None
        if is_theirs(loss_fn):
            if tokens or shared:
                raise InputError(f"{type(loss_fn).__name__} takes neither tokens nor shared")
            self._theirs = TheirLoss(loss_fn, model, chunk_size)
        elif not isinstance(loss_fn, OURS):
            raise InputTypeError(
                f"loss_fn must be one of sentence-transformers' losses or of dml_dist's, not a "
                f"{type(loss_fn).__name__}. A function of your own goes in a RowLoss."
            )
        elif self.tokens and not isinstance(loss_fn, RowLoss):
            raise UnsupportedError(f"{type(loss_fn).__name__} takes no token embeddings: use a RowLoss")
        self._keep(dict(shared or {}))

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Any:
        """One dict of features for each column, and the labels (rows, ...) -> the global loss.

        That is a scalar, or a dict of scalars where one of their losses returns one.
        """
        self._refuse_modifiers()
        columns = list(sentence_features)
        if (trainer := running_trainer()) is not None:
            for holder in self._stateful_modules():
                require_prepared_trainer(holder)
            if (rows := count_real_rows(trainer)) is not None:
                columns = [split_column(features, max(1, rows))[0] for features in columns]
                labels = None if labels is None else labels[: max(1, rows)]
        if self._theirs is not None:
            return self._theirs(self.model, columns, labels, self.chunk_size)
        # The Trainer puts its DDP wrapper in the model's place, and that stays in training mode.
        self.loss_fn.train(unwrap_model(self.model).training)
        shared = {**self.constants, **getattr(self, "shared", {})}
        return call_ours(self.loss_fn, columns, labels, lambda number: self._embed(columns, number), shared)

    def get_config_dict(self) -> dict[str, Any]:
        """For the model card."""
        settings = getattr(self.loss_fn, "get_config_dict", self.loss_fn.extra_repr)()
        return {"loss_fn": f"{type(self.loss_fn).__name__}({settings})", "chunk_size": self.chunk_size}

    def _keep(self, shared: dict[str, Any]) -> None:
        if isinstance(self.loss_fn, SigLIPLoss):
            shared = {name: nn.Parameter(torch.tensor(value)) for name, value in SIGLIP.items()} | shared
        parameters = {name: value for name, value in shared.items() if isinstance(value, nn.Parameter)}
        self.constants = {name: value for name, value in shared.items() if name not in parameters}
        if parameters:
            self.shared = nn.ParameterDict(parameters)

    def _embed(self, columns: list[Features], number: int) -> dict[str, Tensor]:
        features = dict(columns[number])  # the model writes its outputs into it
        options = {}
        if is_multi_vector(self.model):
            options["task"] = features.get("task", "document" if number else "query")
        return embed(self.model, features, TOKENS if self.tokens else POOLED, self.chunk_size, **options)

    def _stateful_modules(self) -> list[nn.Module]:
        """The modules with its state, apart from the model's."""
        local = self.loss_fn if self._theirs is None else self._theirs.state
        return [local, self.shared] if hasattr(self, "shared") else [local]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Loss":
        # The trainer's constructor moves its loss to the device. That is the loss's only contact with its
        # trainer before the data loader is built, so we find the trainer here.
        for frame, _ in walk_stack(inspect.currentframe()):
            is_theirs = frame.f_globals.get("__name__", "").startswith("sentence_transformers.")
            if is_theirs and frame.f_code.co_name == "prepare_loss":
                self._join(frame.f_locals["self"])
        return super()._apply(fn, recurse)

    def _join(self, trainer: Any) -> None:
        """Prepares the trainer, so that the user need not call `prepare`."""
        prepared = prepared_losses(trainer)
        if self._stateful_modules()[0] not in prepared.found:
            prepared.found += self._stateful_modules()
            prepared.update()
            if self._theirs is not None:  # so that it adds its callbacks, such as SPLADE's warm-up
                trainer.prepare_loss(self.loss_fn, trainer.model)

    def _refuse_modifiers(self) -> None:
        """Modifiers such as MatryoshkaLoss replace the model's forward, and call us many times per step."""
        replaced = (vars(part).get("forward") for part in (self.model, unwrap_model(self.model)))
        homes = {type(forward).__module__.rpartition(".losses.")[2] for forward in replaced}
        if "adaptive_layer" in homes:
            raise UnsupportedError(
                "AdaptiveLayerLoss cannot stand around Loss. Put it inside, around one of their losses: "
                "Loss(model, AdaptiveLayerLoss(model, MultipleNegativesRankingLoss(model)))."
            )
        if "matryoshka" not in homes:
            return
        has_queue = any(isinstance(part, QueueStorage) for part in self._stateful_modules()[0].modules())
        if has_queue or self.chunk_size is not None or self._theirs is not None:
            raise UnsupportedError(
                "MatryoshkaLoss cannot stand around a Loss with chunk_size, a queue or one of their losses. "
                "Use Loss(model, InfoNCELoss(dims=...)), or put the MatryoshkaLoss inside the Loss."
            )
