"""An optimizer for the losses' parameters under DeepSpeed and FSDP, whose own take only the model's."""

from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...sharding.gather import gather_state
from ...sharding.state_tensor import group_of, is_shard
from .optimizer import missing_groups

FILE = "dml_dist_optimizer.pt"


class SeparateOptimizer:
    """It is of the kind that the training arguments name, and follows the main optimizer's schedule.

    The losses' gradients are already those of one process, so nothing needs to be reduced.
    """

    def __init__(self, trainer: Any, losses: nn.ModuleList) -> None:
        self.trainer = trainer
        self.losses = losses
        self.loss_scale = 1.0

    @property
    def weights(self) -> list[Tensor]:
        of_model = set(map(id, self.trainer.model.parameters()))
        return [each for each in self.losses.parameters() if each.requires_grad and id(each) not in of_model]

    @cached_property
    def optimizer(self) -> Any:
        trainer, own = self.trainer, set(map(id, self.weights))
        kind, options = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(trainer.args)
        options = dict(options)
        groups = options.pop("optimizer_dict", [])  # sentence-transformers' groups, with their learning rates
        groups = [*groups, *missing_groups(trainer, groups, self.losses)]
        groups = [
            group | {"params": [each for each in group["params"] if id(each) in own]} for group in groups
        ]
        optimizer = kind([group for group in groups if group["params"]], **options)
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        return optimizer

    def begin_step(self) -> None:
        """DeepSpeed updates its learning rate and loss scale during backward, so they are read before it."""
        if not self.weights:
            return
        trainer, scaler = self.trainer, self.trainer.accelerator.scaler
        base = trainer.args.learning_rate
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * trainer.optimizer.param_groups[0]["lr"] / base if base else 0
        if trainer.is_deepspeed_enabled:
            self.loss_scale = float(getattr(trainer.model_wrapped.optimizer, "cur_scale", 1))
        elif scaler is not None:
            self.loss_scale = scaler.get_scale()

    def step(self) -> None:
        if self.weights and not self.trainer.accelerator.optimizer_step_was_skipped:
            for weight in self.weights:
                if weight.grad is not None and self.loss_scale != 1:
                    weight.grad /= self.loss_scale
            self.optimizer.step()

    def save(self, folder: str) -> None:
        state = self.optimizer.state_dict()
        if shards := list(filter(is_shard, self.weights)):
            state = gather_state(state, group=group_of(shards[0]))
        if self.trainer.args.should_save:
            torch.save(state, Path(folder, FILE))

    def load(self, folder: str) -> None:
        if Path(folder, FILE).exists():
            self.optimizer.load_state_dict(torch.load(Path(folder, FILE), "cpu", weights_only=True))


def train_separately(trainer: Any, losses: nn.ModuleList) -> None:
    from transformers import TrainerCallback

    separate, create_optimizer = SeparateOptimizer(trainer, losses), trainer.create_optimizer
    save, load = trainer._save_optimizer_and_scheduler, trainer._load_optimizer_and_scheduler

    @wraps(create_optimizer)
    def create_optimizer_without_losses(*args: Any, **kwargs: Any) -> Any:
        is_new, own = trainer.optimizer is None, set(map(id, separate.weights))
        optimizer = create_optimizer(*args, **kwargs)
        if is_new:
            vars(separate).pop("optimizer", None)
            for group in optimizer.param_groups:  # sentence-transformers puts the loss's parameters there
                group["params"] = [weight for weight in group["params"] if id(weight) not in own]
        return optimizer

    def save_both(output_dir: str) -> None:
        save(output_dir)
        if separate.weights:
            separate.save(output_dir)

    def load_both(checkpoint: str | None) -> None:
        load(checkpoint)
        if checkpoint is not None and separate.weights:
            separate.load(checkpoint)

    class StepTheLosses(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            separate.begin_step()

        def on_optimizer_step(self, *_: object, **__: object) -> None:
            separate.step()

    trainer.create_optimizer = create_optimizer_without_losses
    trainer._save_optimizer_and_scheduler, trainer._load_optimizer_and_scheduler = save_both, load_both
    trainer.add_callback(StepTheLosses())
