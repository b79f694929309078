"""Refusing what Hugging Face's Trainer would get wrong without a word."""

from ..base.autograd import needs_grad
from ..base.interpreter import RunningTrainer, running_trainer
from ..comm import wrappers
from ..errors import UnsupportedError
from .call import Call, Timing

PREPARED = "_dml_dist_losses"  # an attribute of a Trainer that has been prepared
REMEDY = "Call dml_dist.integrations.transformers.prepare(trainer, loss_fn) before training."


def check_trainer(call: Call, is_first: bool) -> None:
    running = running_trainer()
    if running is None:
        return
    _check_scaling(running)
    _check_queue_state(running, call, is_first)
    if "training_step" in running.methods and any(map(needs_grad, call.inputs.rows.values())):
        _check_accumulation(running)
        check_wrapping(running)


def _check_queue_state(running: RunningTrainer, call: Call, is_first: bool) -> None:
    queues = [write.ring for write in call.writes if write.timing is not Timing.UNCONDITIONALLY]
    for queue in queues:
        if running.is_evaluating and queue.store.training:
            raise UnsupportedError(f"the Trainer is evaluating, but the queue is in training mode. {REMEDY}")
        if is_first and running.checkpoint and not queue.filled and not hasattr(running.trainer, PREPARED):
            raise UnsupportedError(
                f"the Trainer has resumed, but the queue was not in its checkpoint. {REMEDY}"
            )


def _check_scaling(running: RunningTrainer) -> None:
    trainer, methods = running
    counted = methods.get("compute_loss", {}).get("num_items_in_batch") is not None
    rescales = (
        trainer.args.average_tokens_across_devices and max(trainer.args.world_size, trainer.args.n_gpu) > 1
    )
    if counted and rescales and (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func):
        raise UnsupportedError(
            "the Trainer would multiply this global loss by the number of ranks, because of "
            f"average_tokens_across_devices. {REMEDY}"
        )


def _check_accumulation(running: RunningTrainer) -> None:
    trainer, methods = running
    is_decided = hasattr(trainer, PREPARED) or getattr(trainer, "loss_is_scaled_for_ga", None) is not None
    if is_decided or trainer.args.gradient_accumulation_steps == 1:
        return
    counted = methods["training_step"].get("num_items_in_batch") is not None
    if trainer.compute_loss_func or (trainer.model_accepts_loss_kwargs and counted):
        raise UnsupportedError(
            f"the Trainer would not divide this loss for gradient accumulation. {REMEDY} If you divide it "
            "yourself, set trainer.loss_is_scaled_for_ga = True instead."
        )


def check_wrapping(running: RunningTrainer) -> None:
    trainer, methods = running
    model = methods["training_step"]["model"]
    expects_ddp = trainer.args.world_size > 1 and trainer.accelerator.distributed_type.startswith("MULTI_")
    if expects_ddp and wrappers.trains_unreduced(model):
        raise UnsupportedError(
            "the Trainer has not wrapped the model in DDP, so each rank would train on its own. That happens "
            "after trainer.evaluate() or predict() before train(): set eval_on_start=True instead."
        )
