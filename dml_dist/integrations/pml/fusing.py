"""Stands our fused routes in for a trainer's losses and miner, where they give what pml's own code gives."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pytorch_metric_learning import losses, trainers
from torch import Tensor, nn

from ...errors import InputError, UnsupportedError
from ...pml.routing.catalog import loss_info
from ...pml.wrapper import DistributedLossWrapper

MINER = "tuple_miner"


def fused_parts(trainer: Any) -> dict[str, dict[str, Any]]:
    """Replacements for `loss_funcs` and `mining_funcs`, for one of pml's own `calculate_loss` methods."""
    loss_funcs = {name: _fused(loss, None) or loss for name, loss in trainer.loss_funcs.items()}
    mining_funcs = dict(trainer.mining_funcs)
    one_stream = trainers.MetricLossOnly.calculate_loss, trainers.TrainWithClassifier.calculate_loss
    feeds_one_loss = MINER in mining_funcs and type(trainer).calculate_loss in one_stream
    if feeds_one_loss and (both := _fused(trainer.loss_funcs["metric_loss"], mining_funcs[MINER])):
        loss_funcs["metric_loss"] = both
        del mining_funcs[MINER]
    return {"loss_funcs": loss_funcs, "mining_funcs": mining_funcs}


def _fused(loss: Any, miner: Any) -> Callable[..., Tensor] | None:
    if not isinstance(loss, losses.BaseMetricLossFunction | losses.MultipleLosses | losses.CrossBatchMemory):
        return None
    parts: list[nn.Module] = [part for each in (loss, miner) if each is not None for part in each.modules()]
    # pml records statistics and runs hooks in its own code, and its queue lets a miner see an anchor's copy.
    if any(
        getattr(part, "collect_stats", False) or _has_hooks(part) or _is_mining_queue(part) for part in parts
    ):
        return None
    wrapper, backend = None, "auto" if loss_info(loss).is_chunked else "blockwise"
    with suppress(InputError, UnsupportedError):
        wrapper = DistributedLossWrapper(loss, miner=miner, backend=backend)
    if wrapper is None:
        return None
    wrapper.backend = "auto"  # which also takes tuples

    def call(embeddings: Tensor, labels: Tensor, indices: Any = None) -> Tensor:
        # pml casts its weights and its queue to the embeddings' dtype, and its queue writes in eval mode too.
        dtypes = {each.dtype for each in (*loss.parameters(), *loss.buffers()) if each.is_floating_point()}
        if loss.training and dtypes <= {embeddings.dtype}:
            return wrapper(embeddings, labels, indices)
        return loss(embeddings, labels, indices if miner is None else miner(embeddings, labels))

    return call


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _is_mining_queue(module: nn.Module) -> bool:
    return isinstance(module, losses.CrossBatchMemory) and module.miner is not None
