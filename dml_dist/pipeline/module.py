"""What all our modules share: their ranks, starting out equal on all of them, and one call."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.autograd import Number, without_autocast
from ..base.checks import read_temperature
from ..base.padding import is_padding_only
from ..base.settings import without_tensor_values
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..comm.module import GroupModule
from ..errors import WholeBatchWarning
from .batch import FIRST_TRAINING_CALL
from .batch_info import BatchInfo, exchange_batch_info
from .call import Call, Term
from .state_sync import StateVersion, has_state, state_version, sync_state
from .step import run_call
from .trainer import require_prepared_trainer

NEEDS_SYNC = "the module's state may have changed"
WHICH_MODULE = "the module's first call (do the ranks call different modules?), counted in collectives"


class DistributedModule(GroupModule):
    """The base of our losses and wrappers.

    A subclass's `forward` makes a Call inside `_checking_arguments`, and passes it to `_run`.
    """

    _called = False  # some checks wait for the device, and so are made on the first call alone
    _synced_version: StateVersion | None = None  # its state when the ranks last compared it
    _has_trained = False
    _compared_tensors: frozenset[str] = frozenset()  # the names of the settings whose values were compared
    stats: Mapping[str, Tensor] = MappingProxyType({})  # of the last call, if the loss keeps any

    def __init__(self, group: ProcessGroup | None = None, timeout: float | None = None) -> None:
        super().__init__(group, timeout)
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        unchecked = {"_synced_version": None, "_called": False, "_has_trained": False}
        return super().__getstate__() | unchecked

    def extra_repr(self) -> str:
        options = "".join(f"{name}={value!r}, " for name, value in self._options().items())
        objectives = (term.objective for term in self._terms())
        routes = dict.fromkeys(f"{each.name}: {each.route.method.value}" for each in objectives)
        return f"{options}evaluation=[{', '.join(routes)}]"

    def _options(self) -> dict[str, object]:
        """What `repr` shows, and the ranks must agree on."""
        return {}

    def _terms(self) -> list[Term]:
        """For `repr`: those of a plain call, with labels and without an indices_tuple."""
        raise NotImplementedError

    @contextmanager
    def _checking_arguments(self, first: object, *labels: object) -> Iterator[Communicator]:
        """The body checks this rank's arguments. If it raises on any rank, all raise the same error.

        `first` is the first argument, whose device is the call's. Float `labels` are read by the host.
        """
        comm = self._channel(first)
        if any(isinstance(each, Tensor) and each.is_floating_point() for each in labels):
            comm.wait_for_device()
        try:
            require_prepared_trainer(self)
            yield comm
        except Exception:
            with comm, handshake(comm):  # it meets the first header of the other ranks' `_run`
                raise

    def _run(self, comm: Communicator, call: Call) -> Any:
        if torch.is_inference_mode_enabled():  # what a loss or a queue keeps must be fit for training
            with torch.inference_mode(False), torch.no_grad():
                return self._run(comm, call)
        if is_padding_only():
            call.inputs.drop_rows()
        is_first = not self._called
        with comm, without_autocast(comm.device):
            info = self._handshake(comm, call)
            step = run_call(comm, call, info, is_first)
        if is_first:
            self._called = True
        if step.checked_labels:
            self._has_trained = True
        if step.stats or self.stats:
            self.stats = step.stats or {}
        for message in (call.warning, *step.warnings_to_give):
            self._warn_once(message)
        return step.result

    def _handshake(self, comm: Communicator, call: Call) -> BatchInfo:
        """Check that all ranks make the same call, and bring their states into line."""
        must_match = self._options() | {"mode": "train()" if self.training else "eval()"}
        flags = {FIRST_TRAINING_CALL: self.training and call.inputs.needs_grad and not self._has_trained}
        if comm.size == 1:
            return exchange_batch_info(comm, call, must_match, flags)

        settings = call.settings()
        tensors = {name: value for name, value in settings.items() if isinstance(value, Tensor)}
        version = state_version(self)
        must_match |= without_tensor_values(settings)
        if tensors or has_state(version):
            must_match[WHICH_MODULE] = comm.connection.first_calls.get(self, "this call")
        flags[NEEDS_SYNC] = self._synced_version != version or not tensors.keys() <= self._compared_tensors
        info = exchange_batch_info(comm, call, must_match, flags)
        comm.connection.first_calls.setdefault(self, comm.connection.collectives)
        if info.flags[NEEDS_SYNC]:
            comm.wait_for_device()
            self._sync_state(comm, tensors)
            self._compared_tensors = self._compared_tensors.union(tensors)
        for objective in call.objectives:
            self._warn_once(objective.route.warning, WholeBatchWarning)
        return info

    def _checked_temperature(self, temperature: object) -> Number:
        """For a module that owns a temperature. Only its first call waits for a GPU to look at it."""
        return read_temperature(temperature, may_wait=not self._called)

    def _sync_state(self, comm: Communicator, settings: Mapping[str, Tensor]) -> None:
        self._synced_version = sync_state(comm, self, settings)

    def _warn_once(self, message: str | None, category: type[Warning] = UserWarning) -> None:
        if message is not None and message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, category, stacklevel=2)
