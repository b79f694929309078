"""Runs some steps alone and on several ranks, and reports the first step whose results differ."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from ..base.checks import require_positive_int
from ..base.random_state import has_drawn_since
from ..comm.absence import name_ranks
from ..comm.collectives import all_gather
from ..comm.cpu_groups import default_group_of_size, gather_objects, local_group, object_of_first_rank
from ..comm.groups import rank_and_size
from ..errors import InputTypeError
from ..sharding.state_tensor import is_shard
from .copies import seeded_float64

Arguments = dict[str, Any]
Results = dict[str, Tensor]  # keyed by the name that a failure shows
Steps = Iterator[tuple[str, Results]]  # a title and the global results of each step

GRADIENT = "the gradient of"
QUEUE = "the queue"
RANDOM_HINT = (
    "The model draws random numbers, which differ between the two runs. Dropout is off already. For this "
    "check, turn off the rest, such as stochastic depth, noise or augmentation."
)
OTHER_ORDER = (
    "holds the same rows as in one process, in another order. Concatenated views do that, since each rank "
    "enqueues both of its own: interleave them instead, with torch.stack(views, 1).flatten(0, 1)"
)


def assert_same_steps(
    module: nn.Module,
    steps: Callable[[list[Arguments]], Steps],
    batches: list[Arguments],
    world_size: int,
    tolerance: float,
    hints: Sequence[str] = (),
) -> None:
    """Raises AssertionError, with the `hints`, unless `steps(batches)` on all ranks is as in one process."""
    require_positive_int("world_size", world_size)
    check = partial(_find_failure, steps, batches, tolerance, hints)
    failure = check() if rank_and_size()[1] > 1 else _run_on_spawned_ranks(check, world_size)
    if failure:
        raise AssertionError(f"{type(module).__name__} {failure}")


def parameter_gradients(module: nn.Module) -> Results:
    gradients = {}
    for name, weight in module.named_parameters():
        gradient = gradient_of(weight)
        gradients[f"{GRADIENT} {name}"] = all_gather(gradient.T).T if is_shard(weight) else gradient
    return gradients


def gradient_of(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense().clone()


def _find_failure(
    steps: Callable[[list[Arguments]], Steps],
    batches: list[Arguments],
    tolerance: float,
    hints: Sequence[str],
) -> str:
    """Runs `steps` alone and on all ranks. Returns what is wrong, or an empty string."""
    with default_group_of_size(1), seeded_float64() as seeded:
        expected = list(steps(batches))
        hints = [*hints, RANDOM_HINT] if has_drawn_since(seeded) else hints
    with default_group_of_size(rank_and_size()[1]):
        batches, expected = object_of_first_rank((batches, expected))
        with seeded_float64():  # only now, since it would unpickle float32 bytes as float64
            for (title, actual), (_, wanted) in zip(steps(batches), expected, strict=True):
                by_rank = gather_objects(list(_differences(actual, wanted, tolerance)))
                if any(by_rank):
                    return "\n".join(["does not match one process:", *_report(title, by_rank), *hints])
    gradients = (
        each for _, results in expected for name, each in results.items() if name.startswith(GRADIENT)
    )
    if not any((gradient.abs() > tolerance).any() for gradient in gradients):
        return (
            "has gradients that are all zero, so this run proves nothing. Use batches on which the loss is "
            "not 0: with repeated labels for a pair loss, and more than one for a queue that starts empty."
        )
    return ""


def _differences(actual: Results, expected: Results, tolerance: float) -> Iterator[str]:
    def are_close(first: Tensor, second: Tensor) -> bool:
        return torch.allclose(first.double(), second.double(), tolerance, tolerance)

    for name, wanted in expected.items():
        found = actual.get(name)
        if found is None or found.shape != wanted.shape:
            shape = None if found is None else tuple(found.shape)
            yield f"{name} has shape {shape}, but {tuple(wanted.shape)} in one process"
        elif wanted.isnan().any():
            yield f"{name} is NaN in one process, so it cannot be compared"
        elif are_close(found, wanted):
            continue
        elif name.startswith(QUEUE) and are_close(found.sort(0).values, wanted.sort(0).values):
            yield f"{name} {OTHER_ORDER}"
        else:
            error, size = (found.double() - wanted.double()).abs().max(), wanted.double().abs().max()
            yield f"{name} is off by {error:.3g}, where one process has values up to {size:.3g}"


def _report(title: str, by_rank: list[list[str]]) -> list[str]:
    ranks_of: dict[str, list[int]] = {}
    for rank, differences in enumerate(by_rank):
        for difference in differences:
            ranks_of.setdefault(difference, []).append(rank)
    return [f"  {title}, {name_ranks(ranks)}: {difference}" for difference, ranks in ranks_of.items()]


def _run_on_spawned_ranks(check: Callable[[], str], size: int) -> str:
    try:
        pickled = cloudpickle.dumps(check)  # which takes lambdas and closures too
    except (pickle.PicklingError, TypeError) as error:
        raise InputTypeError(f"the module must be picklable, to reach the spawned ranks: {error}") from error
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (size, pickled, Path(folder)), nprocs=size)
        return Path(folder, "failure").read_text()


def _rank_main(rank: int, size: int, pickled: bytes, folder: Path) -> None:
    torch.set_num_threads(1)
    with local_group(folder / "store", rank, size):
        failure = pickle.loads(pickled)()
    if rank == 0:
        (folder / "failure").write_text(failure)
