"""The parameters of losses outside the model, in a Trainer's optimizer."""

from collections.abc import Iterable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...sharding.clipping import clip_grad_norm_
from ...sharding.gather import gather_state
from ...sharding.state_tensor import group_of, is_shard

Groups = list[dict[str, Any]]  # an optimizer's parameter groups


def train_parameters(trainer: Any, losses: nn.ModuleList) -> None:
    """The Trainer optimises only its model. This adds the parameters of `losses` to its optimizer."""
    create_optimizer = trainer.create_optimizer

    @wraps(create_optimizer)
    def create_optimizer_with_losses(*args: Any, **kwargs: Any) -> Any:
        is_new = trainer.optimizer is None  # one that the user has made may have a scheduler already
        optimizer = create_optimizer(*args, **kwargs)
        if is_new:
            for group in missing_groups(trainer, trainer.optimizer.param_groups, losses):
                trainer.optimizer.add_param_group(group)
        return optimizer

    trainer.create_optimizer = create_optimizer_with_losses


def missing_groups(trainer: Any, groups: Groups, losses: nn.ModuleList) -> Groups:
    """Groups for the parameters of `losses` that `groups` lack, with the Trainer's rule for weight decay."""
    untrained, decaying = _untrained(groups, losses), trainer.get_decay_parameter_names(losses)
    result = []
    for decays in (True, False):
        if weights := [weight for name, weight in untrained.items() if (name in decaying) == decays]:
            result.append({"params": weights, "weight_decay": trainer.args.weight_decay * decays})
    return result


def require_trained(trainer: Any, losses: nn.ModuleList) -> None:
    if untrained := _untrained(trainer.optimizer.param_groups, losses):
        raise UnsupportedError(
            f"the losses' parameters {list(untrained)} are not in the Trainer's optimizer, and would never "
            "be trained. Add them to your optimizer, put the loss inside the model, or freeze them."
        )


def _untrained(groups: Groups, losses: nn.ModuleList) -> dict[str, Tensor]:
    trained = {id(weight) for group in groups for weight in group["params"]}
    weights = losses.named_parameters()
    return {name: weight for name, weight in weights if weight.requires_grad and id(weight) not in trained}


def serve_sharded_heads(trainer: Any, losses: nn.ModuleList) -> None:
    """Fixes the Trainer's optimizer saving and clipping, which would each see only one rank's shard."""
    save_optimizer, clip = trainer._save_optimizer_and_scheduler, trainer.accelerator.clip_grad_norm_

    def save_whole_optimizer(output_dir: str) -> None:
        save_optimizer(output_dir)
        if shards := _shards(losses.parameters()):
            whole = gather_state(trainer.optimizer.state_dict(), group=group_of(shards[0]))
            if trainer.args.should_save:
                torch.save(whole, Path(output_dir, "optimizer.pt"))

    def clip_with_shards(parameters: Iterable[Tensor], max_norm: float, *args: Any, **kwargs: Any) -> Any:
        weights = list(parameters)
        if not (shards := _shards(weights)):
            return clip(weights, max_norm, *args, **kwargs)
        trainer.accelerator.unscale_gradients()
        return clip_grad_norm_(weights, max_norm, group=group_of(shards[0]))

    trainer._save_optimizer_and_scheduler = save_whole_optimizer
    trainer.accelerator.clip_grad_norm_ = clip_with_shards


def _shards(weights: Iterable[Tensor]) -> list[Tensor]:
    return [weight for weight in weights if is_shard(weight)]
