"""A tower is one input with its encoder. It runs once without a graph, and is replayed in backward."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..base.checks import require_positive_int
from ..base.modules import override_attributes
from ..base.random_state import RandomState, current_state, replay_rng, restore_rng
from ..errors import InputError
from .chunks import ChunkedOutput, InputChunk, Split, read_outputs, split_into_chunks


class Tower:
    def __init__(self, encoder: Callable[..., Any], chunks: list[InputChunk]) -> None:
        self.encoder = encoder
        self.chunks = chunks
        self.tensors = [tensor for chunk in chunks for tensor in chunk.tensors]
        known = [*self.tensors, *(encoder.parameters() if isinstance(encoder, nn.Module) else ())]
        self.is_frozen = isinstance(encoder, nn.Module) and not any(tensor.requires_grad for tensor in known)
        self.devices = {tensor.device for tensor in known} | {torch.device("cpu")}
        if torch.cuda.is_initialized():  # an encoder that is a plain function may move its input there
            self.devices.add(torch.device("cuda", torch.cuda.current_device()))
        self.autocasts = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in {device.type for device in self.devices}
        }
        self.states: list[RandomState] = []
        self.buffers: dict[tuple[nn.Module, str], Tensor] = {}
        self.modes: dict[tuple[nn.Module, str], bool] = {}
        self.outputs: list[ChunkedOutput] = []

    def save_state(self, module: nn.Module) -> None:
        """Saves the module's mode and buffers before the first chunk. Either may change before the replay."""
        for part in module.modules():
            self.modes.setdefault((part, "training"), part.training)
            for name, buffer in part.named_buffers(recurse=False):
                if (part, name) not in self.buffers:
                    self.buffers[part, name] = buffer.clone()

    @torch.no_grad()
    def embed(self) -> list[Tensor]:
        """The tensors of the encoder's output, for all the rows."""
        by_chunk = []
        for chunk in self.chunks:
            self.states.append(current_state(self.devices))
            restore_rng(self.states[-1])  # cuDNN's dropout follows the generator only once that has been set
            leaves, self.structure = _flatten(chunk.encode(self.encoder, chunk.tensors))
            # Clone, since a view such as the first token would keep its whole base alive.
            by_chunk.append([leaf.clone() for leaf in leaves if isinstance(leaf, Tensor)])
        self.leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.outputs = read_outputs(by_chunk, [chunk.rows for chunk in self.chunks])
        return [output.whole() for output in self.outputs]

    def rebuild_output(self, tensors: Sequence[Tensor]) -> Any:
        """The encoder's output structure, filled with `tensors`."""
        given = iter(tensors)
        leaves = [next(given) if leaf is Tensor else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.structure)

    def replay(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Run backward through each chunk. Returns the gradients of `tensors`."""
        if all(gradient is None for gradient in gradients):
            return [None] * len(self.tensors)
        by_output = [output.by_chunk(whole) for output, whole in zip(self.outputs, gradients, strict=True)]
        state = self.modes | {key: buffer.clone() for key, buffer in self.buffers.items()}
        result = []
        with torch.enable_grad(), override_attributes(state), _autocasts(dict.fromkeys(self.autocasts)):
            for number, chunk_gradients in enumerate(zip(*by_output, strict=True)):
                result += self._replay_chunk(number, chunk_gradients)
        return result

    def replay_matched(self) -> bool:
        """Whether the last replay reproduced the first pass's outputs. Syncs the device."""
        is_exact = self.autocasts == {"cpu": None}
        return all(output.replay_matched(is_exact) for output in self.outputs)

    def _replay_chunk(self, number: int, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        chunk = self.chunks[number]
        inputs = [
            keep_own_gradient(tensor.detach().requires_grad_(tensor.requires_grad))
            for tensor in chunk.tensors
        ]
        with replay_rng(self.states[number]), _autocasts(self.autocasts):
            leaves, _ = _flatten(chunk.encode(self.encoder, inputs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        roots, upstream = [], []
        for output, tensor, gradient in zip(self.outputs, tensors, gradients, strict=True):
            if gradient is not None and tensor.requires_grad:
                output.compare(number, tensor, gradient)
                roots.append(tensor)
                upstream.append(gradient)
        if roots:
            torch.autograd.backward(roots, upstream)
        return [tensor.grad for tensor in inputs]


def keep_own_gradient(leaf: Tensor) -> Tensor:
    """Returns `leaf`, whose `.grad` will be a copy of its first gradient.

    Autograd would keep that gradient itself, which under CUDA graphs the next chunk overwrites.
    """
    if leaf.requires_grad:
        reference = weakref.ref(leaf)
        leaf.register_hook(lambda grad: grad.clone() if getattr(reference(), "grad", None) is None else grad)
    return leaf


def read_towers(encoders: Any, inputs: Any, chunk_size: int, split: Split | None) -> list[Tower]:
    require_positive_int("chunk_size", chunk_size)
    batches = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    several = isinstance(encoders, list | tuple | nn.ModuleList)
    callables = list(encoders) if several else [encoders] * len(batches)
    if len(callables) != len(batches) or not batches:
        raise InputError(f"encoders has {len(callables)} entries, but inputs has {len(batches)}")
    pairs = zip(callables, batches, strict=True)
    return [Tower(encoder, split_into_chunks(batch, chunk_size, split)) for encoder, batch in pairs]


def _flatten(output: Any) -> tuple[list[Any], Any]:
    is_opaque_mapping = isinstance(output, Mapping) and not isinstance(output, dict)
    return tree_flatten(dict(output) if is_opaque_mapping else output)


@contextmanager
def _autocasts(dtypes: Mapping[str, torch.dtype | None]) -> Iterator[None]:
    """For each kind of device: autocast to that dtype, or none."""
    with ExitStack() as stack:
        for kind, dtype in dtypes.items():
            stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        yield
