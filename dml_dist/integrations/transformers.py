"""Hugging Face's Trainer."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..base.interpreter import running_trainer
from ..sharding import gather_state

__all__ = ["prepare"]

FILE = "dml_dist_losses.pt"


def prepare(trainer: Any, *losses: nn.Module) -> None:
    """Make `trainer` treat `losses` as what they are: global means, with a mode and a state of their own.

    It then scales them only for gradient accumulation; they are in eval mode when its model is; and its
    checkpoints hold their queues and parameters. Call this on every rank, once, before `train`.

    Collectives: those of `gather_state` whenever the Trainer saves.
    """
    from transformers import TrainerCallback

    outside = nn.ModuleList(loss for loss in losses if loss not in set(trainer.model.modules()))
    trainer.args.average_tokens_across_devices, trainer.loss_is_scaled_for_ga = False, False
    trainer._dml_dist_losses = outside
    for loss in outside:
        loss.register_forward_pre_hook(partial(_follow, trainer.model))

    class KeepLosses(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            restore(outside)

        def on_save(self, args: Any, state: Any, *_: object, **__: object) -> None:
            whole, folder = (
                gather_state(outside.state_dict()),
                Path(args.output_dir, f"checkpoint-{state.global_step}"),
            )
            if whole and args.should_save and folder.exists():
                torch.save(whole, folder / FILE)

    trainer.add_callback(KeepLosses())


def restore(losses: nn.Module) -> None:
    """From the checkpoint that the running Trainer has resumed from, if any."""
    running = running_trainer()
    if running is None or not running.checkpoint:
        return
    file = Path(running.checkpoint, FILE)
    if file.exists():
        losses.load_state_dict(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
    elif losses.state_dict():
        warnings.warn(
            f"{file} does not exist, so the loss's queue and parameters start afresh.", stacklevel=2
        )


def _follow(model: nn.Module, loss: nn.Module, _: object) -> None:
    if loss.training != model.training:
        loss.train(model.training)
