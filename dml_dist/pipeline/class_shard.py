"""A loss's class weights, of which each rank keeps a run of columns: with their optimizer state."""

from typing import Any

import torch
from torch import Tensor, nn

from ..base.cuts import Cut
from ..base.interpreter import before_every_optimizer_step
from ..comm import wrappers
from ..comm.channel import Channel
from ..comm.collecting import dealt_columns
from ..comm.pieces import Piece, own_part
from ..errors import UnsupportedError

CUT = "_dml_dist_cut"  # an attribute of the loss, which is copied with it, and of its W


def cut_of(loss: Any) -> Cut | None:
    return vars(loss).get(CUT)


def deal(channel: Channel, loss: Any) -> None:
    """Keep this rank's columns of the first rank's `W`, unless that is done. The Parameter stays the same."""
    cut = cut_of(loss)
    if cut is None and channel.size > 1:
        loss.W.data, vars(loss)[CUT] = dealt_columns(channel, loss.W.detach())
        loss.W.grad = None
    if cut_of(loss) is not None:
        setattr(loss.W, CUT, cut_of(loss))
        # A checkpoint would take the ranks' optimizer states for copies of one, and keep only that.
        before_every_optimizer_step(_before_step)


def check(loss: Any, rank: int, ranks: int, sharded: bool) -> None:
    cut = cut_of(loss)
    if cut is not None and (not sharded or cut != Cut.evenly(1, 0, cut.length, rank, ranks)):
        cut.require_whole("this loss")
    if ranks > 1 and wrappers.is_reduced(loss):
        raise UnsupportedError(
            "a sharded loss is inside a DDP module, which would broadcast and average different classes. "
            "Keep it outside (in a LightningModule: in a tuple), and give its parameters to the optimizer."
        )


def _sharded(optimizer: torch.optim.Optimizer) -> list[tuple[int, nn.Parameter, Cut]]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return [
        (number, weight, getattr(weight, CUT))
        for number, weight in enumerate(weights)
        if hasattr(weight, CUT)
    ]


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """What was loaded is whole or a piece, and becomes this rank's plain columns."""
    for _number, weight, cut in _sharded(optimizer):
        if not vars(optimizer).get(CUT):
            vars(optimizer)[CUT] = optimizer.register_state_dict_post_hook(_mark_pieces)
        state = optimizer.state.get(weight, {})
        for name, value in state.items():
            is_whole = isinstance(value, Tensor) and value.shape[1:] == (cut.length,)
            if is_whole or isinstance(value, dict):
                state[name] = own_part(cut, value, f"the optimizer's {name}")


def _mark_pieces(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for number, weight, cut in _sharded(optimizer):
        if number in saved["state"]:
            state = saved["state"][number] = dict(saved["state"][number])  # a copy of the optimizer's own
            for name, value in state.items():
                if type(value) is Tensor and value.shape[1:] == weight.shape[1:]:
                    state[name] = Piece(value, cut)
