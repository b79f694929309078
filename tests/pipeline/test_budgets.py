"""The kernels and host reads that a step would cost a GPU, counted on tensors that have no values.

A read from a meta tensor fails, so each is answered with 1: the rows are finite, and no two are duplicates.
"""

import collections
from unittest import mock

import torch
from pytorch_metric_learning import losses, miners
from torch.utils._python_dispatch import TorchDispatchMode

import dml_dist
from dml_dist.comm.communicator import Communicator
from tests.helpers.oracle import randn
from tests.helpers.ranks import RankTestCase, on_ranks, slow

aten = torch.ops.aten
FREE = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view, aten.lift_fresh}


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, torch.Tensor) and first.is_meta:
            if func is aten.nonzero.default:
                self.counts["reads"] += 1
                return first.new_empty(0, first.ndim, dtype=torch.int64)
            if func is aten._local_scalar_dense.default or str(kwargs.get("device")) == "cpu":
                self.counts["reads"] += 1
                return torch.ones(first.shape, device="cpu") if kwargs else 1.0
        result = func(*args, **kwargs)
        outputs = result if isinstance(result, tuple | list) else [result]
        if (
            not func.is_view
            and func.overloadpacket not in FREE
            and any(getattr(x, "is_meta", 0) for x in outputs)
        ):
            self.counts["kernels"] += 1
            self.counts["products"] += func.overloadpacket in (aten.mm, aten.addmm, aten.addmm_)
        return result


def rows(count=256, width=128):
    return torch.empty(count, width, device="meta", requires_grad=True)


def cases():
    """name: (a step, and at most how many kernels alone, kernels on several ranks, products and reads)."""
    labels, learned = (
        torch.empty(256, dtype=torch.int64, device="meta"),
        rows(1, 1).sum().detach().requires_grad_(),
    )

    def wrapped(loss, **options):
        wrapper = dml_dist.DistributedLossWrapper(loss, True, **options)
        return lambda: wrapper(rows(), labels)

    def listed(loss):
        wrapper = dml_dist.DistributedLossWrapper(loss, True)
        return lambda: wrapper(rows(), None, (labels, labels, labels))

    def queued(loss):
        queue = dml_dist.CrossBatchMemory(loss, 128, 65536).to("meta")
        queue.has_been_filled = True
        return lambda: queue(rows(), labels)

    clip, moco = dml_dist.TwoTowerLoss(losses.NTXentLoss()), dml_dist.MoCoLoss(128).to("meta")
    infonce, siglip, moco.has_been_filled = dml_dist.InfoNCELoss(), dml_dist.SigLIPLoss(), True
    tuned = dml_dist.MoCoLoss(128, temperature=learned).to("meta")
    tuned.has_been_filled = True
    logged = dml_dist.InfoNCELoss(collect_stats=True)
    return {
        "two towers": (lambda: clip(rows(), rows(), temperature=learned), 108, 221, 3, 0),
        "InfoNCE": (lambda: infonce(rows(), rows(), rows()), 71, 93, 3, 0),
        "InfoNCE with statistics": (lambda: logged(rows(), rows(), rows()), 150, 180, 5, 0),
        "SigLIP": (lambda: siglip(rows(), rows(), scale=learned, bias=learned), 66, 92, 3, 0),
        "MoCo": (lambda: moco(rows(), rows()), 59, 65, 2, 1),
        "MoCo, learned": (lambda: tuned(rows().bfloat16(), rows().bfloat16()), 80, 88, 2, 1),
        "SupCon queue": (queued(losses.SupConLoss()), 125, 134, 4, 1),
        "Contrastive queue": (queued(losses.ContrastiveLoss()), 109, 120, 3, 2),
        "SupCon": (wrapped(losses.SupConLoss()), 104, 129, 3, 0),
        "Contrastive": (wrapped(losses.ContrastiveLoss()), 76, 105, 3, 1),
        "Triplet": (wrapped(losses.TripletMarginLoss()), 87, 113, 3, 1),
        "tuples": (listed(losses.NTXentLoss()), 73, 115, 0, 1),
        "mined": (wrapped(losses.MultiSimilarityLoss(), miner=miners.MultiSimilarityMiner()), 95, 121, 3, 0),
    }


class TestBudgets(RankTestCase):
    @slow
    @on_ranks(1, 2, 4)
    def test_a_step_stays_within_its_counts_on_any_number_of_ranks(self):
        def run(channel, tensor, shape, start, real=Communicator._run):
            return tensor.new_empty(shape) if tensor.is_meta else real(channel, tensor, shape, start)

        with (
            mock.patch.object(Communicator, "_run", run),
            mock.patch("torch.is_autocast_enabled", return_value=False),
            mock.patch("dml_dist.queues.storage.checksum", lambda _: ""),
        ):
            for name, (step, alone, several, products, reads) in cases().items():
                for _ in range(2):
                    with Counting() as counting:
                        step().backward()
                limits = {
                    "kernels": alone if self.size == 1 else several,
                    "products": products,
                    "reads": reads,
                }
                self.assertGreaterEqual(counting.counts["products"], min(2, products), name)
                for what, limit in limits.items():
                    self.assertLessEqual(counting.counts[what], limit, (name, what))

    @on_ranks(2)
    def test_the_collectives_of_a_step(self):
        self.require_peers()
        for limit, loss in (
            (8, dml_dist.TwoTowerLoss(losses.NTXentLoss())),
            (8, dml_dist.InfoNCELoss(symmetric=True)),
            (8, dml_dist.MoCoLoss(4, 64, sharded=True)),
            (5, dml_dist.InfoNCELoss()),
        ):
            for seed in range(2):
                towers = randn(2, 5, 4, seed=10 * seed + self.rank).cpu().requires_grad_()
                with mock.patch.object(
                    Communicator, "_run", autospec=True, side_effect=Communicator._run
                ) as run:
                    loss(*towers).backward()
            self.assertLessEqual(run.call_count, limit, loss)
