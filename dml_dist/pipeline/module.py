"""What all our modules share: their ranks, starting out equal on all of them, and one call."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from ..comm.channel import Channel, check_timeout
from ..comm.groups import Group, restore_group, save_group
from ..errors import WholeBatchWarning
from .call import is_read_on_host, read_and_agree, run
from .inputs import Inputs, Term
from .settling import Marks, marks_of, settle

Reader = Callable[..., tuple[Inputs, list[Term]]]


class DistributedModule(nn.Module):
    """Holds no connection: the process group is looked up at each call."""

    _called = False  # some checks wait for the device, and so are made on the first call alone
    _settled: Marks | None = None  # its state when the ranks last compared it

    def __init__(self, group: ProcessGroup | None, timeout: float | None) -> None:
        super().__init__()
        check_timeout(timeout)
        self.group: Group = group
        self.timeout = timeout
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"group": save_group(self.group), "_settled": None, "_called": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"group": restore_group(state["group"])})

    def extra_repr(self) -> str:
        options = "".join(f"{name}={value!r}, " for name, value in self._options().items())
        routes = dict.fromkeys(
            f"{term.objective.name}: {term.objective.route.method}" for term in self._terms()
        )
        return f"{options}evaluation=[{', '.join(routes)}]"

    def _options(self) -> dict[str, object]:
        """What `repr` shows, and the ranks must agree on."""
        raise NotImplementedError

    def _terms(self) -> list[Term]:
        """Those of a plain call: with labels, and without an indices_tuple."""
        raise NotImplementedError

    def _channel(self, like: object, method: str) -> Channel:
        return Channel(type(self).__name__ + method, self.group, self.timeout, like)

    def _call(self, read: Reader, *arguments: Any, method: str = "") -> Any:
        if torch.is_inference_mode_enabled():  # what a loss or a queue keeps must be fit for training
            with torch.inference_mode(False), torch.no_grad():
                return self._call(read, *arguments, method=method)
        with self._channel(arguments[0], method) as channel:
            is_first, several = not self._called, channel.size > 1
            if several and any(map(is_read_on_host, arguments)):
                channel.await_device()
            unsettled = several and self._settled != marks_of(self)
            inputs, terms, sizes, unsettled = read_and_agree(
                channel, partial(read, *arguments), self._settings, unsettled, is_first
            )
            if unsettled:
                channel.await_device()
                self._settle(channel)
            for term in terms if several else ():
                self._warn_once(term.objective.route.warning, WholeBatchWarning)
            result = run(channel, inputs, terms, sizes, is_first)
        if is_first:
            self._called = True
        for term in terms:
            self._warn_once(term.objective.advice)
        return result

    def _settings(self) -> dict[str, object]:
        return self._options() | {"mode": "train()" if self.training else "eval()"}

    def _settle(self, channel: Channel) -> None:
        self._settled = settle(channel, self)

    def _warn_once(self, message: str | None, category: type[Warning] = UserWarning) -> None:
        if message is not None and message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, category, stacklevel=2)
