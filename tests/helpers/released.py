"""The modules behind the fixtures. `python -m tests.helpers.released NAME` saves them."""

import io
import itertools
import sys
import tempfile

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses, miners
from sentence_transformers.sentence_transformer.losses import BatchHardTripletLoss
from torch import nn

import dml_dist
from dml_dist.integrations import open_clip
from dml_dist.integrations.sentence_transformers import Loss
from dml_dist.integrations.transformers.trainer import prepare
from tests.helpers.files import FIXTURES
from tests.helpers.launching import launch
from tests.helpers.zoo import ScaledSoftmax, Soft

# Where Soft was defined when the fixtures were pickled.
sys.modules["tests.test_anchor_loss"] = sys.modules[Soft.__module__]

TWO_SIDED = (dml_dist.MoCoLoss, dml_dist.TwoTowerLoss, dml_dist.InfoNCELoss)


def fixtures():
    """(the module's name, what one process saved of it) from every file."""
    for file in sorted(FIXTURES.glob("modules_*.pt")):
        yield from torch.load(file, weights_only=True).items()


def build():
    torch.manual_seed(0)

    def learned(value):
        return nn.Parameter(torch.tensor(value))

    several = [
        losses.ArcFaceLoss(3, 4),
        *(losses.CrossBatchMemory(losses.NTXentLoss(), 4, n) for n in (7, 9)),
    ]
    encoder = nn.Identity()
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
        "sharded moco": dml_dist.MoCoLoss(4, 16, learned(0.2), sharded=True),
        "symmetric infonce": dml_dist.InfoNCELoss(0.2, symmetric=True, false_negative_margin=0.1),
        "our queue, wrapped": dml_dist.DistributedLossWrapper(
            dml_dist.CrossBatchMemory(losses.TripletMarginLoss(), 4, 10)
        ),
        "function alone": dml_dist.DistributedLossWrapper(dml_dist.AnchorLoss(Soft().cpu()), True),
        "sentence-transformers": Loss(nn.Identity(), dml_dist.CrossBatchMemory(losses.SupConLoss(), 4, 10)),
        "rows": dml_dist.RowLoss(ScaledSoftmax(), chunk_size=2, pad=["documents"]),
        "moco with stats": dml_dist.MoCoLoss(4, 16, collect_stats=True),
        "infonce with stats": dml_dist.InfoNCELoss(0.2, collect_stats=True),
        "sharded centres": dml_dist.DistributedLossWrapper(
            losses.SubCenterArcFaceLoss(num_classes=3, embedding_size=4, sub_centers=2), sharded=True
        ),
        # A batch has all three classes, so the draw does not depend on the number of ranks.
        "sharded and sampled": dml_dist.DistributedLossWrapper(
            losses.CosFaceLoss(1, 4), sharded=True, sample_rate=0.1, num_classes=3
        ),
        "columns": dml_dist.Queue(10, {"rows": torch.empty(4), "labels": torch.tensor(0)}),
        "open_clip": open_clip.ClipLoss(),
        "open_clip's siglip": open_clip.SigLipLoss(),
        "sentence-transformers, siglip": Loss(encoder, dml_dist.SigLIPLoss(), shared={"bias": -1.0}),
        "sentence-transformers, theirs": Loss(encoder, BatchHardTripletLoss(encoder)),
        "ranking queue": dml_dist.CrossBatchMemory(losses.FastAPLoss(), 4, 10),
        "proxies": dml_dist.DistributedLossWrapper(losses.ProxyAnchorLoss(3, 4), True),
    }
    return {name: module.double() for name, module in modules.items()}


def step(name, module, seed, own=slice(None)):
    """The result and the rows' gradient, for the rows `own` of a batch of 6."""
    generator = torch.Generator().manual_seed(seed)
    rows, others = torch.randn(2, 6, 4, dtype=torch.float64, generator=generator)[:, own]
    rows = rows.clone().requires_grad_()
    result = _call(module, rows, others, (torch.arange(6) % 3)[own])
    return list(result) if name == "miner" else [result.detach(), *torch.autograd.grad(result, rows)]


def _call(module, rows, others, labels):
    match module:
        case Loss(loss_fn=dml_dist.SigLIPLoss()):
            return module([{"sentence_embedding": rows}, {"sentence_embedding": others}])
        case Loss():
            return module([{"sentence_embedding": rows}], labels)
        case dml_dist.Queue():
            module.enqueue({"rows": others, "labels": labels})
            return dml_dist.all_mean(rows) @ module["rows"].T @ module["labels"].cumsum(0).double()
        case dml_dist.RowLoss():
            return module({"queries": rows, "documents": others})
        case dml_dist.SigLIPLoss():
            return module(rows, others, scale=5, bias=-1)
        case open_clip.ClipLoss() | open_clip.SigLipLoss():
            return module(rows, others, 5.0, -1.0)
    return module(rows, others if isinstance(module, TWO_SIDED) else labels)


