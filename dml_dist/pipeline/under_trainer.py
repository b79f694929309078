"""Refusing what Hugging Face's Trainer would get wrong without a word."""

from collections.abc import Sequence

from ..base.interpreter import running_trainer
from ..errors import UnsupportedError
from .call import QueueWrite, Timing

REMEDY = "Call dml_dist.integrations.transformers.prepare(trainer, loss_fn) before training."


def check_trainer(writes: Sequence[QueueWrite], is_first: bool) -> None:
    running = running_trainer()
    if running is None:
        return
    trainer, methods = running
    counted = methods.get("compute_loss", {}).get("num_items_in_batch") is not None
    rescales = trainer.args.average_tokens_across_devices and trainer.args.world_size > 1
    if counted and rescales and (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func):
        raise UnsupportedError(
            "the Trainer would multiply this global loss by the number of ranks, because of "
            f"average_tokens_across_devices. {REMEDY}"
        )
    queues = [write.ring for write in writes if write.timing is not Timing.UNCONDITIONALLY]
    for queue in queues:
        if "prediction_step" in methods and queue.store.training:
            raise UnsupportedError(f"the Trainer is evaluating, but the queue is in training mode. {REMEDY}")
        if is_first and running.checkpoint and not queue.filled and not hasattr(trainer, "_dml_dist_losses"):
            raise UnsupportedError(
                f"the Trainer has resumed, but the queue was not in its checkpoint. {REMEDY}"
            )
