"""Checks one loss, and its miner."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from ..comm.collectives import all_gather
from ..comm.groups import rank_and_size
from ..errors import InputError, WholeBatchWarning
from ..losses.row_loss import RowLoss
from ..pipeline.module import DistributedModule
from ..pml.miner import DistributedMinerWrapper
from ..pml.routing.catalog import TAKES_TWO_VIEWS, opted_in
from ..pml.terms import unwrap_miner
from ..pml.wrapper import DistributedLossWrapper
from ..queues.storage import QueueStorage
from .batches import has_rows, local_batch, to_float64
from .comparison import (
    GRADIENT,
    Arguments,
    Results,
    Steps,
    assert_same_steps,
    gradient_of,
    parameter_gradients,
)
from .copies import float64_copy, run_backward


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

    It runs on the same ranks as `assert_trains_as_single_process`, and also fails if all gradients are zero.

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
        rows = {name: value for name, value in arguments.items() if has_rows(value)}
        arguments = {"rows": rows} | {name: value for name, value in arguments.items() if name not in rows}
    batches = [arguments]
    if any(isinstance(part, QueueStorage) for part in parts):  # a second step reads what the first enqueued
        batches.append(
            tree_map_only(Tensor, lambda each: each.flip(-1) if each.ndim > 1 else each, arguments)
        )
    assert_same_steps(loss, partial(_loss_steps, loss, miner, modes), batches, world_size, tolerance)


def _loss_steps(
    module: nn.Module, given_miner: nn.Module | None, modes: tuple[bool, ...], batches: list[Arguments]
) -> Steps:
    is_split = rank_and_size()[1] > 1
    for efficient in modes:
        inner = loss = float64_copy(module)
        miner = copy.deepcopy(unwrap_miner(given_miner))
        if is_split and not isinstance(loss, DistributedModule):
            loss = DistributedLossWrapper(loss)
        if is_split and miner is not None:
            miner = DistributedMinerWrapper(miner, efficient)
        if hasattr(loss, "efficient"):
            vars(loss)["efficient"] = efficient
        for step, batch in enumerate(batches, 1):
            inner.zero_grad()
            results = _loss_results(loss, miner, batch) | parameter_gradients(inner)
            yield f"efficient={efficient}" + (f", step {step}" if len(batches) > 1 else ""), results


def _loss_results(loss: nn.Module, miner: nn.Module | None, batch: Arguments) -> Results:
    """The value, and the gradient of each floating-point input as one process would have it."""
    leaves: dict[str, tuple[Tensor, bool]] = {}

    def track(name: str, value: Any, is_split: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: track(key, each, is_split) for key, each in value.items()}
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        if is_float and "labels" not in name and name != "indices_tuple":
            leaves[name] = value.requires_grad_(), is_split and has_rows(value)
        return value

    # A RowLoss's further arguments are the same on all ranks.
    names = {"rows", "references"} if isinstance(loss, RowLoss) else batch.keys()
    split = local_batch({name: value for name, value in batch.items() if name in names})
    shared = tree_map(to_float64, {name: value for name, value in batch.items() if name not in names})
    arguments = {name: track(name, value, name in names) for name, value in (split | shared).items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", WholeBatchWarning)
        if miner is not None:
            arguments["indices_tuple"] = miner(**{k: v for k, v in arguments.items() if k != "enqueue_mask"})
        value = loss(**arguments)
    run_backward(value)
    results = {"the value": value.detach()}
    for name, (leaf, is_split) in leaves.items():
        gradient = all_gather(gradient_of(leaf)) / rank_and_size()[1] if is_split else gradient_of(leaf)
        results[f"{GRADIENT} {name}"] = gradient
    return results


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
