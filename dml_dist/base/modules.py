"""Inspecting a user's modules, and changing them in ways that do not last or end up in their pickles."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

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


def submodules(module: nn.Module) -> list[nn.Module]:
    """Like `module.modules()`, but breadth first, with repeats, and fast enough to run in every call."""
    found = [module]
    for parent in found:
        found += [child for child in vars(parent)["_modules"].values() if child is not None]
    return found


@contextmanager
def override_attributes(values: Attributes) -> Iterator[None]:
    """Sets attributes, even parameters and buffers, for the body only. The body may assign them too."""
    changes: dict[tuple[nn.Module, str], Any] = {}
    for (module, name), value in values.items():
        if isinstance(value, Tensor) and getattr(module, name) is value:
            continue
        changes[module, name] = value
        for registry in ("_parameters", "_buffers"):
            if name in vars(module).get(registry, {}).keys():  # noqa: SIM118  it may be shadowed already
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


def keep_out_of_copies(handle: RemovableHandle) -> None:
    """Pickles and deep copies of the module will lack this hook, so they name none of our functions."""
    hooks: Any = handle.hooks_dict_ref()
    left_out = vars(hooks).setdefault("left_out", set())
    left_out.add(handle.id)
    hooks.__reduce_ex__ = lambda _: (
        OrderedDict,
        ([item for item in hooks.items() if item[0] not in left_out],),
    )