def sampler():
    return dml_dist.DistributedMPerClassSampler(torch.arange(24) % 4, 2, 4, seed=3, num_replicas=2, rank=1)


def resumable_samplers():
    inner = torch.utils.data.SubsetRandomSampler(range(24))
    wrapper = dml_dist.DistributedSamplerWrapper(inner, 4, seed=3, num_replicas=2, rank=1)
    return {"class sampler": sampler(), "wrapper": wrapper}


def as_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def from_bytes(data, weights_only=False):
    return torch.load(io.BytesIO(data), weights_only=weights_only)


def own_rows(rank):
    return slice(0, 2) if rank == 0 else slice(2, 6)


def _save_modules(file):
    saved = {}
    for name, module in build().items():
        for seed in range(2):
            step(name, module, seed)
        state = {key: value.clone() for key, value in module.state_dict().items()}
        saved[name] = {"pickle": as_bytes(module), "state": state, "next": step(name, module, 2)}
    torch.save(saved, file)


def _save_shards(file):
    """Each of two ranks' own pickle and state dict of the sharded modules."""
    dist.init_process_group("gloo")
    saved, own = {}, own_rows(dist.get_rank())
    for name, module in build().items():
        if name.startswith("sharded"):
            for seed in range(2):
                step(name, module, seed, own)
            saved[name] = {"pickle": as_bytes(module), "state": as_bytes(module.state_dict())}
            saved[name]["next"] = step(name, module, 2, own)
            if "head" in name:
                saved[name] |= _with_an_optimizer(module, own)
    _save_by_rank(saved, file)


def train(module, optimizer, own):
    """One step of a head. Returns its weights."""
    rows = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    optimizer.zero_grad()
    module(rows[own], (torch.arange(6) % 3)[own]).backward()
    optimizer.step()
    return module.loss.W.detach().clone()


def _with_an_optimizer(module, own):
    optimizer = torch.optim.Adam(module.parameters(), 0.1)
    train(module, optimizer, own)
    states = as_bytes([module.state_dict(), optimizer.state_dict()])
    return {"in training": states, "trained": train(module, optimizer, own)}


def _save_sampler(file):
    made = sampler()
    made.set_epoch(2)
    torch.save({"pickle": as_bytes(made), "next": list(made)}, file)


def _save_mid_epoch(file):
    saved = {}
    for name, made in resumable_samplers().items():
        made.set_epoch(2)
        indices = iter(made)
        taken = list(itertools.islice(indices, 4))
        saved[name] = {"pickle": as_bytes(made), "state": made.state_dict()}
        saved[name] |= {"taken": taken, "rest": list(indices)}
    torch.save(saved, file)


def _save_attached(folder, file):
    """Modules that hold an explicit process group, and one that a Trainer was prepared for."""
    from transformers import Trainer, TrainingArguments

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    group = dist.new_group()
    modules = {
        "group": dml_dist.MoCoLoss(4, 16, group=group).double(),
        "group and shard": dml_dist.DistributedLossWrapper(
            losses.ArcFaceLoss(3, 4).double(), sharded=True, group=group
        ),
        "prepared": dml_dist.CrossBatchMemory(losses.SupConLoss(), 4, 10).double(),
    }
    prepare(Trainer(nn.Linear(4, 4), TrainingArguments(folder, use_cpu=True)), modules["prepared"])
    saved, own = {}, own_rows(dist.get_rank())
    for name, module in modules.items():
        step(name, module, 0, own)
        saved[name] = {"pickle": as_bytes(module), "next": step(name, module, 1, own)}
    _save_by_rank(saved, file)


def _save_by_rank(saved, file):
    by_rank = [None, None]
    dist.all_gather_object(by_rank, saved)
    if dist.get_rank() == 0:
        torch.save(by_rank, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    launch(_save_attached, tempfile.gettempdir(), FIXTURES / f"attached_{sys.argv[1]}.pt")
    _save_modules(FIXTURES / f"modules_{sys.argv[1]}.pt")
    _save_sampler(FIXTURES / f"sampler_{sys.argv[1]}.pt")
    _save_mid_epoch(FIXTURES / f"mid_epoch_{sys.argv[1]}.pt")
    launch(_save_shards, FIXTURES / f"shards_{sys.argv[1]}.pt")
