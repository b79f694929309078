"""Runs a copy of a user's module in float64 and without dropout, so that two right runs agree closely."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed import ProcessGroup
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ..base.random_state import RandomState, current_state, replay_rng, seed_rng
from ..comm.collectives import all_gather, global_arange
from ..comm.groups import Group, rank_and_size
from ..comm.module import GroupModule

NARROWING_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
DROPOUTS = (
    torch.dropout,
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
)


def float64_copy(module: nn.Module) -> nn.Module:
    module = copy.deepcopy(module).cpu().double()
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, Tensor) and value.is_floating_point():  # neither a parameter nor a buffer
                value.data = value.data.to("cpu", torch.float64)
        if isinstance(part, GroupModule) and not _is_subgroup(part.group):
            part.group = None  # it may be an NCCL group, or one of another process
        elif isinstance(part, nn.SyncBatchNorm):
            part.__class__ = _GatheringBatchNorm  # type: ignore[assignment]
        elif isinstance(part, nn.MultiheadAttention | nn.RNNBase):
            part.dropout = 0.0
    return module


@contextmanager
def seeded_float64() -> Iterator[RandomState]:
    """For the body only: seeds the generators, computes in float64, and turns dropout off."""
    dtype = torch.get_default_dtype()
    with replay_rng(current_state([])):
        seed_rng(0, torch.device("cpu"))
        torch.set_default_dtype(torch.float64)
        try:
            with _Float64WithoutDropout():
                yield current_state([])
        finally:
            torch.set_default_dtype(dtype)


def run_backward(loss: Tensor) -> None:
    """From a tensor, backward would suspend `seeded_float64`, which an activation checkpoint needs there."""
    torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])


class _Float64WithoutDropout(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in DROPOUTS:
            return args[0]
        if function in NARROWING_CASTS:
            function = Tensor.double
        elif function is functional.scaled_dot_product_attention:
            if len(args) > 4:
                args = *args[:4], 0.0, *args[5:]
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        elif function is not Tensor.view:  # which reads the same bytes as another dtype
            args = [_widened(value) for value in args]
            kwargs = {name: _widened(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _widened(argument: object) -> object:
    if argument is torch.FloatTensor:
        return torch.DoubleTensor
    return torch.float64 if isinstance(argument, torch.dtype) and argument.is_floating_point else argument


def _is_subgroup(group: Group) -> bool:
    return isinstance(group, ProcessGroup) and group.size() < rank_and_size()[1]


class _GatheringBatchNorm(_BatchNorm):
    """Computes what SyncBatchNorm does, which has no CPU implementation."""

    def _check_input_dim(self, rows: Tensor) -> None:
        pass

    def forward(self, rows: Tensor) -> Tensor:
        if not self.training:
            return super().forward(rows)
        return super().forward(all_gather(rows))[global_arange(len(rows))]
