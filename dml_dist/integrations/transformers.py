"""Hugging Face's Trainer."""

from functools import partial, wraps
from typing import Any

from torch import nn

from ..base.hooks import keep_out_of_copies
from ..base.interpreter import running_trainer
from ..pipeline.under_trainer import PREPARED
from .checkpoints import load_losses, save_losses
from .datasets import draw_from_one_dataset_per_step
from .evaluation import leave_padding_out_of_eval_loss
from .optimizer import require_trained, serve_sharded_heads, train_parameters
from .stats_log import StatsLog, log_stats

__all__ = ["prepare"]


def prepare(trainer: Any, *losses: nn.Module) -> None:
    """Make `trainer` treat `losses` as what they are: global means, with a mode and a state of their own.

    It then scales them only for gradient accumulation, and trains their parameters. They are in eval mode
    when its model is, and see no padded rows there. Its checkpoints hold their queues and parameters, and its
    logs have their `.stats`. Call this on every rank, before `train`; a further call adds more losses. A loss
    of your own on `all_gather` needs `prepare(trainer)` too.

    Collectives: those of `gather_state` whenever the Trainer saves a sharded loss.
    """
    prepared = prepared_losses(trainer)
    inside = set(trainer.model.modules())
    for loss in losses:
        if loss not in inside and loss not in prepared.given:
            prepared.given.append(loss.to(trainer.args.device))
            keep_out_of_copies(loss.register_forward_pre_hook(partial(_follow_mode, trainer.model)))
    prepared.update()


class PreparedLosses:
    """The losses of one Trainer that lie outside its model."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.given = nn.ModuleList()  # to `prepare`
        self.found: list[nn.Module] = []  # in the trainer's sentence-transformers `Loss` modules
        self.all = nn.ModuleList()  # in the order that numbers them in a checkpoint
        self.stats = StatsLog()

    def update(self) -> None:
        """Call this after adding to `given` or `found`."""
        covered = set(self.given.modules())
        del self.all[:]
        self.all.extend(dict.fromkeys([*self.given, *(loss for loss in self.found if loss not in covered)]))
        self.stats.watch([*self.trainer.model.modules(), *self.all.modules()])

    def restore(self) -> None:
        """From the checkpoint that the running Trainer has resumed from, if any."""
        running = running_trainer()
        if running is not None and running.checkpoint:
            load_losses(self.all, running.checkpoint)


def prepared_losses(trainer: Any) -> PreparedLosses:
    """The first call adapts `trainer`."""
    if not hasattr(trainer, PREPARED):
        prepared = PreparedLosses(trainer)
        _scale_for_accumulation_alone(trainer)
        _keep_in_checkpoints(trainer, prepared)
        train_parameters(trainer, prepared.given)
        serve_sharded_heads(trainer, prepared.all)
        leave_padding_out_of_eval_loss(trainer)
        log_stats(trainer, prepared.stats)
        if hasattr(trainer, "get_multi_dataset_batch_sampler"):
            draw_from_one_dataset_per_step(trainer)
        setattr(trainer, PREPARED, prepared)
    return getattr(trainer, PREPARED)


def _keep_in_checkpoints(trainer: Any, losses: PreparedLosses) -> None:
    from transformers import TrainerCallback

    save_model = trainer.save_model

    # A checkpoint that is made on SIGTERM calls no `on_save`.
    @wraps(save_model)
    def save_with_losses(output_dir: str | None = None, _internal_call: bool = False) -> None:
        save_model(output_dir, _internal_call=_internal_call)
        is_checkpoint = _internal_call and output_dir is not None
        if is_checkpoint:
            save_losses(losses.all, str(output_dir), trainer.args.should_save)

    class FollowTheModel(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            require_trained(trainer, losses.given)
            losses.restore()

        def on_step_end(self, *_: object, **__: object) -> None:
            losses.all.zero_grad()  # the Trainer clears only the model's

        def on_train_end(self, args: Any, state: Any, *_: object, **__: object) -> None:
            if args.load_best_model_at_end and state.best_model_checkpoint is not None:
                load_losses(losses.all, state.best_model_checkpoint)

    trainer.save_model = save_with_losses
    trainer.add_callback(FollowTheModel())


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

    if undivided is not None:
        trainer.compute_loss_func = divided


def _follow_mode(model: nn.Module, loss: nn.Module, _: object) -> None:
    if loss.training != model.training:
        loss.train(model.training)
