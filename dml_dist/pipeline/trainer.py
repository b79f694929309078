"""Refuses to run under a Hugging Face Trainer that `prepare` has not adapted.

Such a Trainer rescales the loss, evaluates with it in training mode, and leaves it out of checkpoints. It
does not identify itself to the loss, so we look for it on the call stack.
"""

import inspect
import sys
from traceback import walk_stack
from typing import Any

from torch import nn

from ..errors import UnsupportedError

PREPARED = "_dml_dist_losses"  # the attribute in which a prepared Trainer keeps its PreparedLosses
TRAINER_METHODS = ("train", "training_step", "evaluation_loop", "prediction_step", "compute_loss")


def running_trainer() -> Any:
    """The Trainer among the callers, or None."""
    if "transformers.trainer" in sys.modules:
        for frame, _ in walk_stack(inspect.currentframe()):
            is_theirs = frame.f_globals.get("__name__") == "transformers.trainer"
            if is_theirs and frame.f_code.co_name in TRAINER_METHODS:
                return frame.f_locals["self"]
    return None


def require_prepared_trainer(loss: nn.Module) -> None:
    trainer = running_trainer()
    if trainer is not None and not (hasattr(trainer, PREPARED) and getattr(trainer, PREPARED).covers(loss)):
        raise UnsupportedError(
            f"the Trainer was not prepared for this {type(loss).__name__}, and would scale, evaluate and "
            "save it wrongly. Call dml_dist.integrations.transformers.prepare(trainer, loss_fn) before "
            "training."
        )
