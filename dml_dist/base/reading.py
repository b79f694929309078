"""Reading from a GPU, which makes the host wait."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Reading:
    """A scalar that the host will need. If something else is read first, one wait serves both."""

    def __init__(self, scalar: Callable[[], Tensor]) -> None:
        self._scalar = scalar
        self._value: Any = None

    def value(self) -> float:
        if self._value is None:
            self._value = self._scalar().tolist()
        return self._value

    def along_with(self, other: Tensor) -> float:
        """The value of the scalar `other`."""
        if self._value is not None:
            return other.item()
        self._value, found = torch.stack([self._scalar(), other]).tolist()
        return found
