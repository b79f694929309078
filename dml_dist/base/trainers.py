"""Noticing Hugging Face's Trainer, which rescales a loss and neither saves it nor puts it in eval mode."""

import inspect
import sys
from typing import Any, NamedTuple


class Running(NamedTuple):
    """The Trainer that this was called from, and the local variables of its methods under way, by name."""

    trainer: Any
    methods: dict[str, dict[str, Any]]

    @property
    def checkpoint(self) -> str | None:
        """The one that this run was resumed from."""
        return self.methods.get("train", {}).get("resume_from_checkpoint")


def running_trainer() -> Running | None:
    """The Trainer tells a loss nothing of itself, so it is looked for among the callers."""
    if "transformers.trainer" not in sys.modules:
        return None
    frame, methods = inspect.currentframe(), dict[str, dict[str, Any]]()
    while frame is not None:
        name = frame.f_code.co_name
        if frame.f_globals.get("__name__") == "transformers.trainer" and name in _TELLING:
            methods.setdefault(name, frame.f_locals)
        frame = frame.f_back
    return Running(next(iter(methods.values()))["self"], methods) if methods else None


_TELLING = ("train", "training_step", "prediction_step", "compute_loss")
