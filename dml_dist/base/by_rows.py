"""Any function of a chunk of anchors, in memory that does not grow with the number of chunks.

Each chunk runs under ordinary autograd. Its gradient is taken at once, and its graph is dropped. Backward
only scales the gradients that were added up.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import UnsupportedError
from .autograd import Context, detached, needs_grad, refuse_double_backward
from .tally import Tally

Chunk = TypeVar("Chunk")
Given = TypeVar("Given")

CPU_CELLS = 2**20
GPU_CELLS = 2**24

# A sum is differentiated before its count is known. A loss that divides by the smallest float overflows
# unless the gradient that reaches it is as small as a mean's.
UPSTREAM = 2.0**-20


def cell_budget(like: Tensor) -> int:
    """How many cells of the anchors x references matrix a chunk should have on the device of `like`."""
    return CPU_CELLS if like.is_cpu else GPU_CELLS


def tally_by_rows(
    function: Callable[[Chunk, Given], Tally],
    chunks: Iterable[Chunk],
    inputs: Given,
    *,
    name: str,
    other_ranks_add: bool,
    reads_queue: bool = False,
) -> Tally:
    """The sum of `function(chunk, inputs)` over the chunks.

    A lone chunk keeps its graph, and so has second derivatives.

    Args:
        inputs: tuples, lists and dicts that hold every tensor whose gradient `function` needs.
        name: of the loss, for errors.
        other_ranks_add: whether this is one rank's part. Only `inputs` get the other ranks' gradient.
        reads_queue: whether `function` reads rows that are overwritten before backward.
    """
    rest = iter(chunks)
    first_two = list(islice(rest, 2))
    if len(first_two) == 1 and not reads_queue:
        tally = function(first_two[0], inputs)
        if other_ranks_add:
            _refuse_other_leaves(name, tally, tree_leaves(inputs))
        return tally

    sums = _SumsWithGradients(tree_leaves(inputs))
    leaves = tree_map_only(Tensor, sums.leaf_for, inputs)
    for chunk in chain(first_two, rest):
        tally = function(chunk, leaves)
        _refuse_other_leaves(name, tally, sums.leaves.values())
        sums.add(tally)
        del tally  # with its graph, before the next chunk's is made
    return sums.attached()


class _SumsWithGradients:
    """A running tally. Each of its sums has a running gradient for every input that needs one."""

    def __init__(self, inputs: Iterable[object]) -> None:
        self.inputs = {id(value): value for value in inputs if needs_grad(value)}
        self.leaves = {key: value.detach().requires_grad_() for key, value in self.inputs.items()}
        self.total = Tally()
        self.gradients: dict[str, list[Tensor]] = {}

    def leaf_for(self, tensor: Tensor) -> Tensor:
        return self.leaves.get(id(tensor), tensor)

    def add(self, tally: Tally) -> None:
        for name, value in tally.sums.items():
            if needs_grad(value):
                self._add_gradients(name, value)
        values = {name: detached(value) for name, value in tally.sums.items()}
        self.total.add(Tally(values, tally.counts))

    def attached(self) -> Tally:
        """The total, as a differentiable function of the inputs."""
        sums = dict(self.total.sums)
        for name, gradients in self.gradients.items():
            sums[name] = _KnownGradients.apply(sums[name], gradients, *self.inputs.values())
        return Tally(sums, self.total.counts)

    def _add_gradients(self, name: str, value: Tensor) -> None:
        leaves = list(self.leaves.values())
        if name not in self.gradients:
            self.gradients[name] = [torch.zeros_like(leaf) for leaf in leaves]
        upstream = torch.full_like(value, UPSTREAM)
        found = torch.autograd.grad(value, leaves, upstream, retain_graph=True, allow_unused=True)
        for total, gradient in zip(self.gradients[name], found, strict=True):
            if gradient is not None:
                total.add_(gradient, alpha=1 / UPSTREAM)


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


def _refuse_other_leaves(name: str, tally: Tally, inputs: Iterable[object]) -> None:
    """Raise if the tally's graph reaches a tensor that needs a gradient other than through `inputs`."""
    seen = {get_gradient_edge(tensor).node for tensor in inputs if needs_grad(tensor)}
    nodes = [get_gradient_edge(total).node for total in tally.sums.values() if needs_grad(total)]
    while nodes:
        node = nodes.pop()
        if node in seen:
            continue
        if hasattr(node, "variable"):
            raise UnsupportedError(
                f"{name} uses a tensor of shape {tuple(node.variable.shape)} that is not its own, and whose "
                "gradient would be wrong. Make the function a module, and the tensor its Parameter."
            )
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
