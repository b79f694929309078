"""Any function of a chunk of anchors, in memory that does not grow with the number of chunks.

Each chunk runs under ordinary autograd. Its gradient is taken at once, and its graph is dropped. Backward
only scales the gradients that were added up.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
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
    may_keep_graph: bool = True,
) -> Tally:
    """The sum of `function(chunk, inputs)` over the chunks.

    Args:
        inputs: tuples, lists and dicts that hold every tensor whose gradient `function` needs.
        name: of the loss, for errors.
        other_ranks_add: whether this is one rank's part. Only `inputs` get the other ranks' gradient.
        may_keep_graph: whether a lone chunk keeps its graph, and so has second derivatives.
    """
    rest = iter(chunks)
    first_two = list(islice(rest, 2))
    if len(first_two) == 1 and may_keep_graph:
        tally = function(first_two[0], inputs)
        if other_ranks_add:
            _inputs_reached(name, tally, _by_node(tree_leaves(inputs)))
        return tally

    sums = _SumsWithGradients(tree_leaves(inputs))
    leaves = tree_map_only(Tensor, sums.leaf_for, inputs)
    by_node = _by_node(sums.leaves.values())
    for chunk in chain(first_two, rest):
        tally = function(chunk, leaves)
        sums.add(tally, _inputs_reached(name, tally, by_node))
        del tally  # with its graph, before the next chunk's is made
    return sums.attached()


class _SumsWithGradients:
    """A running tally. Each of its sums has a running gradient for every input that needs one."""

    def __init__(self, inputs: Iterable[object]) -> None:
        self.inputs = {id(value): value for value in inputs if needs_grad(value)}
        self.leaves = {key: value.detach().requires_grad_() for key, value in self.inputs.items()}
        self.total = Tally()
        self.gradients: dict[str, dict[int, Tensor]] = {}  # for each sum, by the id of the leaf

    def leaf_for(self, tensor: Tensor) -> Tensor:
        return self.leaves.get(id(tensor), tensor)

    def add(self, tally: Tally, reached: list[Tensor]) -> None:
        """`reached` are the leaves in the tally's graph."""
        trained = {name: value for name, value in tally.sums.items() if needs_grad(value)}
        for number, (name, value) in enumerate(trained.items(), 1):
            upstream = torch.full_like(value, UPSTREAM)
            is_needed_again = number < len(trained)
            found = torch.autograd.grad(value, reached, upstream, is_needed_again, allow_unused=True)
            self._add_gradients(name, reached, found)
        values = {name: detached(value) for name, value in tally.sums.items()}
        self.total.add(replace(tally, sums=values))

    def attached(self) -> Tally:
        """The total, as a differentiable function of the inputs."""
        sums = dict(self.total.sums)
        for name, gradients in self.gradients.items():
            sums[name] = _KnownGradients.apply(sums[name], [*gradients.values()], *self.inputs.values())
        return replace(self.total, sums=sums)

    def _add_gradients(self, name: str, leaves: list[Tensor], found: Sequence[Tensor | None]) -> None:
        if name not in self.gradients:
            self.gradients[name] = {id(leaf): torch.zeros_like(leaf) for leaf in self.leaves.values()}
        for leaf, gradient in zip(leaves, found, strict=True):
            if gradient is not None:
                self.gradients[name][id(leaf)].add_(gradient, alpha=1 / UPSTREAM)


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


def _inputs_reached(name: str, tally: Tally, inputs: Mapping[Node, Tensor]) -> list[Tensor]:
    """Those in the tally's graph. Raises if that reaches any other tensor that needs a gradient."""
    reached, seen = [], set()
    nodes = [get_gradient_edge(total).node for total in tally.sums.values() if needs_grad(total)]
    while nodes:
        node = nodes.pop()
        if node in seen:
            continue
        seen.add(node)
        if node in inputs:
            reached.append(inputs[node])
            continue
        if hasattr(node, "variable"):
            raise UnsupportedError(
                f"{name} uses a tensor of shape {tuple(node.variable.shape)} that is not its own, and whose "
                "gradient would be wrong. Make the function a module, and the tensor its Parameter; or give "
                "it to a RowLoss as a keyword argument."
            )
        nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return reached
