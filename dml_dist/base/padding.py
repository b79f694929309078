"""Marking a rank whose whole batch is padding.

Most encoders cannot run on an empty batch. Such a rank embeds one padded row instead, which the losses and
collectives then leave out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_padding_only = ContextVar("padding_only", default=False)


def is_padding_only() -> bool:
    return _padding_only.get()


@contextmanager
def padding_only() -> Iterator[None]:
    token = _padding_only.set(True)
    try:
        yield
    finally:
        _padding_only.reset(token)
