"""Refusing a user's loss function that has side effects.

Such a function runs once for each chunk of rows on each rank. Whatever it updates would be updated several
times in a step, each time from a part of the batch.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import UnsupportedError

MAX_MEMBERS = 256  # searched per container, since a function may refer to a whole dataset

_running_loss: ContextVar[str | None] = ContextVar("running_loss", default=None)


def refuse_inside_a_loss_function(call: str) -> None:
    if (name := _running_loss.get()) is not None:
        raise _refusal(name, f"calls {call}", "Call it before the loss, and pass the result in.")


@contextmanager
def require_stateless(
    name: str, function: object, inputs: Mapping[str, object], compare_values: bool
) -> Iterator[None]:
    """Raise if the body changes one of `inputs` or a tensor that `function` holds, or issues a collective.

    A write through `.data` is found only with `compare_values`, which syncs the device.
    """
    for module in function.modules() if isinstance(function, nn.Module) else ():
        if isinstance(module, _BatchNorm) and module.training:
            remedy = "Apply that layer in the model, as a SyncBatchNorm, before the loss."
            raise _refusal(name, f"holds a {type(module).__name__} in training mode", remedy)

    def tensors() -> dict[str, Tensor]:
        given = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
        return given | dict(_tensors_in("function", function, depth=3))

    held = tensors()  # keeping them alive keeps their ids unique
    before = {key: _fingerprint(tensor, compare_values) for key, tensor in held.items()}
    token = _running_loss.set(name)
    try:
        yield
    except RuntimeError as error:
        if "a leaf Variable that requires grad" not in str(error):
            raise
        raise _refusal(
            name, "changes an input in place", "Use an operation that returns a new tensor."
        ) from error
    finally:
        _running_loss.reset(token)
    for key, tensor in tensors().items():
        if key in before and before[key] != _fingerprint(tensor, compare_values):
            remedy = (
                "Update state, such as a running mean, once after the loss, from the global batch. "
                "To transform an input, use an operation that returns a new tensor."
            )
            raise _refusal(name, f"changes {key}", remedy)


def _refusal(name: str, what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        f"the function of {name} {what}, but it runs once for each chunk of rows on each rank. {remedy}"
    )


def _fingerprint(tensor: Tensor, with_values: bool) -> tuple[object, ...]:
    version = None if tensor.is_inference() else tensor._version
    return id(tensor), version, repr(tensor.detach().sum().item()) if with_values else None


def _tensors_in(name: str, value: object, depth: int) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a module, a closure or a container, with a name for each."""
    if isinstance(value, Tensor):
        if not nn.parameter.is_lazy(value):
            yield name, value
    elif isinstance(value, nn.Module):
        for path, module in value.named_modules(prefix=name):
            # torch's own layers keep only derived values in attributes, as weight_norm does.
            attributes = {} if type(module).__module__.startswith("torch.nn.") else vars(module)
            for key, member in (vars(module)["_buffers"] | attributes).items():
                if isinstance(member, Tensor):
                    yield from _tensors_in(f"{path}.{key}", member, depth)
    elif depth > 0:
        for key, member in islice(_members(value).items(), MAX_MEMBERS):
            yield from _tensors_in(f"{name}.{key}", member, depth - 1)


def _members(value: object) -> Mapping[Any, object]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value[:MAX_MEMBERS]))
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if inspect.ismethod(value):
        return {"self": value.__self__, **_members(value.__func__)}
    if inspect.isfunction(value):
        function = inspect.unwrap(value)
        with suppress(TypeError, ValueError):  # a built-in, or a closure with an unassigned variable
            variables = inspect.getclosurevars(function)
            return {**variables.nonlocals, **variables.globals}
    return {} if isinstance(value, ModuleType | type) else getattr(value, "__dict__", {})
