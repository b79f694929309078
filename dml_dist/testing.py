"""Checks a user's loss, miner or whole model on several CPU ranks against one process, in float64."""

import copy
import inspect
import pickle
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from .base.checks import require_positive_int
from .base.random_state import RandomState, current_state, has_drawn_since, replay_rng, seed_rng
from .comm.absence import name_ranks
from .comm.collectives import all_gather, all_mean, global_arange
from .comm.cpu_groups import default_group_of_size, gather_objects, local_group, object_of_first_rank
from .comm.groups import Group, rank_and_size
from .comm.module import GroupModule
from .errors import InputError, InputTypeError, WholeBatchWarning
from .losses.row_loss import RowLoss
from .pipeline.module import DistributedModule
from .pml.miner import DistributedMinerWrapper
from .pml.routing.catalog import TAKES_TWO_VIEWS, opted_in
from .pml.terms import unwrap_miner
from .pml.wrapper import DistributedLossWrapper
from .queues.storage import QueueStorage
from .sharding.state_tensor import is_shard

__all__ = ["assert_matches_single_process", "assert_trains_as_single_process"]

LEARNING_RATE = 0.01
Arguments = dict[str, Any]
Results = dict[str, Tensor]  # keyed by the name that a failure shows
Steps = Iterator[tuple[str, Results]]  # a title and the global results of each step
RANDOM_HINT = (
    "The model draws random numbers, which differ between the two runs. Turn dropout off for this check."
)


def assert_trains_as_single_process(
    model: nn.Module, batches: Sequence[Mapping[str, Tensor]], *, world_size: int = 2, tolerance: float = 1e-9
) -> None:
    """Raises AssertionError unless `model` trains under DDP as it does in one process.

    Copies of it take one SGD step per batch, in float64 on the CPU: one alone, and others on ranks with
    unequal shares of the rows. After each step, the mean of the ranks' losses must match, and so must every
    rank's gradients, parameters, buffers and queues. The error names the first step and tensors that differ.

    The ranks are spawned, so the model's class must be importable, and a script must call this under
    `if __name__ == "__main__":`. In a process group of several ranks, those are used, and all must call this.

    Args:
        model: a module, not wrapped in DDP, whose `forward(**batch)` returns the loss. It is not changed.
        batches: global batches. Their tensors are split along axis 0, and other values go to every rank.
        world_size: how many ranks to spawn.
        tolerance: absolute and relative.
    """
    if isinstance(model, DistributedDataParallel):
        raise InputTypeError("model is wrapped in DistributedDataParallel: pass its `.module`")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(
            "model has no parameter to train. For a loss alone, use assert_matches_single_process."
        )
    batches = [] if isinstance(batches, Mapping) else list(batches)
    if not batches or not all(isinstance(batch, Mapping) for batch in batches):
        raise InputTypeError(
            "batches must be a list of one dict or more, with the arguments of model.forward"
        )
    arguments = [dict(batch) for batch in batches]
    _run(model, partial(_failures, partial(_training_steps, model), arguments, tolerance), world_size)


def assert_matches_single_process(
    loss: nn.Module,
    *,
    miner: nn.Module | None = None,
    world_size: int = 2,
    efficient: bool | None = None,
    embedding_size: int | None = None,
    num_classes: int = 3,
    batch: Mapping[str, Any] | None = None,
    tolerance: float = 1e-9,
) -> None:
    """Raises AssertionError unless `loss` has the value and gradients on several ranks that it has in one.

    It runs on the same ranks as `assert_trains_as_single_process`.

    Args:
        loss: a pml loss, which is compared with itself in a DistributedLossWrapper; or a loss of ours.
        miner: a pml miner, whose tuples the loss is given.
        world_size: how many ranks to spawn.
        efficient: the mode to check. None checks both. So does a claim of `splits_by_anchor`, because
            efficient=False splits a large batch too, into chunks.
        embedding_size, num_classes: of the generated batch. The width is the loss's `embedding_size`, or 8.
        batch: your own global batch instead: the loss's keyword arguments, which are split along axis 0.
            A RowLoss needs one: either that, or just its `rows`.
        tolerance: absolute and relative.
    """
    parts = [part for module in (loss, miner) if module is not None for part in module.modules()]
    modes = (False, True) if efficient is None or any(map(opted_in, parts)) else (efficient,)
    width = embedding_size or getattr(loss, "embedding_size", None) or 8
    arguments = dict(batch or _random_batch(loss, width, num_classes))
    if isinstance(loss, RowLoss) and not isinstance(arguments.get("rows"), Mapping):
        rows = {name: value for name, value in arguments.items() if _has_rows(value)}
        arguments = {"rows": rows} | {name: value for name, value in arguments.items() if name not in rows}
    batches = [arguments]
    if any(isinstance(part, QueueStorage) for part in parts):  # a second step reads what the first enqueued
        batches.append(
            tree_map_only(Tensor, lambda each: each.flip(-1) if each.ndim > 1 else each, arguments)
        )
    _run(loss, partial(_failures, partial(_loss_steps, loss, miner, modes), batches, tolerance), world_size)


