"""Checking your own loss or miner against one process."""

import copy
import pickle
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .base.checks import require_positive_int
from .comm.gather import all_gather
from .comm.groups import local_group, rank_and_size
from .errors import InputTypeError, WholeBatchWarning
from .pml.miner import DistributedMinerWrapper
from .pml.routing.catalog import TAKES_TWO_VIEWS, opted_in
from .pml.wrapper import DistributedLossWrapper

__all__ = ["assert_matches_single_process"]


def assert_matches_single_process(
    loss: nn.Module,
    *,
    miner: nn.Module | None = None,
    world_size: int = 2,
    efficient: bool | None = None,
    embedding_size: int | None = None,
    num_classes: int = 3,
    batch: Mapping[str, Tensor] | None = None,
    tolerance: float = 1e-9,
) -> None:
    """Raise AssertionError unless the wrapped `loss` gives the value and gradients of `loss` in one process.

    Copies of it run in float64 on CPU ranks with unequal row counts. The ranks are spawned, so the loss's
    class must be importable, and a script must call this under `if __name__ == "__main__":`. Inside a
    process group of several ranks, those are used instead: every rank must call this with an equal loss.

    Args:
        loss, miner: the unwrapped loss, and optionally a miner whose tuples it is given.
        world_size: how many ranks to spawn.
        efficient: the mode to check. None checks both. So does a claim of `splits_by_anchor`, because
            efficient=False splits a large batch too, into chunks.
        embedding_size, num_classes: of the generated batch. The width is the loss's `embedding_size`, or 8.
        batch: your own global batch instead: keyword arguments of the loss, which are split by row.
        tolerance: absolute and relative.
    """
    require_positive_int("world_size", world_size)
    width = embedding_size or getattr(loss, "embedding_size", None) or 8
    parts = [part for module in (loss, miner) if module is not None for part in module.modules()]
    modes = (False, True) if efficient is None or any(map(opted_in, parts)) else (efficient,)
    check = _Check(loss, miner, dict(batch or _random_batch(loss, width, num_classes)), modes, tolerance)
    if rank_and_size()[1] > 1:
        failures = check.run()
    else:
        check.single_process()  # a batch that does not suit the loss fails here, with the loss's own error
        failures = _run_on_spawned_ranks(check, world_size)
    if failures:
        raise AssertionError(f"{type(loss).__name__} does not match one process:\n" + "\n".join(failures))


@dataclass
class _Check:
    loss: nn.Module
    miner: nn.Module | None
    batch: dict[str, Tensor]
    modes: tuple[bool, ...]
    tolerance: float

    def single_process(self) -> dict[str, Tensor]:
        return _results(copy.deepcopy(self.loss).double(), copy.deepcopy(self.miner), self.batch)

    def run(self) -> list[str]:
        rank, size = rank_and_size()
        local = {name: _shard(tensor, rank, size) for name, tensor in self.batch.items()}
        expected, failures = self.single_process(), []
        for efficient in self.modes:
            wrapped = DistributedLossWrapper(copy.deepcopy(self.loss).double(), efficient)
            miner = self.miner and DistributedMinerWrapper(copy.deepcopy(self.miner), efficient)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", WholeBatchWarning)
                actual = _results(wrapped, miner, local)
            for name, value in expected.items():
                if name.removeprefix("gradient of ") in local:
                    value = size * _shard(value, rank, size)
                excess = (actual[name] - value).abs() - self.tolerance * value.abs()
                worst = all_gather(torch.cat([excess.flatten(), excess.new_zeros(1)]).max().double())
                failures += [
                    f"  efficient={efficient}, rank {other}: the {name} is off by {error:.3g}"
                    for other, error in enumerate(worst.tolist())
                    if not error <= self.tolerance
                ]
        return failures


def _results(loss: nn.Module, miner: nn.Module | None, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    rows = {
        name: batch[name].detach().double().requires_grad_()
        for name in ("embeddings", "ref_emb")
        if name in batch
    }
    arguments: dict[str, Any] = batch | rows
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if miner is not None:
            arguments["indices_tuple"] = miner(**{k: v for k, v in arguments.items() if k != "enqueue_mask"})
        value = loss(**arguments)
    value.backward()
    inner = loss.loss if isinstance(loss, DistributedLossWrapper) else loss
    leaves = rows | {f"parameter {name}": weight for name, weight in inner.named_parameters()}
    return {"value": value.detach()} | {
        f"gradient of {name}": torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        for name, leaf in leaves.items()
    }


def _shard(tensor: Tensor, rank: int, size: int) -> Tensor:
    """Later ranks get more rows."""
    start, stop = (len(tensor) * edge * (edge + 1) // (size * (size + 1)) for edge in (rank, rank + 1))
    return tensor[start:stop]


def _random_batch(loss: nn.Module, width: int, classes: int) -> dict[str, Tensor]:
    generator, rows = torch.Generator().manual_seed(0), 6 * classes
    first, second = torch.randn(2, rows, width, dtype=torch.float64, generator=generator)
    if isinstance(loss, TAKES_TWO_VIEWS):
        return {"embeddings": first, "ref_emb": second}
    return {"embeddings": first, "labels": torch.randperm(rows, generator=generator) % classes}


def _run_on_spawned_ranks(check: _Check, size: int) -> list[str]:
    try:
        pickled = pickle.dumps(check)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputTypeError(
            f"the loss and miner must be picklable, with classes defined at module level: {error}"
        ) from error
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (size, pickled, Path(folder)), nprocs=size)
        return Path(folder, "failures").read_text().splitlines()


def _rank_main(rank: int, size: int, pickled: bytes, folder: Path) -> None:
    torch.set_num_threads(1)
    with local_group(folder / "store", rank, size):
        failures = pickle.loads(pickled).run()
    if rank == 0:
        (folder / "failures").write_text("\n".join(failures))
