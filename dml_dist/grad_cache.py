"""Gradient accumulation that keeps every negative (Gao et al., 2021)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from .base.checks import require_positive_int
from .base.random_state import RandomState, current_state, replaying
from .errors import InputError, InputTypeError

Encoder = Callable[..., Tensor]
Batch = Tensor | Mapping[str, Any]


def cached_backward(
    loss_fn: Callable[..., Tensor],
    encoders: Encoder | Sequence[Encoder],
    inputs: Batch | Sequence[Batch],
    *,
    chunk_size: int,
    scaler: GradScaler | None = None,
) -> Tensor:
    """Accumulate the gradients of one large batch while holding the activations of one chunk.

    Each input is embedded in chunks without a graph; `loss_fn(*embeddings)` is called once; then each
    chunk is run again, with the same random state, and given its rows of the embeddings' gradient.

    Args:
        loss_fn: takes one (rows, ...) tensor for each input, and returns a scalar.
        encoders: one encoder for all the inputs, or one for each. Pass DDP modules themselves.
        inputs: a tensor (rows, ...), called as `encoder(chunk)`; a mapping whose tensors share their rows,
            called as `encoder(**chunk)`; or a sequence of these. Rows may differ between ranks.
        chunk_size: the most rows that an encoder sees at once.
        scaler: scales the loss before backward.

    Returns the loss, detached and unscaled.
    Collectives: those of `loss_fn` once, and one gradient reduction for each DDP encoder.
    """
    towers = _read_towers(encoders, inputs, chunk_size)
    embeddings = [tower.embed() for tower in towers]
    torch.clear_autocast_cache()  # it now holds casts of the weights that have no graph
    loss = loss_fn(*embeddings)
    _backward([loss if scaler is None else scaler.scale(loss)], [None])

    pending = [(t, rows.grad) for t, rows in zip(towers, embeddings, strict=True) if rows.grad is not None]
    last_use = {id(tower.encoder): tower for tower, _ in pending}
    for tower, gradient in pending:
        tower.replay(gradient, reduce=last_use[id(tower.encoder)] is tower)
    upstream = [(source, leaf.grad) for t in towers for source, leaf in t.cuts if leaf.grad is not None]
    if upstream:
        _backward(*zip(*upstream, strict=True))
    return loss.detach()


@dataclass
class _Tower:
    """One input with its encoder."""

    encoder: Encoder
    chunks: list[Batch]
    cuts: list[tuple[Tensor, Tensor]]  # inputs that need a gradient, and the leaves that stand for them
    devices: set[torch.device]
    states: list[RandomState] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)

    def embed(self) -> Tensor:
        outputs = []
        with torch.no_grad():
            for chunk in self.chunks:
                self.states.append(current_state(self.devices))
                output = self._encode(chunk)
                if not isinstance(output, Tensor):
                    raise InputTypeError(f"an encoder must return a tensor, not {type(output).__name__}")
                outputs.append(output.clone())  # a view, such as the first token, would keep all its base
        self.rows = [len(output) for output in outputs]
        frozen = isinstance(self.encoder, nn.Module) and not _trainable(self.encoder) and not self.cuts
        return torch.cat(outputs).requires_grad_(not frozen)

    def replay(self, gradient: Tensor, reduce: bool) -> None:
        steps = list(zip(self.chunks, self.states, gradient.split(self.rows), strict=True))
        no_sync = getattr(self.encoder, "no_sync", nullcontext)
        with _running_statistics_kept(self.encoder):
            for number, (chunk, state, rows) in enumerate(steps, start=1):
                reducing = reduce and number == len(steps)
                with nullcontext() if reducing else no_sync():
                    with replaying(state):
                        outputs, gradients = [self._encode(chunk)], [rows]
                    if not outputs[0].requires_grad:
                        return
                    if reducing and getattr(self.encoder, "find_unused_parameters", True) is False:
                        # DDP waits for all its parameters, also those that only the loss or another
                        # input has used.
                        outputs += _trainable(self.encoder)
                        gradients += [weight.new_zeros(()).expand_as(weight) for weight in outputs[1:]]
                    _backward(outputs, gradients)

    def _encode(self, chunk: Batch) -> Tensor:
        return self.encoder(chunk) if isinstance(chunk, Tensor) else self.encoder(**chunk)


def _read_towers(encoders: Any, inputs: Any, chunk_size: int) -> list[_Tower]:
    require_positive_int("chunk_size", chunk_size)
    batches = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    several = isinstance(encoders, list | tuple | nn.ModuleList)
    modules = list(encoders) if several else [encoders] * len(batches)
    if len(modules) != len(batches) or not batches:
        raise InputError(f"encoders has {len(modules)} entries, but inputs has {len(batches)}")
    return [_read_tower(encoder, batch, chunk_size) for encoder, batch in zip(modules, batches, strict=True)]


def _read_tower(encoder: Encoder, batch: Any, chunk_size: int) -> _Tower:
    if not isinstance(batch, Tensor | Mapping):
        raise InputTypeError(f"an input must be a tensor or a mapping, not {type(batch).__name__}")
    fields = {"": batch} if isinstance(batch, Tensor) else dict(batch)
    tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor) and value.ndim}
    rows = {name: len(value) for name, value in tensors.items()}
    if len(set(rows.values())) != 1:
        raise InputError(f"an input needs tensors with equally many rows, but has {rows}")
    leaves = {name: value.detach().requires_grad_(value.requires_grad) for name, value in tensors.items()}
    # An empty batch is one empty chunk, so that this rank still takes part in DDP's collectives.
    parts = zip(*(leaf.split(chunk_size) for leaf in leaves.values()), strict=True)
    chunks = [fields | dict(zip(leaves, part, strict=True)) for part in parts]
    weights = encoder.parameters() if isinstance(encoder, nn.Module) else ()
    devices = {tensor.device for tensor in (*tensors.values(), *weights)}
    if torch.cuda.is_initialized():  # an encoder that is a plain function may move its input there
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return _Tower(
        encoder,
        [chunk[""] if isinstance(batch, Tensor) else chunk for chunk in chunks],
        [(tensors[name], leaf) for name, leaf in leaves.items() if leaf.requires_grad],
        devices,
    )


def _trainable(encoder: Any) -> list[Tensor]:
    return [weight for weight in encoder.parameters() if weight.requires_grad]


def _backward(outputs: Sequence[Tensor], gradients: Sequence[Any]) -> None:
    with torch.autocast(outputs[0].device.type, enabled=False):
        torch.autograd.backward(outputs, gradients)


@contextmanager
def _running_statistics_kept(encoder: Encoder) -> Iterator[None]:
    """The first pass has already shown every chunk to BatchNorm."""
    modules = encoder.modules() if isinstance(encoder, nn.Module) else ()
    norms = [module for module in modules if getattr(module, "track_running_stats", False)]
    saved = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers(recurse=False)]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.copy_(value)