def _training_steps(module: nn.Module, batches: list[Arguments]) -> Steps:
    model, size = _float64_copy(module), rank_and_size()[1]
    forward = model if size == 1 else DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        loss = forward(**tree_map_only(Tensor, _local_share, batch))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(f"model.forward must return the loss as a scalar tensor, not {loss!r}")
        loss.backward()
        results = {"the loss": all_mean(loss.detach().reshape(1))} | _parameter_gradients(model)
        optimizer.step()
        yield f"step {step}", results | _state(model)


def _loss_steps(
    module: nn.Module, given_miner: nn.Module | None, modes: tuple[bool, ...], batches: list[Arguments]
) -> Steps:
    is_split = rank_and_size()[1] > 1
    for efficient in modes:
        inner = loss = _float64_copy(module)
        miner = copy.deepcopy(unwrap_miner(given_miner))
        if is_split and not isinstance(loss, DistributedModule):
            loss = DistributedLossWrapper(loss)
        if is_split and miner is not None:
            miner = DistributedMinerWrapper(miner, efficient)
        if hasattr(loss, "efficient"):
            vars(loss)["efficient"] = efficient
        for step, batch in enumerate(batches, 1):
            inner.zero_grad()
            results = _loss_results(loss, miner, batch) | _parameter_gradients(inner)
            yield f"efficient={efficient}" + (f", step {step}" if len(batches) > 1 else ""), results


def _failures(
    steps: Callable[[list[Arguments]], Steps], batches: list[Arguments], tolerance: float
) -> list[str]:
    """Runs `steps` alone and on all ranks. Returns the differences in the first step that has any."""
    with default_group_of_size(1), _seeded_float64() as seeded:
        expected = list(steps(batches))
        hints = [RANDOM_HINT] if has_drawn_since(seeded) else []
    with default_group_of_size(rank_and_size()[1]), _seeded_float64():
        batches, expected = object_of_first_rank((batches, expected))
        for (title, actual), (_, wanted) in zip(steps(batches), expected, strict=True):
            by_rank = gather_objects(list(_differences(actual, wanted, tolerance)))
            if any(by_rank):
                return [*_report(title, by_rank), *hints]
    return []


