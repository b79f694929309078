"""Makes a module's state equal on all ranks: in its first call, and whenever it may have changed."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ..base.modules import keep_out_of_copies, submodules
from ..base.settings import tensor_values
from ..comm.communicator import Communicator
from ..comm.handshake import require_same
from ..comm.payload import overwrite_with_first_ranks
from ..errors import UnsupportedError
from ..queues.storage import QueueStorage
from ..sharding.class_weights import loaded_shards, shard_spec

StateVersion = list[tuple[int, ...]]
_load_counts: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def state_version(module: nn.Module) -> StateVersion:
    """A value that changes whenever a submodule with state is replaced or loaded."""
    version = []
    for part in _stateful_modules(module):
        parameters = vars(part)["_parameters"].values()
        version.append((id(part), _load_counts.get(part, -1), *map(id, parameters)))
    return version


def has_state(version: StateVersion) -> bool:
    """Whether the module has parameters, buffers or a queue."""
    return len(version) > 1 or len(version[0]) > 2


def refuse_partitioned_parameters(module: nn.Module) -> None:
    """ZeRO-3 gathers a parameter only for the forward of the module that holds it, which we may not call."""
    if any(hasattr(weight, "ds_id") for weight in module.parameters()):
        raise UnsupportedError(
            "DeepSpeed's ZeRO-3 has partitioned the parameters of this loss. Keep the loss outside the "
            "engine, with an optimizer of its own, or use stage 1 or 2."
        )


def sync_state(comm: Communicator, module: nn.Module, settings: Mapping[str, Tensor]) -> StateVersion:
    """Compares queues and the tensors in `settings`, and copies other state from rank 0, as DDP does.

    Collectives: one handshake, and one broadcast per parameter and buffer.
    """
    queues = [part for part in module.modules() if isinstance(part, QueueStorage)]
    heads = [part for part in module.modules() if shard_spec(part) is not None]
    left_out = {id(column) for queue in queues for column in queue.columns.values()}
    left_out |= {id(head.W) for head in heads}
    state = [tensor for tensor in (*module.parameters(), *module.buffers()) if id(tensor) not in left_out]
    must_match: dict[str, object] = {
        "state of the loss": [(tuple(tensor.shape), tensor.dtype, tensor.device.type) for tensor in state],
        "shards restored since the last call": [head in loaded_shards for head in heads],
    }
    for number, queue in enumerate(queues):
        must_match |= {f"{name}, queue {number}": value for name, value in queue.describe_contents().items()}
    copied = set(map(id, state))
    must_match |= {name: tensor_values(value) for name, value in settings.items() if id(value) not in copied}
    require_same(comm, "(comparing state)", must_match)
    overwrite_with_first_ranks(comm, state)
    for part in _stateful_modules(module):
        if part not in _load_counts:  # a hook on each submodule, since one may be loaded alone
            _load_counts[part] = 0
            keep_out_of_copies(part.register_load_state_dict_post_hook(_count_load))
        loaded_shards.discard(part)
    for queue in queues:
        queue.was_loaded = False
    return state_version(module)


def _count_load(module: nn.Module, _: object) -> None:
    _load_counts[module] += 1


def _stateful_modules(module: nn.Module) -> list[nn.Module]:
    """`module`, and those of its submodules that have parameters, buffers or a queue."""
    return [
        part
        for part in submodules(module)
        if part is module
        or isinstance(part, QueueStorage)
        or vars(part)["_parameters"]
        or vars(part)["_buffers"]
    ]
