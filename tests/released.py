"""The modules behind the fixtures. `python -m tests.released FILE` saves those that no fixture has yet."""

import io
import sys
from pathlib import Path

import torch
from pytorch_metric_learning import losses, miners
from torch import nn

import dml_dist

from .test_anchor_loss import Soft


def fixtures():
    files = Path(__file__).with_name("fixtures").glob("modules_*.pt")
    return {
        name: saved for file in sorted(files) for name, saved in torch.load(file, weights_only=True).items()
    }


def build():
    torch.manual_seed(0)

    def learned(value):
        return nn.Parameter(torch.tensor(value))

    several = [
        losses.ArcFaceLoss(3, 4),
        *(losses.CrossBatchMemory(losses.NTXentLoss(), 4, n) for n in (7, 9)),
    ]
    modules = {
        "wrapper": dml_dist.DistributedLossWrapper(losses.ArcFaceLoss(3, 4), True),
        "miner": dml_dist.DistributedMinerWrapper(miners.BatchHardMiner(), True),
        "queue": dml_dist.CrossBatchMemory(losses.SupConLoss(), 4, 10, miners.MultiSimilarityMiner(0.5)),
        "wrapped queue": dml_dist.DistributedLossWrapper(
            losses.CrossBatchMemory(losses.MarginLoss(learn_beta=True), 4, 10)
        ),
        "several": dml_dist.DistributedLossWrapper(losses.MultipleLosses(several), True),
        "moco": dml_dist.MoCoLoss(4, 16, learned(0.2)),
        "towers": dml_dist.TwoTowerLoss(losses.NTXentLoss(learned(0.3))),
        "infonce": dml_dist.InfoNCELoss(learned(0.2), dims=(2, 4), embedding_size=4, memory_size=16),
        "siglip": dml_dist.SigLIPLoss(),
        "function": dml_dist.CrossBatchMemory(dml_dist.AnchorLoss(Soft().cpu()), 4, 10),
        "mined": dml_dist.DistributedLossWrapper(losses.SupConLoss(), miner=miners.MultiSimilarityMiner(0.5)),
        "sharded queue": dml_dist.CrossBatchMemory(losses.SupConLoss(), 4, 10, sharded=True),
        "sharded head": dml_dist.DistributedLossWrapper(losses.ArcFaceLoss(3, 4), sharded=True),
    }
    return {name: module.double() for name, module in modules.items()}


def step(name, module, seed, own=slice(None)):
    """The result and the rows' gradient, for the rows `own` of a batch of 6."""
    generator = torch.Generator().manual_seed(seed)
    rows, others = torch.randn(2, 6, 4, dtype=torch.float64, generator=generator)[:, own]
    rows = rows.clone().requires_grad_()
    second = others if name in ("moco", "towers", "infonce", "siglip") else (torch.arange(6) % 3)[own]
    result = module(rows, second, **{"scale": 5, "bias": -1} if name == "siglip" else {})
    return list(result) if name == "miner" else [result.detach(), *torch.autograd.grad(result, rows)]


if __name__ == "__main__":
    saved, known = {}, fixtures()
    for name, module in build().items():
        if name in known:
            continue
        for seed in range(2):
            step(name, module, seed)
        pickled, state = io.BytesIO(), {key: value.clone() for key, value in module.state_dict().items()}
        torch.save(module, pickled)
        saved[name] = {"pickle": pickled.getvalue(), "state": state, "next": step(name, module, 2)}
    torch.save(saved, sys.argv[1])
