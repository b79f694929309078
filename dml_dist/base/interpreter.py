"""All that searches or changes the interpreter as a whole: its call stack, its heap and torch's global hooks.

Each function stands in for something that torch or transformers has no way to ask. docs/architecture.md gives
the reasons. No other file may do any of this.
"""

import ctypes
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from types import FrameType
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakSet

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

Found = TypeVar("Found", bound=nn.Module)

TRAINER_METHODS = ("train", "training_step", "evaluation_loop", "prediction_step", "compute_loss")


class RunningTrainer(NamedTuple):
    """A Hugging Face Trainer that is among the callers."""

    trainer: Any
    methods: dict[str, dict[str, Any]]  # the local variables of each of its methods that is under way

    @property
    def is_evaluating(self) -> bool:
        return "evaluation_loop" in self.methods or "prediction_step" in self.methods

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


def trainer_that_adopts_a_loss() -> Any:
    """The sentence-transformers trainer whose constructor is moving its loss to the device, if any."""
    for frame in _callers():
        is_theirs = frame.f_globals.get("__name__", "").startswith("sentence_transformers.")
        if is_theirs and frame.f_code.co_name == "prepare_loss":
            return frame.f_locals["self"]
    return None


def in_activation_checkpoint() -> bool:
    """Whether the caller will be run again in backward, or is being run again now."""
    is_in_backward = torch._C._current_graph_task_id() != -1
    if is_in_backward:
        return torch.is_grad_enabled()  # a recomputation builds a graph, and a backward hook does not
    return any(frame.f_code.co_filename == torch.utils.checkpoint.__file__ for frame in _callers())


class LiveModules(Generic[Found]):
    """Every live module of one class that has a submodule. A module does not know its parent."""

    def __init__(
        self, kind: type[Found], on_adopting: Callable[[Found, nn.Module], None], may_exist: bool
    ) -> None:
        """`on_adopting` is called as one gets a submodule. If some `may_exist`, the heap is searched once."""
        earlier = gc.get_objects() if may_exist else []
        self.known = WeakSet(each for each in earlier if issubclass(type(each), kind))

        def note(parent: nn.Module, _: str, child: nn.Module | None) -> None:
            if isinstance(parent, kind):
                self.known.add(parent)
                if child is not None:
                    on_adopting(parent, child)

        register_module_module_registration_hook(note)

    def any(self, condition: Callable[[Found], bool]) -> bool:
        if not any(map(condition, self.known)):
            return False
        gc.collect()  # the match may be garbage
        return any(map(condition, self.known))


def never_free(*objects: object) -> None:
    """Keep `objects` alive even while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


@cache
def around_every_optimizer_step(hook: Callable[..., None]) -> None:
    """From now on, call `hook(optimizer, args, kwargs)` before and after each step."""
    register_optimizer_step_pre_hook(hook)
    register_optimizer_step_post_hook(hook)


@cache
def after_every_new_param_group(hook: Callable[[torch.optim.Optimizer], None]) -> None:
    """From now on, call `hook(optimizer)` as an optimizer gets parameters. torch has no hook for that."""
    add_param_group = torch.optim.Optimizer.add_param_group

    @wraps(add_param_group)
    def add_and_call_hook(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        hook(self)

    torch.optim.Optimizer.add_param_group = add_and_call_hook  # type: ignore[method-assign]


def live_optimizers() -> list[torch.optim.Optimizer]:
    """A parameter does not know its optimizer. This searches the whole heap."""
    return [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]


def full_state_options() -> Any:
    """The options of the caller `get_state_dict`, if it wants whole tensors. It gathers only torch's own."""
    for frame in _callers():
        is_of_torch = frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
        if is_of_torch and frame.f_code.co_name in ("_get_model_state_dict", "_get_optim_state_dict"):
            return frame.f_locals["info"] if frame.f_locals["info"].full_state_dict else None
    return None


def before_every_module_call(hook: Callable[[nn.Module, object], None]) -> RemovableHandle:
    """Within the returned context, call `hook(module, args)`. A plain function does not list its modules."""
    return register_module_forward_pre_hook(hook)


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
