"""The state of losses in a Trainer's checkpoint folder. Each process group's is in a file of its own."""

import warnings
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...comm.groups import Group, first_rank, rank_and_size
from ...comm.module import GroupModule
from ...sharding.gather import gather_state
from ...sharding.state_tensor import ShardedStateTensor


def keep_in_checkpoints(trainer: Any, losses: nn.ModuleList) -> None:
    save_model, load_optimizer = trainer.save_model, trainer._load_optimizer_and_scheduler

    # A checkpoint that is made on SIGTERM calls no `on_save`.
    @wraps(save_model)
    def save_with_losses(output_dir: str | None = None, _internal_call: bool = False) -> None:
        save_model(output_dir, _internal_call=_internal_call)
        if _internal_call and output_dir is not None:  # a checkpoint
            _save_losses(losses, str(output_dir), trainer.args.should_save)

    @wraps(load_optimizer)
    def load_with_losses(checkpoint: str | None) -> None:
        load_optimizer(checkpoint)
        if checkpoint is not None:
            load_losses(losses, checkpoint)

    trainer.save_model = save_with_losses
    trainer._load_optimizer_and_scheduler = load_with_losses


def _save_losses(losses: nn.ModuleList, folder: str, should_save: bool) -> None:
    """`should_save` is the Trainer's flag for this rank. Collectives: none, unless a loss is sharded."""
    by_file: dict[Path, dict[str, Any]] = {}
    for number, loss in enumerate(losses):
        group, state = _group_of(loss), loss.state_dict(prefix=f"{number}.")
        if any(isinstance(value, ShardedStateTensor) for value in state.values()):
            state = gather_state(state, group=group)  # type: ignore[arg-type]
        is_writer = should_save if first_rank(group) == 0 else rank_and_size(group)[0] == 0
        if state and is_writer:
            by_file.setdefault(_file(folder, first_rank(group)), {}).update(state)
    for file, state in by_file.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, file)


def load_losses(losses: nn.ModuleList, folder: str) -> None:
    for number, loss in enumerate(losses):
        files = [_file(folder, first) for first in (first_rank(_group_of(loss)), 0)]
        file = next((file for file in files if file.exists()), None)
        saved = {} if file is None else torch.load(file, "cpu", weights_only=True, mmap=True)
        prefix = f"{number}."
        if state := {key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)}:
            loss.load_state_dict(state)
        elif loss.state_dict():
            warnings.warn(
                f"{files[0]} does not exist or lacks the {type(loss).__name__}, so its queue and parameters "
                "are not restored.",
                stacklevel=2,
            )


def _file(folder: str, first_of_group: int) -> Path:
    return Path(folder, f"dml_dist_losses_{first_of_group}.pt" if first_of_group else "dml_dist_losses.pt")


def _group_of(loss: nn.Module) -> Group:
    groups = (part.group for part in loss.modules() if isinstance(part, GroupModule))
    return next((group for group in groups if group is not None), None)
