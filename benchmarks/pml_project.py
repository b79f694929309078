"""An epoch of pml's trainer on two ranks: after `prepare`, and under DDP with pml's own wrappers."""

import contextlib
import io

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses, miners, trainers
from pytorch_metric_learning.utils import distributed as pml_distributed
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

import dml_dist

from . import report
from .measure import assert_agree, median_seconds, on_ranks
from .report import ms, table

STEPS, RANKS = 20, 2
METHOD = f"""\
`MetricLossOnly` with `TripletMarginLoss` and `MultiSimilarityMiner`, for {STEPS} steps on {RANKS} ranks of
one thread. The trunk has convolutions of 32 and 64 channels on 28 x 28 pixels, and a linear layer of width
128. From equal weights and rows, both must give the same update. They then take turns, and the median is
shown. With BatchNorm, the peer uses each rank's own statistics, since torch has no `SyncBatchNorm` for a
CPU."""


def _trainer(is_ours, batch_size, has_norms, rows):
    torch.manual_seed(0)
    norms = [nn.BatchNorm2d(channels) if has_norms else nn.Identity() for channels in (32, 64)]
    layers = (
        nn.Conv2d(1, 32, 3),
        norms[0],
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        norms[1],
        nn.ReLU(),
        nn.MaxPool2d(2),
    )
    trunk = nn.Sequential(*layers, nn.Flatten(), nn.Linear(9216, 128))
    dataset = TensorDataset(torch.randn(rows, 1, 28, 28), torch.randint(10, (rows,)))
    loss, miner, sampler = losses.TripletMarginLoss(), miners.MultiSimilarityMiner(), None
    if not is_ours:
        trunk, sampler = nn.parallel.DistributedDataParallel(trunk), DistributedSampler(dataset)
        loss, miner = (
            pml_distributed.DistributedLossWrapper(loss),
            pml_distributed.DistributedMinerWrapper(miner),
        )
    trainer = trainers.MetricLossOnly(
        {"trunk": trunk},
        {"trunk_optimizer": torch.optim.SGD(trunk.parameters(), 0.01)},
        batch_size if is_ours else batch_size // RANKS,
        {"metric_loss": loss},
        dataset,
        mining_funcs={"tuple_miner": miner},
        sampler=sampler,
        dataloader_num_workers=0,
    )
    if is_ours:
        dml_dist.integrations.pml.prepare(trainer)
    return trainer


def _update(trainer):
    weights = trainer.models["trunk"].parameters
    before = nn.utils.parameters_to_vector(weights()).detach()
    trainer.train()
    update = nn.utils.parameters_to_vector(weights()).detach() - before
    return update.norm(), update


def _race(batch_size, has_norms):
    with contextlib.redirect_stderr(io.StringIO()):
        assert_agree(
            *(_update(_trainer(is_ours, batch_size, False, batch_size)) for is_ours in (True, False)), 1e-2
        )
        epochs = [
            _trainer(is_ours, batch_size, has_norms, STEPS * batch_size).train for is_ours in (True, False)
        ]
        return median_seconds(epochs, 5, before=dist.barrier)


if __name__ == "__main__":

    def rows():
        for batch_size, has_norms in ((64, False), (128, False), (64, True)):
            ours, peer = on_ranks(RANKS, _race, batch_size, has_norms)[0]
            yield batch_size, "yes" if has_norms else "no", ms(ours), ms(peer), f"{ours / peer:.2f}x"

    header = "Global batch", "BatchNorm", "`prepare`", "DDP with pml's wrappers", "Our time over the peer's"
    sections = [METHOD, table("One epoch", header, rows())]
    report.write(
        report.DOCS / "pml_project.md", "A pml project", "python -m benchmarks.pml_project", sections
    )
