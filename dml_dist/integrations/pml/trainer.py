"""Adapts a pml trainer: its loader, its step, and the checkpoints of its queues."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from pytorch_metric_learning import losses
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...base.modules import keep_out_of_copies, override_attributes
from ...caching.parallel import SHARDING
from ...comm.collectives import all_gather
from ...comm.communicator import padding_only
from ...comm.groups import as_one_process
from ...errors import UnsupportedError
from . import replicas
from .encoding import SplitEncoder
from .fusing import fused_parts
from .loading import ShareLoader, WholeBatchLoader

ENCODING = ("compute_embeddings", "get_trunk_output", "get_final_embeddings")
READING_THE_BATCH = (
    *ENCODING,
    "train",
    "forward_and_backward",
    "get_batch",
    "maybe_do_batch_mining",
    "calculate_loss",
)
USING_THE_LOSSES = ("calculate_", "maybe_get_", "maybe_mine_")  # prefixes of method names
QUEUE_POSITION = "dml_dist queue position"


def check_trainer(trainer: Any) -> None:
    """Raises for what cannot give the result of one process."""
    for name, module in _modules_of(trainer).named_modules():
        has_replicas = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        if has_replicas or isinstance(module, (DistributedDataParallel, *SHARDING)):
            raise UnsupportedError(
                f"{name} is a {type(module).__name__}, but prepare spreads the work itself: pass the plain "
                "model"
            )
        if getattr(module, "sharded", False) or getattr(module, "is_sharded", False):
            raise UnsupportedError(f"{name} is sharded, and pml's files would hold one rank's part of it")
    samplers = trainer.sampler, getattr(trainer.sampler, "sampler", None)
    if any(getattr(sampler, "num_replicas", 1) > 1 for sampler in samplers):
        raise UnsupportedError(
            "the sampler yields one rank's share, but prepare deals the batches out itself. Pass a sampler "
            "for one process, such as pml's, or give this one num_replicas=1."
        )
    if isinstance(trainer.dataset, torch.utils.data.IterableDataset):
        raise UnsupportedError("an IterableDataset has no indices to deal out to the ranks")
    if not _is_pmls(trainer, "initialize_dataloader"):
        raise UnsupportedError(
            "initialize_dataloader is overridden, so its batches cannot be dealt out. Pass the trainer a "
            "`sampler`, which may be a BatchSampler, and a `collate_fn` instead."
        )


def adapt_trainer(trainer: Any) -> None:
    adapter = TrainerAdapter(trainer)
    adapter.copy_from_first_rank()
    trainer.initialize_dataloader = adapter.initialize_dataloader
    trainer.forward_and_backward = partial(adapter.step, trainer.forward_and_backward)


class TrainerAdapter:
    """pml's own trainers pass their data only to the encoder, so it stays on the rank that loaded it.

    A subclass may do anything with the data, and a subset miner selects from it. Every rank then gets the
    whole batch, and only the encoder's work is split.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.name = type(trainer).__name__
        self.device = torch.device(trainer.data_device)
        self.encoder = SplitEncoder(self.name, self.device)
        self.splits_embedder = _is_pmls(trainer, *ENCODING)
        self.calls_losses_plainly = _is_pmls(
            trainer, *(name for name in dir(trainer) if name.startswith(USING_THE_LOSSES))
        )
        self.keeps_data_local = (
            _is_pmls(trainer, *READING_THE_BATCH) and "subset_batch_miner" not in trainer.mining_funcs
        )
        self.is_first_step = True
        # The user's objects, and what stands in for them.
        self._fused: tuple[list[object], dict[str, Any]] = [], {}

    def copy_from_first_rank(self) -> None:
        modules = _modules_of(self.trainer)
        replicas.copy_state_from_first_rank(self.name, [*self._weights(), *modules.buffers()])
        replicas.copy_rng_from_first_rank(self.name, self.device, {})

    def initialize_dataloader(self) -> None:
        trainer = self.trainer
        self.copy_from_first_rank()
        if self.keeps_data_local:
            trainer.dataloader = ShareLoader(trainer, trainer.collate_fn)
        else:
            trainer.dataloader = WholeBatchLoader(trainer, self._sync_rng)
        trainer.iterations_per_epoch = trainer.iterations_per_epoch or len(trainer.dataloader)
        trainer.dataloader_iter = iter(trainer.dataloader)

    def step(self, forward_and_backward: Callable[[], Any]) -> Any:
        trainer = self.trainer
        with ExitStack() as until_step_ends:
            methods = {
                "calculate_loss": partial(self._calculate_loss, trainer.calculate_loss, until_step_ends),
                "get_batch": partial(self._get_batch, trainer.get_batch),
            }
            if not self.keeps_data_local:
                methods["maybe_do_batch_mining"] = partial(
                    self._on_global_batch, trainer.maybe_do_batch_mining
                )
            with (
                _replacing(trainer, methods),
                override_attributes(self.encoder.batch_norms(trainer.models.values())),
            ):
                result = forward_and_backward()
        if self.is_first_step:
            replicas.require_equal_buffers(self.name, nn.ModuleDict(trainer.models))
            self.is_first_step = False
        return result

    def _get_batch(self, get_batch: Callable[[], Any]) -> Any:
        if not self.keeps_data_local:
            return get_batch()
        data, labels = get_batch()
        self._sync_rng()
        self.encoder.is_padding = self.trainer.dataloader.is_padding
        with padding_only(self.encoder.is_padding):
            return data, all_gather(labels)

    def _calculate_loss(
        self, calculate_loss: Callable[..., Any], until_step_ends: ExitStack, *args: Any
    ) -> Any:
        if weights := [weight for weight in self._weights() if weight.requires_grad]:
            until_step_ends.enter_context(replicas.average_gradients_after_backward(self.name, weights))
        with _replacing(self.trainer, self._fused_parts()):
            return self._on_global_batch(calculate_loss, *args)

    def _on_global_batch(self, method: Callable[..., Any], *args: Any) -> Any:
        """Runs a trainer's method as one process would, with the encoder's work split across the ranks."""
        trainer, trunk = self.trainer, self.trainer.models["trunk"]
        split = self.encoder.on_share if self.keeps_data_local else self.encoder.on_global_batch
        methods = (
            {"compute_embeddings": partial(split, trainer.compute_embeddings)} if self.splits_embedder else {}
        )
        with (
            as_one_process(),
            _replacing(trainer, methods),
            override_attributes({(trunk, "forward"): partial(split, trunk.forward)}),
        ):
            return method(*args)

    def _fused_parts(self) -> dict[str, Any]:
        parts = [*self.trainer.loss_funcs.values(), *self.trainer.mining_funcs.values()]
        # A hook may have replaced a loss or a miner.
        if self.calls_losses_plainly and parts != self._fused[0]:
            self._fused = parts, fused_parts(self.trainer)
        return self._fused[1]

    def _sync_rng(self) -> None:
        position = {name: getattr(self.trainer, name, None) for name in ("epoch", "iteration")}
        replicas.copy_rng_from_first_rank(self.name, self.device, position)

    def _weights(self) -> list[Tensor]:
        groups = [group for optimizer in self.trainer.optimizers.values() for group in optimizer.param_groups]
        optimized = (weight for group in groups for weight in group["params"])
        return list(dict.fromkeys([*_modules_of(self.trainer).parameters(), *optimized]))


