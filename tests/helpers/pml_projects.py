"""Small projects on pml's trainers, and their comparison with the unmodified trainer in one process."""

import contextlib
import io
import random

import numpy as np
import torch
from pytorch_metric_learning import losses, trainers
from torch import nn

from dml_dist.integrations.pml import prepare
from tests.helpers.oracle import WIDTH, assert_close, everyones, randn

CPU = torch.device("cpu")
ROWS, CLASSES = 60, 6
LABELS = torch.arange(ROWS) % CLASSES
HIERARCHY = torch.stack([LABELS, LABELS // 3], 1)


class Rows(torch.utils.data.Dataset):
    """It counts the rows that were loaded."""

    def __init__(self, labels=LABELS, streams=1, seed=0):
        centres = randn(CLASSES, WIDTH, seed=99).cpu()[LABELS[: len(labels)]]
        self.columns = [*(centres + randn(streams, len(labels), WIDTH, seed=seed).cpu()), labels]
        self.loaded = 0

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        self.loaded += 1
        return tuple(column[index] for column in self.columns)


def make_trainer(
    kind=trainers.MetricLossOnly, models=(), loss_funcs=(), batch_size=14, dataset=None, **options
):
    trunk = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Tanh())
    models = {"trunk": trunk, "embedder": nn.Linear(8, WIDTH)} | dict(models)
    loss_funcs = dict(loss_funcs) or {"metric_loss": losses.TripletMarginLoss(0.3)}
    optimizers = {
        f"{name}_optimizer": torch.optim.SGD(module.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
        for name, module in (models | loss_funcs).items()
        if list(module.parameters())
    }
    return kind(
        models=models,
        optimizers=optimizers,
        batch_size=batch_size,
        loss_funcs=loss_funcs,
        dataset=dataset or Rows(),
        **{"data_device": CPU, "dataloader_num_workers": 0} | options,
    )


@contextlib.contextmanager
def quietly_in_float64(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
    torch.set_default_dtype(torch.float64)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def state_of(trainer):
    return {name: module.state_dict() for name, module in (trainer.models | trainer.loss_funcs).items()}


def assert_trains_as_one_process(case, build, epochs=2):
    """Each rank builds with its own seed. Returns the prepared trainer, and the oracle's."""
    with quietly_in_float64(0):
        (theirs := build()).train(num_epochs=epochs)
    with quietly_in_float64(case.rank):
        prepare(ours := build())
        ours.train(num_epochs=epochs)
    assert_close(state_of(ours), state_of(theirs))
    assert_close(everyones(state_of(ours)), [state_of(ours)] * case.size, tolerance=0)
    return ours, theirs
