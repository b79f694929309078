"""Checks a whole model over several steps of training."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from ..comm.collectives import all_mean
from ..comm.groups import rank_and_size
from ..errors import InputError, InputTypeError
from ..queues.storage import QueueStorage
from .batches import local_batch
from .comparison import QUEUE, Arguments, Results, Steps, assert_same_steps, parameter_gradients
from .copies import float64_copy, run_backward

LEARNING_RATE = 0.01
EVAL_MODE_HINT = (
    "The copies train in training mode, though the model has a BatchNorm in eval mode. If that is frozen in "
    "real training too, put it back into eval mode in the model's own `train` method."
)


def assert_trains_as_single_process(
    model: nn.Module,
    batches: Sequence[Mapping[str, Any]],
    *,
    after_step: Callable[[Any], object] | None = None,
    world_size: int = 2,
    tolerance: float = 1e-9,
) -> None:
    """Raises AssertionError unless `model` trains under DDP as it does in one process.

    Copies of it take one SGD step per batch, in float64 on the CPU, in training mode with dropout off: one
    alone, and others on ranks with unequal shares of the rows. After each step, the mean of the ranks' losses
    must match, and so must every rank's gradients, parameters, buffers and queues. The error names the first
    step and tensors that differ. A run whose gradients are all zero proves nothing, and fails too.

    The ranks are spawned, so a script must call this under `if __name__ == "__main__":`. In a process group
    of several ranks, those are used, and all must call this.

    Args:
        model: a module, not wrapped in DDP, whose `forward(**batch)` returns the loss. It is not changed.
        batches: global batches. Tensors and arrays are split along axis 0, and so are lists with one entry
            per row. Other values go to every rank.
        after_step: is called with the copy after each optimizer step, to update a centre or a teacher.
        world_size: how many ranks to spawn.
        tolerance: absolute and relative.
    """
    if isinstance(model, DistributedDataParallel):
        raise InputTypeError("model is wrapped in DistributedDataParallel: pass its `.module`")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(
            "model has no parameter to train. For a loss alone, use assert_matches_single_process."
        )
    batches = [] if isinstance(batches, Mapping) else list(batches)
    if not batches or not all(isinstance(batch, Mapping) for batch in batches):
        raise InputTypeError(
            "batches must be a list of one dict or more, with the arguments of model.forward"
        )
    if after_step is not None and not callable(after_step):
        raise InputTypeError(f"after_step must be a function of the model, not a {type(after_step).__name__}")
    has_frozen_norm = any(isinstance(part, _BatchNorm) and not part.training for part in model.modules())
    hints = [EVAL_MODE_HINT] if has_frozen_norm else []
    steps = partial(_training_steps, model, after_step)
    assert_same_steps(model, steps, [dict(batch) for batch in batches], world_size, tolerance, hints)


def _training_steps(
    module: nn.Module, after_step: Callable[[Any], object] | None, batches: list[Arguments]
) -> Steps:
    model, size = float64_copy(module), rank_and_size()[1]
    model.train()
    forward = model if size == 1 else DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        loss = forward(**local_batch(batch))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(f"model.forward must return the loss as a scalar tensor, not {loss!r}")
        run_backward(loss)
        results = {"the loss": all_mean(loss.detach().reshape(1))} | parameter_gradients(model)
        optimizer.step()
        if after_step is not None:
            after_step(model)
        yield f"step {step}", results | _state(model)


def _state(model: nn.Module) -> Results:
    state = {f"the parameter {name}": weight for name, weight in model.named_parameters()}
    tensors = {f"the buffer {name}": buffer for name, buffer in model.named_buffers()}
    for path, module in model.named_modules():
        if isinstance(module, QueueStorage) and not module.is_sharded:
            tensors |= {f"{QUEUE} {path}.{name}": column for name, column in module.columns.items()}
    return {name: tensor.detach().clone() for name, tensor in (state | tensors).items()}
