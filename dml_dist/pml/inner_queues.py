"""The queues inside a wrapped loss: saving their positions, loading them, and sharing their group.

pml's CrossBatchMemory does not save its position. So the wrapper holds a PmlStorage for each one, as the
submodules queue0, queue1 and so on, which do.
"""

from functools import partial
from typing import Any

from pytorch_metric_learning import losses
from torch import nn

from ..base.modules import submodules
from ..comm.groups import Group
from ..errors import UnsupportedError
from ..pipeline.module import DistributedModule
from ..queues.pml_names import PmlStorage
from ..queues.storage import QueueStorage
from .arguments import LossPart
from .memory import CrossBatchMemory
from .routing.catalog import is_plain_queue
from .terms import split_into_parts


def attach_storages(wrapper: nn.Module, loss: nn.Module) -> None:
    """Replaces the wrapper's PmlStorage submodules by one for each pml queue in `loss`."""
    for number in range(len(_storages(wrapper))):
        delattr(wrapper, f"queue{number}")
    # Saved state dicts depend on this order: first the queues that we write, then those that pml's code does.
    parts = split_into_parts(LossPart(loss), partial(storage_of, wrapper))
    memories = [part.queue.memory for part in parts if isinstance(part.queue, PmlStorage)]
    memories += [module for module in loss.modules() if isinstance(module, losses.CrossBatchMemory)]
    for number, memory in enumerate(dict.fromkeys(memories)):
        wrapper.add_module(f"queue{number}", PmlStorage(memory))


def storage_of(wrapper: nn.Module, module: nn.Module) -> QueueStorage | None:
    """The storage of `module`, if it is a queue that the pipeline can write."""
    if isinstance(module, CrossBatchMemory):
        return module.queue
    if not is_plain_queue(module):
        return None
    attached = [storage for storage in _storages(wrapper) if storage.memory is module]
    return attached[0] if attached else PmlStorage(module)


def check_inner_modules(wrapper: nn.Module, loss: nn.Module) -> None:
    """Raises if `loss` holds a module that would gather again, or a pml queue that has no storage."""
    inside = [
        each for each in submodules(loss) if isinstance(each, (losses.CrossBatchMemory, DistributedModule))
    ]
    memories = {module for module in inside if isinstance(module, losses.CrossBatchMemory)}
    if memories != {storage.memory for storage in _storages(wrapper)}:
        raise UnsupportedError(
            "a pml CrossBatchMemory was added to or removed from the wrapped loss, so its position would not "
            "be saved. Register the change with `wrapper.loss = wrapper.loss`."
        )
    parts = split_into_parts(LossPart(loss), partial(storage_of, wrapper)) if inside else ()
    if any(isinstance(module, DistributedModule) for part in parts for module in part.loss.modules()):
        raise UnsupportedError(
            "the loss holds a dml_dist module, which would gather a second time: unwrap that"
        )


def shared_group_and_timeout(wrapper: DistributedModule, loss: nn.Module) -> tuple[Group, float | None]:
    """If the wrapper has no `group` or `timeout`, use those of the CrossBatchMemory that it wraps."""
    queues = [module for module in submodules(loss) if isinstance(module, CrossBatchMemory)]
    if not queues:
        return wrapper.group, wrapper.timeout
    groups = {module.group for module in (wrapper, *queues) if module.group is not None}
    if len(groups) > 1 or (groups and wrapper.group is None and queues != [loss]):
        raise UnsupportedError("a CrossBatchMemory inside has its own group: give the wrapper the same one")
    if groups and any(queue.queue.is_sharded and queue.group is None for queue in queues):
        raise UnsupportedError("a sharded CrossBatchMemory inside needs the wrapper's group as its own")
    timeouts = (module.timeout for module in (wrapper, *queues) if module.timeout is not None)
    return next(iter(groups), None), next(timeouts, None)


def check_saved_queues(wrapper: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Raises unless `state` fits every queue inside, so that a refused checkpoint changes nothing."""
    prefixes = {module: f"{prefix}{name}." for name, module in wrapper.named_modules()}
    for module, module_prefix in prefixes.items():
        if isinstance(module, CrossBatchMemory):
            module._check_state(state, module_prefix)
        elif isinstance(module, PmlStorage):
            module.check_state(state, prefixes[module.memory], module_prefix)


def _storages(wrapper: nn.Module) -> list[PmlStorage]:
    return [child for child in vars(wrapper)["_modules"].values() if isinstance(child, PmlStorage)]
