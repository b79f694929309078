"""An optimizer's state for sharded class weights.

A checkpoint would take the ranks' states for copies of one, and keep only that. So each such tensor says
which part it is, which survives copying, and stands in the optimizer's state dict as a Piece.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..base.interpreter import around_every_optimizer_step, live_optimizers
from ..comm.collecting import for_state_dict
from ..comm.pieces import CUT, group_of, is_shard, label, own_part, unpacked
from ..errors import CheckpointError

_has_shards = False  # True once this process has a sharded head


def watch_optimizer_steps() -> None:
    """From now on, fit each optimizer's state to its shards around each of its steps."""
    global _has_shards
    _has_shards = True
    around_every_optimizer_step(_fit)


def fit_live_optimizers() -> None:
    for optimizer in live_optimizers() if _has_shards else ():
        with suppress(CheckpointError):  # that optimizer's next step raises it
            _fit(optimizer)


def _sharded(optimizer: Optimizer) -> Iterator[tuple[int, nn.Parameter]]:
    weights = (weight for group in vars(optimizer).get("param_groups", ()) for weight in group["params"])
    return ((number, weight) for number, weight in enumerate(weights) if is_shard(weight))


def _fit(optimizer: Optimizer, *_: object) -> None:
    """What was loaded, or made before the classes were dealt out, becomes this rank's plain columns."""
    for _number, weight in _sharded(optimizer):
        if CUT not in vars(optimizer):
            vars(optimizer)[CUT] = optimizer.register_state_dict_post_hook(_mark_pieces)
        cut, state = getattr(weight, CUT), optimizer.state.get(weight, {})
        for name, value in state.items():
            is_whole = isinstance(value, Tensor) and value.shape[1:] == (cut.length,)
            if is_whole or unpacked(value)[0] is not None:
                state[name] = value = own_part(cut, value, f"the optimizer's {name}")
            if _has_a_value_for_each_column(value, weight):
                label(value, cut)


def _mark_pieces(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for number, weight in _sharded(optimizer):
        if number in saved["state"]:
            state = saved["state"][number] = dict(saved["state"][number])  # a copy of the optimizer's own
            for name, value in state.items():
                cut, local = unpacked(value)
                if cut is not None or _has_a_value_for_each_column(value, weight):
                    group = group_of(weight)
                    state[name] = for_state_dict(local.detach(), cut or getattr(weight, CUT), group)


def _has_a_value_for_each_column(value: object, weight: Tensor) -> bool:
    return type(value) is Tensor and value.shape[1:] == weight.shape[1:]
