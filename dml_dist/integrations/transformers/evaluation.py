"""Keeping the padding of a Trainer's last evaluation batch out of `eval_loss`."""

from functools import wraps
from typing import Any

from ...caching.chunks import split_by_rows
from ...comm.communicator import padding_only


def count_real_rows(trainer: Any) -> int | None:
    """How many rows of this rank's evaluation batch are no padding. None if no rank has any padding."""
    accelerator = trainer.accelerator
    state = accelerator.gradient_state
    may_pad = accelerator.num_processes > 1 and accelerator.even_batches and not trainer.model.training
    if not may_pad or not state.end_of_dataloader or state.remainder <= 0:
        return None
    size = _rows_per_rank(trainer)
    return min(size, max(0, state.remainder - accelerator.process_index * size))


def leave_padding_out_of_eval_loss(trainer: Any) -> None:
    predict = trainer.prediction_step

    @wraps(predict)
    def predict_with_real_loss(
        model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        rows = count_real_rows(trainer)
        if rows is None:
            return predict(model, inputs, prediction_loss_only, *args, **kwargs)
        outputs = [None, None]
        if not prediction_loss_only:  # the Trainer gathers these, and needs them equally long on all ranks
            _, *outputs = predict(model, dict(inputs), False, *args, **kwargs)
        if not hasattr(trainer, "collect_features"):  # sentence-transformers' columns are trimmed by `Loss`
            edge = max(1, rows)
            inputs, _ = split_by_rows(dict(inputs), [slice(0, edge), slice(edge, _rows_per_rank(trainer))])
        with padding_only(not rows):
            loss, *_ = predict(model, inputs, True, *args, **kwargs)
        return loss, *outputs

    trainer.prediction_step = predict_with_real_loss


def _rows_per_rank(trainer: Any) -> int:
    accelerator = trainer.accelerator
    return accelerator.gradient_state.active_dataloader.total_batch_size // accelerator.num_processes
