"""The base class of our losses and miners: validates a call, synchronises state, and runs the pipeline."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.autograd import Number, needs_grad
from ..base.checks import read_temperature
from ..base.settings import without_tensor_values
from ..base.tensors import without_autocast
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..comm.module import WHICH_MODULE, GroupModule
from ..errors import WholeBatchWarning
from .batch_info import BatchInfo, exchange_batch_info
from .call import Call
from .likely_mistakes import require_equal_loss_scales
from .objective import CHECKS_LABELS, FIRST_TRAINING_CALL, Route
from .state_sync import StateVersion, has_state, refuse_partitioned_parameters, state_version, sync_state
from .step import run_call
from .trainer import require_prepared_trainer

NEEDS_SYNC = "the module's state may have changed"
COMPARES_SCALES = "backward is to compare the ranks' factors on the loss"


class DistributedModule(GroupModule):
    """A subclass's `forward` builds a Call inside `_checking_arguments`, and passes it to `_run`."""

    check_labels = True
    _called = False
    _synced_version: StateVersion | None = None  # when the ranks last synchronised their state
    _has_trained = False  # whether the checks of the first training call have passed
    _has_compared_scales = False  # the same for the check in its backward
    _compared_tensors: frozenset[str] = frozenset()  # the names of the settings whose values were compared
    stats: Mapping[str, Tensor] = MappingProxyType({})  # of the last call, if the loss keeps any

    def __init__(self, group: ProcessGroup | None = None, timeout: float | None = None) -> None:
        super().__init__(group, timeout)
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        unchecked = dict.fromkeys(("_called", "_has_trained", "_has_compared_scales"), False)
        return super().__getstate__() | unchecked | {"_synced_version": None}

    def extra_repr(self) -> str:
        options = "".join(f"{name}={value!r}, " for name, value in self._options().items())
        routes = (f"{name}: {route.method.value}" for name, route in self._routes())
        return f"{options}evaluation=[{', '.join(dict.fromkeys(routes))}]"

    def _options(self) -> dict[str, object]:
        """The options that `repr` shows, and that must be equal on all ranks."""
        return {}

    def _routes(self) -> list[tuple[str, Route]]:
        """Each term's name and route, in a call with labels and no indices_tuple."""
        raise NotImplementedError

    def _check_options(self) -> None:
        """For constructors: raises now if no route serves the options."""
        self._routes()

    @contextmanager
    def _checking_arguments(self, first: object, *labels: object) -> Iterator[Communicator]:
        """The body validates this rank's arguments. If it raises on any rank, all ranks raise that error.

        `first` is the first argument, which decides the device. Validating float `labels` syncs that.
        """
        comm = self._communicator(first)
        if any(isinstance(each, Tensor) and each.is_floating_point() for each in labels):
            comm.wait_for_device()
        try:
            require_prepared_trainer(self)
            if not self._called:
                refuse_partitioned_parameters(self)
            yield comm
        except Exception:
            with comm, handshake(comm):  # pairs with the first handshake of the other ranks' `_run`
                raise

    def _run(self, comm: Communicator, call: Call) -> Any:
        # Tensors that a loss or a queue keeps must stay usable in training.
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self._run(comm, call)
        if comm.is_padding_only:
            call.inputs.drop_rows()
        with comm, without_autocast(comm.device):
            info = self._handshake(comm, call)
            step = run_call(comm, call, info)
        if not self._called:
            self._called = True
        if step.was_checked:
            self._has_trained = True
        if info.flags.get(COMPARES_SCALES) and needs_grad(step.result):
            step.result.register_hook(partial(self._compare_scales, comm))
        if step.stats or self.stats:
            self.stats = step.stats
        for message in step.warnings:
            self._warn_once(message)
        return step.result

    def _handshake(self, comm: Communicator, call: Call) -> BatchInfo:
        """Checks that all ranks make the same call, and synchronises their state if it may have changed."""
        must_match = self._options() | {"mode": "train()" if self.training else "eval()"}
        trains = self.training and call.trains
        flags = {FIRST_TRAINING_CALL: trains and not self._has_trained}
        if comm.size == 1:
            return exchange_batch_info(comm, call, must_match, flags)
        flags[CHECKS_LABELS] = flags[FIRST_TRAINING_CALL] and self._checks_labels()
        flags[COMPARES_SCALES] = trains and not (self._has_compared_scales or call.allows_unequal_loss_scales)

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

    def _checks_labels(self) -> bool:
        """A wrapped queue or miner may turn the check off too."""
        return all(part.check_labels for part in self.modules() if isinstance(part, DistributedModule))

    @torch.compiler.disable
    def _compare_scales(self, comm: Communicator, upstream: Tensor) -> None:
        require_equal_loss_scales(comm, upstream)
        self._has_compared_scales = True

    def _checked_temperature(self, temperature: object) -> Number:
        """Validates a temperature. Only the module's first call syncs the device to read it."""
        return read_temperature(temperature, may_wait=not self._called)

    def _sync_state(self, comm: Communicator, settings: Mapping[str, Tensor]) -> None:
        self._synced_version = sync_state(comm, self, settings)

    def _warn_once(self, message: str | None, category: type[Warning] = UserWarning) -> None:
        if message is not None and message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, category, stacklevel=2)
