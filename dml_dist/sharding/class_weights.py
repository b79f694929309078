"""Shards a loss's class weights `W`: each rank keeps a contiguous slice of the columns."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn
from weakref import WeakSet

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ..base.modules import keep_out_of_copies
from ..base.random_state import per_rank_rng
from ..base.settings import sampled_fingerprint
from ..comm.absence import name_ranks
from ..comm.communicator import Communicator
from ..comm.ddp import running_ddp, shares_weights
from ..comm.groups import Group, restore_group, save_group
from ..comm.handshake import handshake
from ..comm.payload import send_rows
from ..errors import InputError, UnsupportedError
from .optimizer_state import (
    first_gradients,
    fit_optimizers_being_saved,
    fit_stepped_optimizers,
    watch_optimizers,
)
from .spec import ShardSpec
from .state_tensor import GROUP, SHARD_SPEC, for_state_dict, is_shard, local_part

SCORE_ALL_CLASSES = ("get_logits", "get_cosine", "get_outliers")
KEEP_OUTSIDE = (
    "Keep it outside DDP, FSDP and DeepSpeed's engine (in a LightningModule: in a tuple), and give its "
    "parameters to an optimizer."
)

loaded_shards: WeakSet[nn.Module] = WeakSet()  # the losses loaded since the ranks last synchronised
_hooked: WeakSet[nn.Module] = WeakSet()


def shard_spec(loss: Any) -> ShardSpec | None:
    return vars(loss).get(SHARD_SPEC)


def sub_centers_of(loss: Any) -> int:
    """The number of columns for each class."""
    return getattr(loss, "sub_centers", 1)


def scatter_classes(comm: Communicator, loss: Any, group: Group) -> None:
    """Slices `W` down to this rank's columns of rank 0's, if it is not a shard yet. The Parameter is kept."""
    if shard_spec(loss) is not None or comm.size == 1:
        register_shard(loss, group)
        return
    classes = loss.W.shape[1] // sub_centers_of(loss)
    specs = [_class_spec(loss, classes, rank, comm.size) for rank in range(comm.size)]
    loss.W.data = _scatter_columns(comm, loss.W.detach(), specs)
    loss.W.grad = None
    vars(loss)[SHARD_SPEC] = specs[comm.rank]
    register_shard(loss, group)
    fit_stepped_optimizers()


def allocate_classes(comm: Communicator, loss: Any, classes: int, group: Group) -> None:
    """Replaces `W` by this rank's newly initialised columns of `classes` classes.

    Collectives: one handshake.
    """
    spec = _class_spec(loss, classes, comm.rank, comm.size)
    with handshake(comm, "(allocating the classes)") as header:
        header.must_match["class weights"] = (len(loss.W), spec.length), loss.W.dtype
        columns = loss.W.detach().new_empty(len(loss.W), spec.local_size)
        with per_rank_rng(comm.rank, columns.device):
            loss.weight_init_func(columns)
    loss.W.data = columns
    loss.W.grad = None
    loss.num_classes = classes
    if comm.size > 1:
        vars(loss)[SHARD_SPEC] = spec
    register_shard(loss, group)


def register_shard(loss: Any, group: Group) -> None:
    """Marks the loss and its `W` as sharded, and installs the hooks that save and load a shard."""
    watch_optimizers()  # also for a loss that is sharded later, once there is a process group
    if shard_spec(loss) is None:
        return
    vars(loss)[GROUP] = save_group(group)
    tag_weights(loss)
    _keep_frozen_shards_from_ddp()
    if loss not in _hooked:
        _hooked.add(loss)
        keep_out_of_copies(loss.register_state_dict_post_hook(_mark_saved_weights))
        keep_out_of_copies(loss.register_load_state_dict_pre_hook(_slice_loaded_weights))
        vars(loss).update({name: refuse_partial_result for name in SCORE_ALL_CLASSES if hasattr(loss, name)})


def tag_weights(loss: Any) -> None:
    """Marks `W` again, since copying, replacing or moving a Parameter can drop its attributes."""
    if shard_spec(loss) is not None:
        vars(loss.W).update({SHARD_SPEC: vars(loss)[SHARD_SPEC], GROUP: vars(loss)[GROUP]})


def check_shard(loss: Any, rank: int, ranks: int, sharded: bool) -> None:
    spec, running = shard_spec(loss), running_ddp()
    if ranks > 1 and (type(loss.W) is not nn.Parameter or loss.W.ndim != 2):
        raise UnsupportedError(f"the class weights of a sharded loss have been sharded again. {KEEP_OUTSIDE}")
    if ranks > 1 and running is not None and shares_weights([running], loss):
        raise UnsupportedError(
            f"a sharded loss is inside a DDP module, which would average different classes. {KEEP_OUTSIDE}"
        )
    if spec is not None:
        if not sharded or spec != _class_spec(loss, spec.length // sub_centers_of(loss), rank, ranks):
            spec.require_whole("this loss")
        _require_own_columns(loss, spec)
        tag_weights(loss)


def shard_fingerprints(weight: Tensor) -> dict[str, int]:
    """Numbers that differ between the ranks, unless they are 0. This syncs the device."""
    if not is_shard(weight):
        return {"class weights": 0, "gradients": 0}
    return {"class weights": sampled_fingerprint(weight), "gradients": first_gradients.get(weight, 0)}


def refuse_equal_shards(comm: Communicator, what: str, fingerprints: Sequence[int]) -> None:
    """Equal shards mean that something has broadcast, gathered or averaged them, whatever it was."""
    same = [rank for rank, value in zip(comm.ranks, fingerprints, strict=True) if value == fingerprints[0]]
    if fingerprints[0] and len(same) > 1:
        raise UnsupportedError(
            f"a sharded loss has equal {what} on {name_ranks(same)}, which hold different classes. That "
            f"happens inside a DDP module or anything else that treats them as replicas. {KEEP_OUTSIDE}"
        )


def refuse_partial_result(*_: object, **__: object) -> NoReturn:
    raise UnsupportedError(
        "this loss is sharded, and would score this rank's classes alone. Call its wrapper for the loss. To "
        "predict classes, call dml_dist.search(embeddings, wrapper.loss.W.T, k) on every rank."
    )


def _class_spec(loss: Any, classes: int, rank: int, ranks: int) -> ShardSpec:
    return ShardSpec.even_split(1, 0, classes, rank, ranks).repeat_entries(sub_centers_of(loss))


def _require_own_columns(loss: Any, spec: ShardSpec) -> None:
    if loss.W.shape[1] != spec.local_size:
        raise InputError(
            f"loss.W has {loss.W.shape[1]} columns, but this rank's shard has {spec.local_size} of "
            f"{spec.length}. To load whole class weights, assign them before you wrap the loss, or call "
            'load_state_dict({"loss.W": whole}) on a new wrapper, on every rank.'
        )


def _mark_saved_weights(loss: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    spec, group = vars(loss)[SHARD_SPEC], restore_group(vars(loss)[GROUP])
    _require_own_columns(loss, spec)
    tag_weights(loss)
    fit_optimizers_being_saved()
    state[f"{prefix}W"] = for_state_dict(state[f"{prefix}W"].detach(), spec, group)


def _slice_loaded_weights(loss: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    loaded_shards.add(loss)
    if (key := f"{prefix}W") in state:
        state[key] = local_part(vars(loss)[SHARD_SPEC], state[key], key)


@cache
def _keep_frozen_shards_from_ddp() -> None:
    """DDP's constructor copies rank 0's weights to all ranks, even frozen ones, which it ignores later."""

    def ignore_frozen_shards(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and child is not None:
            for name, weight in child.named_parameters(remove_duplicate=False):
                if is_shard(weight) and not weight.requires_grad:
                    parent.parameters_to_ignore.add(name)

    register_module_module_registration_hook(ignore_frozen_shards)


def _scatter_columns(comm: Communicator, matrix: Tensor, specs: Sequence[ShardSpec]) -> Tensor:
    """This rank's slice of rank 0's columns. Collectives: one handshake and one all-to-all."""
    with handshake(comm, "(scattering the classes)") as header:
        header.must_match["class weights"] = tuple(matrix.shape), matrix.dtype, matrix.device.type
    send = [spec.local_size * (comm.rank == 0) for spec in specs]
    receive = [specs[comm.rank].local_size, *[0] * (comm.size - 1)]
    return send_rows(comm, matrix.T[: sum(send)], send, receive).T.contiguous()
