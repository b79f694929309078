"""All that searches or changes the interpreter as a whole: its call stack, its heap and torch's global hooks.

Each function stands in for something that torch or transformers has no way to ask. docs/architecture.md gives
the reasons. No other file may do any of this.
"""

import ctypes
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

Found = TypeVar("Found")

TRAINER_METHODS = ("train", "training_step", "prediction_step", "compute_loss")


class RunningTrainer(NamedTuple):
    """A Hugging Face Trainer that is among the callers."""

    trainer: Any
    methods: dict[str, dict[str, Any]]  # the local variables of each of its methods that is under way

    @property
    def checkpoint(self) -> str | None:
        """The checkpoint that this run was resumed from."""
        return self.methods.get("train", {}).get("resume_from_checkpoint")


def running_trainer() -> RunningTrainer | None:
    """The Trainer rescales a loss and never puts it in eval mode, yet tells it nothing of itself."""
    if "transformers.trainer" not in sys.modules:
        return None
    methods: dict[str, dict[str, Any]] = {}
    for frame in _callers():
        name = frame.f_code.co_name
        if name in TRAINER_METHODS and frame.f_globals.get("__name__") == "transformers.trainer":
            methods.setdefault(name, frame.f_locals)
    if not methods:
        return None
    innermost = next(iter(methods.values()))
    return RunningTrainer(innermost["self"], methods)


def in_activation_checkpoint() -> bool:
    """Whether the caller will be run again in backward, or is being run again now."""
    is_in_backward = torch._C._current_graph_task_id() != -1
    if is_in_backward:
        return torch.is_grad_enabled()  # a recomputation builds a graph, and a backward hook does not
    return any(frame.f_code.co_filename == torch.utils.checkpoint.__file__ for frame in _callers())


def any_live_instance(kind: type[Found], condition: Callable[[Found], bool]) -> bool:
    """Whether some reachable object of type `kind` meets `condition`. This searches the whole heap."""

    def is_found() -> bool:
        return any(condition(each) for each in gc.get_objects() if issubclass(type(each), kind))

    # A match may be garbage that has not been collected yet.
    return is_found() and (gc.collect() == 0 or is_found())


def never_free(*objects: object) -> None:
    """Keep `objects` alive even while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


@cache
def before_every_optimizer_step(hook: Callable[..., None]) -> None:
    """From now on, call `hook(optimizer, args, kwargs)`. A parameter does not know its optimizer."""
    register_optimizer_step_pre_hook(hook)


def before_every_module_call(hook: Callable[[nn.Module, object], None]) -> RemovableHandle:
    """Within the returned context, call `hook(module, args)`. A plain function does not list its modules."""
    return register_module_forward_pre_hook(hook)


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
