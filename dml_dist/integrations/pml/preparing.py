"""`prepare`: checks a project's parts, and adapts each one."""

import inspect
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from ...comm.communicator import Communicator
from ...comm.groups import find_group, warn_if_launched_without_a_group
from ...comm.handshake import handshake
from ...errors import InputTypeError, UnsupportedError
from .hooks import adapt_hooks
from .tester import adapt_tester
from .trainer import adapt_trainer, check_trainer, save_queue_positions

HOOKS = ("end_of_iteration_hook", "end_of_epoch_hook", "end_of_testing_hook")

_prepared: WeakSet[object] = WeakSet()


def prepare(*parts: object) -> None:
    """Changes pml trainers, testers and HookContainers in place, so that all ranks run them together.

    Build them as for one process: the trainer's `batch_size` is the global one. The weights, metrics and
    files are those of that process, from rank 0's weights and generators. Call this on every rank, before you
    load a checkpoint. Without a process group it does nothing.

    Collectives: one handshake, and a broadcast for each weight and buffer. A training step then takes four
    handshakes, two broadcasts, two gathers and one all-reduce, and two more collectives for each BatchNorm
    layer on a GPU.
    """
    from pytorch_metric_learning.testers import BaseTester
    from pytorch_metric_learning.trainers import BaseTrainer
    from pytorch_metric_learning.utils.logging_presets import EmptyContainer, HookContainer

    if find_group(None) is None:
        warn_if_launched_without_a_group()
        return
    adapters = {BaseTrainer: adapt_trainer, BaseTester: adapt_tester, HookContainer: adapt_hooks}
    with Communicator("prepare", None, None) as comm, handshake(comm) as header:
        header.must_match["parts"] = [type(part).__name__ for part in parts]
        for part in parts:
            if not isinstance(part, (*adapters, EmptyContainer)):
                raise InputTypeError(
                    f"prepare takes pml's trainers, testers and HookContainers, not a {type(part).__name__}"
                )
            for owner in _owners_of_hooks(part):
                if isinstance(owner, HookContainer) and owner not in parts and owner not in _prepared:
                    raise UnsupportedError(
                        f"the {type(part).__name__} has a hook of a HookContainer that was not passed, so "
                        "every rank would write its files. Call prepare(trainer, tester, hooks)."
                    )
            if isinstance(part, BaseTrainer) and part not in _prepared and comm.size > 1:
                check_trainer(part)
    for part in parts:
        for kind, adapt in adapters.items():
            if isinstance(part, kind) and part not in _prepared:
                _prepared.add(part)
                if kind is BaseTrainer:
                    save_queue_positions(part)
                if comm.size > 1:
                    adapt(part)


def _owners_of_hooks(part: Any) -> Iterator[object]:
    """A preset hook is a method of its container, or a closure that `end_of_epoch_hook` has made."""
    for hook in (getattr(part, name, None) for name in HOOKS):
        if inspect.isfunction(hook) and hook.__module__.startswith("pytorch_metric_learning."):
            yield inspect.getclosurevars(hook).nonlocals.get("self")
        yield getattr(hook, "__self__", None)