def save_queue_positions(trainer: Any) -> None:
    """Keeps each position in the state dict's metadata, so that its keys stay those that pml loads."""
    for queue in _modules_of(trainer).modules():
        if isinstance(queue, losses.CrossBatchMemory):
            keep_out_of_copies(queue.register_state_dict_post_hook(_save_position))
            keep_out_of_copies(queue.register_load_state_dict_pre_hook(_load_position))


def _save_position(queue: Any, state: object, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[QUEUE_POSITION] = int(queue.queue_idx), bool(queue.has_been_filled)


def _load_position(queue: Any, state: object, prefix: str, metadata: dict[str, Any], *_: object) -> None:
    if QUEUE_POSITION in metadata:
        queue.queue_idx, queue.has_been_filled = metadata[QUEUE_POSITION]


def _modules_of(trainer: Any) -> nn.ModuleDict:
    parts = trainer.models | trainer.loss_funcs | trainer.mining_funcs | vars(trainer)
    return nn.ModuleDict({name: part for name, part in parts.items() if isinstance(part, nn.Module)})


def _is_pmls(trainer: Any, *methods: str) -> bool:
    homes = (getattr(getattr(trainer, name), "__module__", "") for name in methods)
    return all(home.startswith("pytorch_metric_learning.") for home in homes)


def _replacing(trainer: Any, attributes: dict[str, Any]) -> AbstractContextManager[None]:
    return override_attributes({(trainer, name): value for name, value in attributes.items()})
