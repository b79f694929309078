"""One input with its encoder: the pass without a graph, and its replay."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..base.checks import require_positive_int
from ..base.overrides import overriding
from ..base.random_state import RandomState, current_state, replaying, restore
from ..errors import InputError, InputTypeError


class Tower:
    def __init__(self, encoder: Callable[..., Any], batch: Any, chunk_size: int) -> None:
        if not isinstance(batch, Tensor | Mapping):
            raise InputTypeError(f"an input must be a tensor or a mapping, not {type(batch).__name__}")
        self.encoder, self.by_keyword = encoder, not isinstance(batch, Tensor)
        self.fields = dict(batch) if isinstance(batch, Mapping) else {"": batch}
        self.tensors = {name: value for name, value in self.fields.items() if isinstance(value, Tensor)}
        rows = {name: len(value) for name, value in self.tensors.items() if value.ndim}
        if len(set(rows.values())) != 1:
            raise InputError(f"an input needs tensors with equally many rows, but has {rows}")
        # An empty batch is one empty chunk, so that this rank still takes part in DDP's collectives.
        self.spans = [
            slice(start, start + chunk_size) for start in range(0, max(*rows.values(), 1), chunk_size)
        ]
        weights = encoder.parameters() if isinstance(encoder, nn.Module) else ()
        self.devices = {tensor.device for tensor in (*self.tensors.values(), *weights)}
        if torch.cuda.is_initialized():  # an encoder that is a plain function may move its input there
            self.devices.add(torch.device("cuda", torch.cuda.current_device()))
        self.autocasts = [
            (kind, torch.get_autocast_dtype(kind))
            for kind in {device.type for device in self.devices}
            if torch.is_autocast_enabled(kind)
        ]
        self.states: list[RandomState] = []
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}

    def remember(self, module: nn.Module) -> None:
        """Its buffers as the first chunk finds them, since a forward may both read and change them."""
        for part in module.modules():
            for name, buffer in part.named_buffers(recurse=False):
                if (part, name) not in self.buffers:
                    self.buffers[part, name] = buffer.clone()

    @torch.no_grad()
    def embed(self) -> list[Tensor]:
        """The tensors of the encoder's output, for all the rows. A scalar is the first chunk's."""
        chunks = []
        for span in self.spans:
            self.states.append(current_state(self.devices))
            restore(self.states[-1])  # cuDNN's dropout follows the generator only once that has been set
            self.leaves, self.structure = self._encode(self._chunk(span))
            # A view, such as the first token, would keep all of its base.
            chunks.append([leaf.clone() for leaf in self.leaves if isinstance(leaf, Tensor)])
        self.leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        shapes = {tuple(tuple(part.shape[1:]) for part in chunk) for chunk in chunks}
        if len(shapes) > 1 or not chunks[0]:
            raise InputError(
                f"an encoder must return tensors of one shape for each row, not {sorted(shapes)}"
            )
        columns = list(zip(*chunks, strict=True))
        self.rows = [[len(part) for part in column] if column[0].ndim else None for column in columns]
        return [torch.cat(column) if column[0].ndim else column[0] for column in columns]

    def rebuilt(self, tensors: Sequence[Tensor]) -> Any:
        """The encoder's output, with these in place of those of `embed`."""
        given = iter(tensors)
        return tree_unflatten(
            [next(given) if leaf is Tensor else leaf for leaf in self.leaves], self.structure
        )

    def replay(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Run backward through each chunk. Returns the gradients of the input's tensors."""
        found: dict[str, Tensor] = {}
        by_output = [self._by_chunk(whole, rows) for whole, rows in zip(gradients, self.rows, strict=True)]
        with torch.enable_grad(), overriding({key: buffer.clone() for key, buffer in self.buffers.items()}):
            for number, (span, state) in enumerate(zip(self.spans, self.states, strict=True)):
                chunk = self._chunk(span)
                with replaying(state), ExitStack() as stack:
                    for kind, dtype in self.autocasts:
                        stack.enter_context(torch.autocast(kind, dtype))
                    outputs = [leaf for leaf in self._encode(chunk)[0] if isinstance(leaf, Tensor)]
                pairs = [
                    (output, by_chunk[number])
                    for output, by_chunk in zip(outputs, by_output, strict=True)
                    if by_chunk is not None and output.requires_grad
                ]
                if pairs:
                    torch.autograd.backward(*zip(*pairs, strict=True))
                del outputs, pairs  # with what the outputs that got no gradient keep alive
                for name, leaf in chunk.items():
                    if leaf.grad is not None:
                        total = found[name] = (
                            found[name] if name in found else torch.zeros_like(self.tensors[name])
                        )
                        (total[span] if total.ndim else total).add_(leaf.grad)
        return [found.get(name) for name in self.tensors]

    def _by_chunk(self, gradient: Tensor | None, rows: list[int] | None) -> Sequence[Tensor] | None:
        """Each chunk's part of an output's gradient. A scalar's all goes to the first chunk."""
        if gradient is None:
            return None
        return gradient.split(rows) if rows else [gradient, *[gradient * 0] * (len(self.spans) - 1)]

    def _chunk(self, span: slice) -> dict[str, Tensor]:
        return {
            name: (value[span] if value.ndim else value).detach().requires_grad_(value.requires_grad)
            for name, value in self.tensors.items()
        }

    def _encode(self, chunk: dict[str, Tensor]) -> tuple[list[Any], Any]:
        fields = self.fields | {name: value.clone() for name, value in chunk.items()}  # it may change them
        output = self.encoder(**fields) if self.by_keyword else self.encoder(fields[""])
        return tree_flatten(
            dict(output) if isinstance(output, Mapping) and not isinstance(output, dict) else output
        )


def read_towers(encoders: Any, inputs: Any, chunk_size: int) -> list[Tower]:
    require_positive_int("chunk_size", chunk_size)
    batches = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    several = isinstance(encoders, list | tuple | nn.ModuleList)
    callables = list(encoders) if several else [encoders] * len(batches)
    if len(callables) != len(batches) or not batches:
        raise InputError(f"encoders has {len(callables)} entries, but inputs has {len(batches)}")
    return [Tower(encoder, batch, chunk_size) for encoder, batch in zip(callables, batches, strict=True)]
