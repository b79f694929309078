"""Temporarily overrides a module's attributes, including its parameters and buffers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

Attributes = Mapping[Any, Any]  # by (module, name)
_UNSET = object()


class _Shadowed(dict[str, Any]):
    """A module's parameters or buffers, hiding `names` so that nn.Module lets anything be assigned."""

    def __init__(self, registered: Mapping[str, Any], names: set[str]) -> None:
        super().__init__(registered)
        self.names = names

    def __contains__(self, name: object) -> bool:
        return name not in self.names and super().__contains__(name)


def uses_method(module: nn.Module, method: Callable[..., object]) -> bool:
    """Whether the module's method of that name is `method`: neither overridden nor replaced."""
    return getattr(getattr(module, method.__name__), "__func__", None) is method


@contextmanager
def override_attributes(values: Attributes) -> Iterator[None]:
    """Sets attributes in the instances' __dict__, and restores them afterwards, even if the body assigns
    them.
    """
    changes: dict[tuple[nn.Module, str], Any] = {}
    for (module, name), value in values.items():
        if isinstance(value, Tensor) and getattr(module, name) is value:
            continue
        changes[module, name] = value
        for registry in ("_parameters", "_buffers"):
            if name in vars(module)[registry].keys():  # noqa: SIM118  it may be shadowed already
                known = changes.get((module, registry), vars(module)[registry])
                shadowed = _Shadowed(known, {name, *getattr(known, "names", ())})
                if registry == "_parameters" and isinstance(value, Tensor):
                    shadowed[name] = value
                changes[module, registry] = shadowed
    before = {(module, name): vars(module).get(name, _UNSET) for module, name in changes}
    try:
        for (module, name), value in changes.items():
            vars(module)[name] = value
        yield
    finally:
        for (module, name), value in before.items():
            if value is _UNSET:
                vars(module).pop(name, None)
            else:
                vars(module)[name] = value
