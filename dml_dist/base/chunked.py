"""Sums a function over chunks of anchors, in memory that does not grow with the number of chunks.

Each chunk runs under ordinary autograd. Its gradient is taken immediately, and its graph is freed. Backward
only scales the accumulated gradients.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge, saved_tensors_hooks
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import UnsupportedError
from .autograd import Context, Number, detach_number, needs_grad, refuse_double_backward

Scalars = dict[Any, Number]  # the keys are the loss's choice
Chunk = TypeVar("Chunk")
Given = TypeVar("Given")

CPU_CHUNK_SIZE = 2**20
GPU_CHUNK_SIZE = 2**24

# A chunk's sum is differentiated before the count that divides it is known. A loss that divides by the
# smallest float would overflow, unless its upstream gradient is about as small as a mean's.
UPSTREAM = 2.0**-20
# float16 would flush those gradients to zero, and GradScaler's factor only arrives in backward. So a graph
# with float16 in it gets a loss scale of its own: large at first, and smaller after each overflow.
FLOAT16_SCALE = 2.0**10
FLOAT16_SCALED_LOSS = 2.0**14  # a small loss is scaled up to at least this
BACKOFF = 16
SMALLEST_SCALE = 2.0**-60  # a gradient that is still not finite here is so at any scale


@dataclass
class PartialLoss:
    """A loss over some of the anchors, in a form that adds up over chunks and over ranks.

    A mean is kept as a sum and a count, which are divided once they are global.
    """

    sums: Scalars = field(default_factory=dict)
    counts: Scalars = field(default_factory=dict)  # these carry no gradient
    result: object = None  # a value that is final on this rank, and is not added up
    stats: dict[str, Number] = field(default_factory=dict)  # sums over the anchors, without a gradient

    @property
    def tables(self) -> tuple[Scalars, ...]:
        return self.sums, self.counts, self.stats

    def add(self, other: "PartialLoss") -> None:
        for totals, others in zip(self.tables, other.tables, strict=True):
            for name, number in others.items():
                totals[name] = totals[name] + number if name in totals else number


def at_least_one(count: Number) -> Number:
    """A divisor that makes the mean of no terms 0. A tensor stays on its device."""
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)


def chunk_budget(like: Tensor) -> int:
    """The number of scores that one chunk should have on the device of `like`."""
    return CPU_CHUNK_SIZE if like.is_cpu else GPU_CHUNK_SIZE


def sum_over_chunks(
    function: Callable[[Chunk, Given], PartialLoss],
    chunks: Iterable[Chunk],
    inputs: Given,
    *,
    name: str,
    other_ranks_add: bool,
    may_keep_graph: bool = True,
) -> PartialLoss:
    """The sum of `function(chunk, inputs)` over the chunks.

    Args:
        inputs: tuples, lists and dicts that hold every tensor whose gradient `function` needs.
        name: the loss's name, for error messages.
        other_ranks_add: whether the result is summed over ranks. Only `inputs` then get a correct gradient,
            so `function` may use no other tensor that requires grad.
        may_keep_graph: whether a single chunk keeps its graph, and so has second derivatives.
    """
    rest = iter(chunks)
    first_two = list(islice(rest, 2))
    if len(first_two) == 1 and may_keep_graph:
        partial_loss = function(first_two[0], inputs)
        if other_ranks_add:
            _nodes_of(name, partial_loss, _by_node(tree_leaves(inputs)))
        return partial_loss

    sums = _SumsWithGradients(name, tree_leaves(inputs))
    leaves = tree_map_only(Tensor, sums.leaf_for, inputs)
    with untracked_by_checkpoints():
        for chunk in chain(first_two, rest):
            while not sums.try_to_add(function(chunk, leaves)):
                pass  # float16 overflowed, and the loss scale is lower now
        return sums.attached()


def untracked_by_checkpoints() -> saved_tensors_hooks:
    """For a graph that ends within the body. An enclosing activation checkpoint would take its saved tensors,
    and run its whole region again when we ask for them.
    """
    return saved_tensors_hooks(_pack, _unpack)


class _SumsWithGradients:
    """A running PartialLoss. Each of its sums has a running gradient for every input that needs one."""

    def __init__(self, name: str, inputs: Iterable[object]) -> None:
        self.name = name
        self.inputs = {id(value): value for value in inputs if needs_grad(value)}
        self.leaves = {key: value.detach().requires_grad_() for key, value in self.inputs.items()}
        self.leaves_by_node = _by_node(self.leaves.values())
        self.largest_scale = 1 / SMALLEST_SCALE
        self.total = PartialLoss()
        self.gradients: dict[str, dict[int, Tensor]] = {}  # for each sum, by the id of the leaf

    def leaf_for(self, tensor: Tensor) -> Tensor:
        return self.leaves.get(id(tensor), tensor)

    def try_to_add(self, partial_loss: PartialLoss) -> bool:
        """Differentiate one chunk and add it. Returns False, and adds nothing, if float16 overflowed."""
        nodes = _nodes_of(self.name, partial_loss, self.leaves_by_node)
        reached = [leaf for node, leaf in self.leaves_by_node.items() if node in nodes]
        has_float16 = any(map(_uses_float16, nodes))
        trained = {name: value for name, value in partial_loss.sums.items() if needs_grad(value)}
        results = []
        for number, (name, value) in enumerate(trained.items(), 1):
            scale = self._float16_scale(value.item()) if has_float16 else UPSTREAM
            upstream = torch.full_like(value, scale)
            is_needed_again = number < len(trained)
            gradients = torch.autograd.grad(value, reached, upstream, is_needed_again, allow_unused=True)
            if has_float16 and scale > SMALLEST_SCALE and value.isfinite() and not _are_finite(gradients):
                self.largest_scale = scale / BACKOFF
                return False
            results.append((name, gradients, scale))
        for name, gradients, scale in results:
            self._add_gradients(name, reached, gradients, scale)
        values = {name: detach_number(value) for name, value in partial_loss.sums.items()}
        self.total.add(replace(partial_loss, sums=values))
        return True

    def _float16_scale(self, loss: float) -> float:
        size = abs(loss) if math.isfinite(loss) and loss != 0 else torch.finfo(torch.float32).eps
        wanted = max(FLOAT16_SCALE, FLOAT16_SCALED_LOSS / size)
        return 2.0 ** math.floor(math.log2(min(wanted, self.largest_scale)))

    def attached(self) -> PartialLoss:
        """The total, as a differentiable function of the inputs."""
        sums = dict(self.total.sums)
        for name, gradients in self.gradients.items():
            sums[name] = _KnownGradients.apply(sums[name], [*gradients.values()], *self.inputs.values())
        return replace(self.total, sums=sums)

    def _add_gradients(
        self, name: str, leaves: list[Tensor], gradients: Sequence[Tensor | None], scale: float
    ) -> None:
        if name not in self.gradients:
            self.gradients[name] = {id(leaf): torch.zeros_like(leaf) for leaf in self.leaves.values()}
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None:
                self.gradients[name][id(leaf)].add_(gradient, alpha=1 / scale)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, value: Tensor, gradients: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        return None, None, *(known * upstream for known in ctx.saved_tensors)


def _by_node(inputs: Iterable[object]) -> dict[Node, Tensor]:
    return {get_gradient_edge(tensor).node: tensor for tensor in inputs if needs_grad(tensor)}


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    tensor, version = packed
    if tensor._version != version:  # autograd skips this check wherever there are hooks
        raise RuntimeError("a tensor that the loss needs for its gradient has been modified in place")
    return tensor


def _are_finite(gradients: Iterable[Tensor | None]) -> bool:
    return all(gradient is None or gradient.isfinite().all() for gradient in gradients)


def _uses_float16(node: Any) -> bool:
    """A compiled function is a single node, whose precision shows only in what it has saved."""
    tensors = [*node._input_metadata, *getattr(node, "saved_tensors", ())]
    return any(tensor is not None and tensor.dtype == torch.float16 for tensor in tensors)


def _nodes_of(name: str, partial_loss: PartialLoss, inputs: Mapping[Node, Tensor]) -> set[Node]:
    """The graph's nodes down to `inputs`. Raises if it reaches any other tensor that requires grad."""
    seen = set()
    nodes = [get_gradient_edge(total).node for total in partial_loss.sums.values() if needs_grad(total)]
    while nodes:
        node = nodes.pop()
        if node in seen:
            continue
        seen.add(node)
        if node in inputs:
            continue
        if hasattr(node, "variable"):
            raise UnsupportedError(
                f"{name} uses a tensor of shape {tuple(node.variable.shape)} that is not its own, and whose "
                "gradient would be wrong. Make the function a module, and the tensor its Parameter; or give "
                "it to a RowLoss as a keyword argument."
            )
        nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return seen
