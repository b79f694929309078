"""Hugging Face's Trainer."""

from collections.abc import Iterable
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ..base.interpreter import running_trainer
from ..clipping import clip_grad_norm_
from ..comm.pieces import group_of, is_shard
from ..pipeline.module import DistributedModule
from ..pipeline.under_trainer import PREPARED
from ..row_loss import RowLoss
from ..sharding import gather_state
from .checkpoints import load_losses, save_losses
from .stats_log import log_stats

__all__ = ["prepare"]


def prepare(trainer: Any, *losses: nn.Module) -> None:
    """Make `trainer` treat `losses` as what they are: global means, with a mode and a state of their own.

    It then scales them only for gradient accumulation; they are in eval mode when its model is; its
    checkpoints hold their queues and parameters; and its logs have their `.stats`. Call this on every rank,
    once, before `train`. A loss of your own on `all_gather` needs `prepare(trainer)` too.
    Collectives: those of `gather_state` whenever the Trainer saves a sharded loss.
    """
    inside = set(trainer.model.modules())
    outside = nn.ModuleList(loss for loss in losses if loss not in inside)
    _scale_for_accumulation_alone(trainer)
    setattr(trainer, PREPARED, outside)
    for loss in outside:
        loss.register_forward_pre_hook(partial(_follow, trainer.model))
    _keep_in_checkpoints(trainer, outside)
    _serve_sharded_heads(trainer, outside)
    parts = dict.fromkeys([*trainer.model.modules(), *outside.modules()])
    log_stats(trainer, [part for part in parts if _keeps_stats(part)])


def restore(losses: nn.ModuleList) -> None:
    """From the checkpoint that the running Trainer has resumed from, if any."""
    running = running_trainer()
    if running is not None and running.checkpoint:
        load_losses(losses, running.checkpoint)


def _keeps_stats(module: nn.Module) -> TypeGuard[DistributedModule]:
    return isinstance(module, RowLoss) or (
        isinstance(module, DistributedModule) and getattr(module, "collect_stats", False)
    )


def _scale_for_accumulation_alone(trainer: Any) -> None:
    trainer.args.average_tokens_across_devices = False
    if hasattr(trainer, "loss_is_scaled_for_ga"):
        trainer.loss_is_scaled_for_ga = False
        return
    # Older Trainers divide only if the model takes no loss arguments, and there is no compute_loss_func.
    trainer.model_accepts_loss_kwargs = False
    undivided = trainer.compute_loss_func

    def divided(*args: Any, **kwargs: Any) -> Any:
        steps = trainer.current_gradient_accumulation_steps if trainer.model.training else 1
        return undivided(*args, **kwargs) / steps

    if undivided is not None and not hasattr(trainer, PREPARED):
        trainer.compute_loss_func = divided


def _keep_in_checkpoints(trainer: Any, losses: nn.ModuleList) -> None:
    from transformers import TrainerCallback

    save_model = trainer.save_model

    # A checkpoint that is made on SIGTERM calls no `on_save`.
    @wraps(save_model)
    def save_with_losses(output_dir: str | None = None, _internal_call: bool = False) -> None:
        save_model(output_dir, _internal_call=_internal_call)
        is_checkpoint = _internal_call and output_dir is not None
        if is_checkpoint:
            save_losses(losses, str(output_dir), trainer.args.should_save)

    class FollowTheModel(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            restore(losses)

        def on_step_end(self, *_: object, **__: object) -> None:
            losses.zero_grad()  # the Trainer clears only the model's

        def on_train_end(self, args: Any, state: Any, *_: object, **__: object) -> None:
            if args.load_best_model_at_end and state.best_model_checkpoint is not None:
                load_losses(losses, state.best_model_checkpoint)

    trainer.save_model = save_with_losses
    trainer.add_callback(FollowTheModel())


def _serve_sharded_heads(trainer: Any, losses: nn.ModuleList) -> None:
    """The Trainer saves one rank's optimizer, and clips by one rank's norm."""
    save_optimizer, clip = trainer._save_optimizer_and_scheduler, trainer.accelerator.clip_grad_norm_

    def save_whole_optimizer(output_dir: str) -> None:
        save_optimizer(output_dir)
        if shards := _shards(losses.parameters()):
            whole = gather_state(trainer.optimizer.state_dict(), group=group_of(shards[0]))
            if trainer.args.should_save:
                torch.save(whole, Path(output_dir, "optimizer.pt"))

    def clip_with_shards(parameters: Iterable[Tensor], max_norm: float, *args: Any, **kwargs: Any) -> Any:
        weights = list(parameters)
        if not (shards := _shards(weights)):
            return clip(weights, max_norm, *args, **kwargs)
        trainer.accelerator.unscale_gradients()
        return clip_grad_norm_(weights, max_norm, group=group_of(shards[0]))

    trainer._save_optimizer_and_scheduler = save_whole_optimizer
    trainer.accelerator.clip_grad_norm_ = clip_with_shards


def _shards(weights: Iterable[Tensor]) -> list[Tensor]:
    return [weight for weight in weights if is_shard(weight)]


def _follow(model: nn.Module, loss: nn.Module, _: object) -> None:
    if loss.training != model.training:
        loss.train(model.training)