def _loss_results(loss: nn.Module, miner: nn.Module | None, batch: Arguments) -> Results:
    """The value, and the gradient of each floating-point input as one process would have it."""
    leaves: dict[str, tuple[Tensor, bool]] = {}

    def prepare(name: str, value: Any, may_split: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: prepare(key, each, may_split=True) for key, each in value.items()}
        if not isinstance(value, Tensor):
            return value
        tensor = _local_share(value) if may_split else _float64(value)
        if tensor.is_floating_point() and "labels" not in name and name != "indices_tuple":
            leaves[name] = tensor.requires_grad_(), may_split and _has_rows(tensor)
        return tensor

    # A RowLoss takes its rows in dicts. Its other arguments are the same on all ranks.
    arguments = {name: prepare(name, value, not isinstance(loss, RowLoss)) for name, value in batch.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", WholeBatchWarning)
        if miner is not None:
            arguments["indices_tuple"] = miner(**{k: v for k, v in arguments.items() if k != "enqueue_mask"})
        value = loss(**arguments)
    value.backward()
    results = {"the value": value.detach()}
    for name, (leaf, is_split) in leaves.items():
        gradient = all_gather(_gradient(leaf)) / rank_and_size()[1] if is_split else _gradient(leaf)
        results[f"the gradient of {name}"] = gradient
    return results


def _parameter_gradients(module: nn.Module) -> Results:
    gradients = {}
    for name, weight in module.named_parameters():
        gradient = _gradient(weight)
        gradients[f"the gradient of {name}"] = all_gather(gradient.T).T if is_shard(weight) else gradient
    return gradients


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.clone()


def _state(model: nn.Module) -> Results:
    state = {f"the parameter {name}": weight for name, weight in model.named_parameters()}
    tensors = {f"the buffer {name}": buffer for name, buffer in model.named_buffers()}
    for path, module in model.named_modules():
        if isinstance(module, QueueStorage) and not module.is_sharded:
            tensors |= {f"the queue {path}.{name}": column for name, column in module.columns.items()}
    return {name: tensor.detach().clone() for name, tensor in (state | tensors).items()}


def _differences(actual: Results, expected: Results, tolerance: float) -> Iterator[str]:
    for name, wanted in expected.items():
        found = actual.get(name)
        if found is None or found.shape != wanted.shape:
            shape = None if found is None else tuple(found.shape)
            yield f"{name} has shape {shape}, but {tuple(wanted.shape)} in one process"
        elif wanted.isnan().any():
            yield f"{name} is NaN in one process, so it cannot be compared"
        elif not torch.allclose(found.double(), wanted.double(), tolerance, tolerance):
            error, size = (found.double() - wanted.double()).abs().max(), wanted.double().abs().max()
            yield f"{name} is off by {error:.3g}, where one process has values up to {size:.3g}"


def _report(title: str, by_rank: list[list[str]]) -> list[str]:
    ranks_of: dict[str, list[int]] = {}
    for rank, differences in enumerate(by_rank):
        for difference in differences:
            ranks_of.setdefault(difference, []).append(rank)
    return [f"  {title}, {name_ranks(ranks)}: {difference}" for difference, ranks in ranks_of.items()]


def _float64_copy(module: nn.Module) -> nn.Module:
    module = copy.deepcopy(module).cpu().double()
    for part in module.modules():
        if isinstance(part, GroupModule) and not _is_subgroup(part.group):
            part.group = None  # it may be an NCCL group, or one of another process
        elif isinstance(part, nn.SyncBatchNorm):
            part.__class__ = _GatheringBatchNorm  # type: ignore[assignment]
    return module


def _is_subgroup(group: Group) -> bool:
    return isinstance(group, ProcessGroup) and group.size() < rank_and_size()[1]


class _GatheringBatchNorm(_BatchNorm):
    """Computes what SyncBatchNorm does, which has no CPU implementation."""

    def _check_input_dim(self, rows: Tensor) -> None:
        pass

    def forward(self, rows: Tensor) -> Tensor:
        if not self.training:
            return super().forward(rows)
        return super().forward(all_gather(rows))[global_arange(len(rows))]


@contextmanager
def _seeded_float64() -> Iterator[RandomState]:
    """Seeds the generators and makes float64 the default dtype, for the body only."""
    dtype = torch.get_default_dtype()
    with replay_rng(current_state([])):
        seed_rng(0, torch.device("cpu"))
        torch.set_default_dtype(torch.float64)
        try:
            yield current_state([])
        finally:
            torch.set_default_dtype(dtype)


def _has_rows(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _float64(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float64 if tensor.is_floating_point() else None, copy=True)


def _local_share(tensor: Tensor) -> Tensor:
    """Each rank gets one row if there are enough, and later ranks get more of the rest."""
    if tensor.ndim == 0:
        return _float64(tensor)
    rank, size = rank_and_size()
    least = min(1, len(tensor) // size)
    rest = len(tensor) - least * size
    start, stop = (least * r + rest * r * (r + 1) // (size * (size + 1)) for r in (rank, rank + 1))
    return _float64(tensor[start:stop])


def _random_batch(loss: nn.Module, width: int, classes: int) -> Arguments:
    if isinstance(loss, RowLoss):
        raise InputError('a RowLoss needs batch=, with the rows that its function reads, as in {"q": tensor}')
    generator, rows = torch.Generator().manual_seed(0), 6 * classes
    first, second = torch.randn(2, rows, width, dtype=torch.float64, generator=generator)
    if isinstance(loss.loss if isinstance(loss, DistributedLossWrapper) else loss, TAKES_TWO_VIEWS):
        return {"embeddings": first, "ref_emb": second}
    names = list(inspect.signature(loss.forward).parameters)
    if not isinstance(loss, DistributedModule) or names[0] == "embeddings":
        return {"embeddings": first, "labels": torch.randperm(rows, generator=generator) % classes}
    scalars = {"scale": torch.tensor(10.0), "bias": torch.tensor(-1.0)} if "bias" in names else {}
    return {names[0]: first, names[1]: second} | scalars


def _run(module: nn.Module, check: Callable[[], list[str]], world_size: int) -> None:
    require_positive_int("world_size", world_size)
    failures = check() if rank_and_size()[1] > 1 else _run_on_spawned_ranks(check, world_size)
    if failures:
        raise AssertionError(f"{type(module).__name__} does not match one process:\n" + "\n".join(failures))


def _run_on_spawned_ranks(check: Callable[[], list[str]], size: int) -> list[str]:
    try:
        pickled = pickle.dumps(check)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputTypeError(
            f"the module must be picklable, with its classes and functions at module level: {error}"
        ) from error
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (size, pickled, Path(folder)), nprocs=size)
        return Path(folder, "failures").read_text().splitlines()


def _rank_main(rank: int, size: int, pickled: bytes, folder: Path) -> None:
    torch.set_num_threads(1)
    with local_group(folder / "store", rank, size):
        failures = pickle.loads(pickled)()
    if rank == 0:
        (folder / "failures").write_text("\n".join(failures))
