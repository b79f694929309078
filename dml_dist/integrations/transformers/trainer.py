"""`prepare`: adapts a Hugging Face Trainer to losses that span ranks."""

from functools import partial
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ...base.modules import keep_out_of_copies
from ...caching.parallel import SHARDING
from ...errors import UnsupportedError
from ...pipeline.trainer import PREPARED
from ...queues.storage import QueueStorage
from .checkpoints import keep_in_checkpoints, load_losses
from .evaluation import leave_padding_out_of_eval_loss
from .multi_dataset import draw_from_one_dataset_per_step
from .optimizer import require_trained, serve_sharded_heads, train_parameters
from .separate_optimizer import train_separately
from .stats_log import StatsLog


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
        self.given = nn.ModuleList()  # passed to `prepare`
        self.found: list[nn.Module] = []  # in the trainer's sentence-transformers `Loss` modules
        self.all = nn.ModuleList()  # in the order that numbers them in a checkpoint
        self.stats = StatsLog(trainer)
        self._covered: WeakSet[nn.Module] = WeakSet()

    def update(self) -> None:
        """Call this after adding to `given` or `found`."""
        covered = set(self.given.modules())
        del self.all[:]
        self.all.extend(dict.fromkeys([*self.given, *(loss for loss in self.found if loss not in covered)]))
        self.stats.watch([*self.trainer.model.modules(), *self.all.modules()])

    def covers(self, loss: nn.Module) -> bool:
        """Whether the Trainer trains and saves all of the loss's state, if it has any."""
        if loss not in self._covered:
            known = {id(part) for owner in (self.trainer.model, self.all) for part in _state_of(owner)}
            if not known.issuperset(map(id, _state_of(loss))):
                return False
            self._covered.add(loss)
        return True


def _state_of(module: nn.Module) -> list[object]:
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    return [*trained, *(part for part in module.modules() if isinstance(part, QueueStorage))]


def prepared_losses(trainer: Any) -> PreparedLosses:
    """The first call adapts `trainer`."""
    if not hasattr(trainer, PREPARED):
        prepared = PreparedLosses(trainer)
        _scale_for_accumulation_alone(trainer)
        _add_callback(trainer, prepared)
        keep_in_checkpoints(trainer, prepared.all)
        if _partitions_its_optimizer(trainer):
            train_separately(trainer, prepared.all)
        else:
            train_parameters(trainer, prepared.given)
            serve_sharded_heads(trainer, prepared.all)
        leave_padding_out_of_eval_loss(trainer)
        if hasattr(trainer, "get_multi_dataset_batch_sampler"):
            draw_from_one_dataset_per_step(trainer)
        setattr(trainer, PREPARED, prepared)
    return getattr(trainer, PREPARED)


def _partitions_its_optimizer(trainer: Any) -> bool:
    return trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled


def _refuse_sharded_queue_in_model(trainer: Any) -> None:
    is_inside = any(isinstance(part, QueueStorage) and part.is_sharded for part in trainer.model.modules())
    if is_inside and trainer.args.world_size > 1 and trainer.args.save_strategy != "no":
        raise UnsupportedError(
            "the model holds a sharded queue, of which the Trainer would save one rank's part. Keep the loss "
            "outside the model, and pass it to prepare(trainer, loss_fn)."
        )


def _add_callback(trainer: Any, losses: PreparedLosses) -> None:
    from transformers import TrainerCallback

    class FollowTheModel(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            if not _partitions_its_optimizer(trainer):
                require_trained(trainer, losses.given)
            _refuse_sharded_queue_in_model(trainer)
            _require_gradient_reduction(trainer)

        def on_substep_end(self, *_: object, **__: object) -> None:
            losses.stats.note(training=True)

        def on_step_end(self, *_: object, **__: object) -> None:
            losses.stats.note(training=True)
            losses.all.zero_grad()  # the Trainer clears only the model's

        def on_prediction_step(self, *_: object, **__: object) -> None:
            losses.stats.note(training=False)

        def on_train_end(self, args: Any, state: Any, *_: object, **__: object) -> None:
            if args.load_best_model_at_end and state.best_model_checkpoint is not None:
                load_losses(losses.all, state.best_model_checkpoint)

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


def _require_gradient_reduction(trainer: Any) -> None:
    expects_ddp = trainer.args.world_size > 1 and trainer.accelerator.distributed_type.startswith("MULTI_")
    if expects_ddp and trains_unreduced(trainer.model_wrapped):
        raise UnsupportedError(
            "the Trainer has not wrapped the model in DDP, so each rank would train on its own. That happens "
            "after trainer.evaluate() or predict() before train(): set eval_on_start=True instead."
        )


def trains_unreduced(model: nn.Module) -> bool:
    """Whether it has weights to train, and no part of it is under DDP, FSDP or tensor parallelism."""
    if any(isinstance(part, (DistributedDataParallel, *SHARDING)) for part in model.modules()):
        return False
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return bool(trained) and not any(isinstance(weight, DTensor) for weight in trained)
