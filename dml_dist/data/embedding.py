"""Embeds a dataset, each rank its own consecutive share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..base.checks import require_positive_int
from ..base.tensors import even_share, split_range
from ..caching.parallel import SHARDING
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..comm.payload import overwrite_with_first_ranks
from ..errors import InputError, InputTypeError


@torch.compiler.disable
@torch.no_grad()
def embed(
    encoder: Callable[..., Tensor],
    dataset: Any,
    batch_size: int = 256,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_workers: int = 0,
    progress: bool = False,
    group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> tuple[Tensor, Any]:
    """The embeddings (rows, ...) and labels (rows, ...) of this rank's consecutive share of `dataset`.

    No row is repeated, so `all_gather` of them is in the dataset's order. The encoder runs in eval mode and
    without a gradient, and its modes are restored. Labels are on the embeddings' device, or a list if they
    are strings.

    Args:
        encoder: a module, which may be under DDP or FSDP, or a function. Inputs go to the device of its
            weights, and a dict of inputs is passed as keyword arguments.
        dataset: the whole dataset of (input, label), on every rank. Further columns are ignored.
        batch_size, collate_fn, num_workers: as in a DataLoader.
        progress: show a bar on the first rank.

    Collectives: two handshakes, and for a DDP module one broadcast for each of its buffers.
    """
    ddp = encoder if isinstance(encoder, DistributedDataParallel) else None
    encoder = encoder if ddp is None else ddp.module  # its forward would wait for ranks with fewer batches
    module = encoder if isinstance(encoder, nn.Module) else nn.Module()
    weight = next(chain(module.parameters(), module.buffers()), None)
    with Communicator("embed", group, timeout, weight) as comm:
        with handshake(comm) as header:
            require_positive_int("batch_size", batch_size)
            if len(dataset) == 0:
                raise InputError("dataset is empty")
            header.must_match |= {"the dataset's length": len(dataset), "encoder is a DDP module": bool(ddp)}
        if ddp is not None and ddp.broadcast_buffers and comm.size > 1:
            overwrite_with_first_ranks(comm, ddp.modules_buffers)  # as its next forward would

        share = range(len(dataset))[even_share(len(dataset), comm.rank, comm.size)]
        batches = [list(share[span]) for span in split_range(len(share), batch_size)]
        # A rank without rows embeds one for the shapes. FSDP needs equally many batches on all ranks.
        is_sharded = any(isinstance(part, SHARDING) for part in module.modules())
        steps = -(-len(dataset) // (comm.size * batch_size)) if is_sharded else 1
        batches += [[0]] * (steps - len(batches))
        loader = DataLoader(
            dataset,
            batch_sampler=batches,
            collate_fn=collate_fn,
            num_workers=num_workers,
            generator=torch.Generator(),
        )
        with handshake(comm, "(embedding)"), _eval_mode(module):
            bar = tqdm(loader, desc="embed", disable=not progress or comm.rank > 0)
            outputs, labels = zip(*(_embed_batch(encoder, batch, weight) for batch in bar), strict=True)
    all_labels = torch.cat(labels) if isinstance(labels[0], Tensor) else list(chain(*labels))
    return torch.cat(outputs)[: len(share)], all_labels[: len(share)]


def _embed_batch(encoder: Callable[..., Tensor], batch: Any, weight: Tensor | None) -> tuple[Tensor, Any]:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputTypeError(
            "a batch must be (inputs, labels): give the dataset labels, or pass a collate_fn"
        )
    inputs, labels, *_ = batch
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    if weight is not None:
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(weight.device), inputs)
    output = encoder(**inputs) if isinstance(inputs, dict) else encoder(inputs)
    if not isinstance(output, Tensor):
        raise InputTypeError(f"encoder must return a tensor, not a {type(output).__name__}")
    if not isinstance(labels, Tensor) and all(isinstance(level, Tensor) and level.ndim for level in labels):
        labels = torch.stack(list(labels), 1)  # a hierarchy, which the default collate_fn has transposed
    if not isinstance(labels, Tensor) and not isinstance(labels[0], str):
        labels = torch.as_tensor(labels)
    return output, labels.to(output.device) if isinstance(labels, Tensor) else labels


@contextmanager
def _eval_mode(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, was_training in modes.items():
            part.training = was_training
