"""Runs a trainer's encoder on this rank's share of a batch, and gathers its output."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

from ...base.autograd import is_in_backward, needs_grad
from ...base.checks import describe_tensor
from ...base.modules import Attributes
from ...base.random_state import per_rank_rng
from ...base.tensors import even_share
from ...comm.batch_norm import GlobalStatistics, local_forward
from ...comm.communicator import Communicator, padding_only
from ...comm.gradients import attach_replicated_gradient
from ...comm.groups import as_one_process, rank_and_size
from ...comm.handshake import handshake
from ...comm.payload import LocalRows, gather_rows
from ...errors import UnsupportedError


class SplitEncoder:
    """`on_share` and `on_global_batch` call a function that treats each row on its own, but for BatchNorm."""

    def __init__(self, call: str, device: torch.device) -> None:
        self.call = call
        self.device = device
        self.is_padding = False  # whether this rank's share is only padding
        self._is_running = False

    def on_global_batch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.ndim]
        # Inputs that need a gradient need all of it on every rank.
        if self._is_running or not tensors or not len(tensors[0]) or any(map(needs_grad, tensors)):
            return function(*args, **kwargs)
        rows = len(tensors[0])
        with as_one_process(False):
            share = even_share(rows, *rank_and_size())
        self.is_padding = share.start == share.stop

        def narrow(tensor: Tensor) -> Tensor:
            return tensor[slice(1) if self.is_padding else share] if tensor.shape[:1] == (rows,) else tensor

        args, kwargs = tree_map_only(Tensor, narrow, (args, kwargs))
        return self.on_share(function, *args, **kwargs)

    def on_share(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Returns the output for the global batch. Collectives: a handshake and a gather for each tensor."""
        if self._is_running:
            return function(*args, **kwargs)
        self._is_running = True
        try:
            with as_one_process(False):
                with per_rank_rng(rank_and_size()[0], self.device), padding_only(self.is_padding):
                    output = function(*args, **kwargs)
                return tree_map_only(Tensor, self._gather, output)
        finally:
            self._is_running = False

    def batch_norms(self, models: Iterable[nn.Module]) -> Attributes:
        """Overrides with which BatchNorm layers use the global batch's statistics."""
        layers = {part for model in models for part in model.modules() if isinstance(part, _BatchNorm)}
        return {(layer, "forward"): partial(self._normalize, local_forward(layer)) for layer in layers}

    def _normalize(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if not self._is_running and not is_in_backward():  # in backward, an activation checkpoint runs it
            return forward(*args, **kwargs)
        with as_one_process(False), padding_only(self.is_padding), GlobalStatistics():
            return forward(*args, **kwargs)

    def _gather(self, output: Tensor) -> Tensor:
        """Every rank goes on to compute the whole loss, so backward needs no collective."""
        with Communicator(self.call, None, None, output) as comm:
            with handshake(comm, "(gathering the embeddings)") as header:
                if output.ndim == 0:
                    raise UnsupportedError(
                        "the trunk returns a scalar, which would cover one rank's rows only"
                    )
                rows = output[:0] if self.is_padding else output
                header.must_match |= describe_tensor("embeddings", rows) | {"training": rows.requires_grad}
                header.per_rank = {"rows": len(rows)}
            local = LocalRows(rows, header.gathered()["rows"])
            (gathered,) = gather_rows(comm, [local])
        return attach_replicated_gradient(comm, local, gathered) if rows.requires_grad else gathered
