"""Gradient accumulation that keeps every negative (Gao et al., 2021)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from ..errors import UnsupportedError
from ..pipeline.trainer import running_trainer
from .chunks import Split
from .replay import Encoders
from .towers import read_towers

Encoder = Callable[..., Any]
Input = Tensor | Mapping[str, Any]


@torch.compiler.disable
def cached_loss(
    loss_fn: Callable[..., Tensor],
    encoders: Encoder | Sequence[Encoder],
    inputs: Input | Sequence[Input],
    *,
    chunk_size: int,
    split: Split | None = None,
) -> Tensor:
    """The loss of one large batch, whose backward holds the activations of one chunk at a time.

    Each input is embedded in chunks without a graph, and `loss_fn(*outputs)` is called once. In backward,
    each chunk is run again, with the same random state, and given its rows of the outputs' gradient.

    Args:
        loss_fn: takes one output for each input, and returns a scalar.
        encoders: one encoder for all the inputs, or one for each. Pass DDP modules themselves. An encoder
            returns a tensor (rows, ...), or a tuple or dict of them.
        inputs: a tensor (rows, ...), called as `encoder(chunk)`; a mapping whose tensors share their rows,
            called as `encoder(**chunk)`; or a sequence of these. Rows may differ between ranks. In a
            mapping, a list with one entry for each row is split too.
        chunk_size: the most rows that an encoder sees at once.
        split: for inputs whose first axis is not the rows. `split(input, chunk_size)` returns the chunks.

    Collectives: those of `loss_fn` once, and one gradient reduction for each DDP encoder. An encoder with
    FSDP or SyncBatchNorm takes one handshake, and its own collectives for each chunk.
    """
    towers = read_towers(encoders, inputs, chunk_size, split)
    return loss_fn(*Encoders(towers).outputs("cached_loss", runs_backward=False))


@torch.compiler.disable
def cached_backward(
    loss_fn: Callable[..., Tensor],
    encoders: Encoder | Sequence[Encoder],
    inputs: Input | Sequence[Input],
    *,
    chunk_size: int,
    split: Split | None = None,
    scaler: GradScaler | None = None,
) -> Tensor:
    """`cached_loss` and its backward, scaled by `scaler`. Returns the loss, detached and unscaled."""
    trainer = running_trainer() if torch.is_grad_enabled() else None
    if trainer is not None and trainer.args.gradient_accumulation_steps > 1:
        raise UnsupportedError(
            "the Trainer scales the loss for accumulation: return cached_loss(...) to it instead"
        )
    towers = read_towers(encoders, inputs, chunk_size, split)
    loss = loss_fn(*Encoders(towers).outputs("cached_backward", runs_backward=True))
    if torch.is_grad_enabled():
        with torch.autocast(loss.device.type, enabled=False):
            torch.autograd.backward(loss if scaler is None else scaler.scale(loss))
    return loss.detach()
