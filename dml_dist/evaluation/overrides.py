"""Standing other values in for a module's attributes during one call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

Attributes = dict[tuple[nn.Module, str], Tensor]
_UNSET = object()


@contextmanager
def overriding(values: Mapping[tuple[nn.Module, str], object]) -> Iterator[None]:
    """An instance's __dict__ is looked at before its parameters, so these stay registered and untouched."""
    before = {(module, name): vars(module).get(name, _UNSET) for module, name in values}
    try:
        for (module, name), value in values.items():
            vars(module)[name] = value
        yield
    finally:
        for (module, name), value in before.items():
            if value is _UNSET:
                del vars(module)[name]
            else:
                vars(module)[name] = value


def learnables(loss: nn.Module, attributes_too: bool) -> Attributes:
    """The parameters of `loss`, and optionally plain attributes that carry a gradient (`t = log_t.exp()`)."""
    found: Attributes = {}
    for path in dict(loss.named_parameters(remove_duplicate=False)):
        owner, _, name = path.rpartition(".")
        module = loss.get_submodule(owner)
        value = getattr(module, name)  # it may be overridden
        if isinstance(value, Tensor) and value.is_floating_point():
            found[module, name] = value
    for name, value in vars(loss).items() if attributes_too else ():
        if isinstance(value, Tensor) and value.requires_grad:
            found[loss, name] = value
    return found


def mapped(attributes: Attributes, function: Callable[[Tensor], Tensor]) -> Attributes:
    return {key: function(value) for key, value in attributes.items()}
