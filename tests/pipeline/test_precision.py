"""Half precision and autocast."""

import itertools

import torch
from pytorch_metric_learning import losses
from torch.nn.parallel import DistributedDataParallel

from dml_dist import CrossBatchMemory, DistributedLossWrapper, DistributedMinerWrapper, MoCoLoss, TwoTowerLoss
from tests.helpers.oracle import WIDTH, as_lists, assert_close, labelled, leaves, shard, sharded
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import BY_ANCHOR, BY_ROW, make_loss, make_miner

HALVES = (torch.bfloat16, torch.float16)


def rounded(dtype, seed=0):
    batch = labelled(seed=seed)
    return batch | {"embeddings": batch["embeddings"].to(dtype)}


class TestHalfPrecision(RankTestCase):
    def assert_accumulates_in_float32(self, ours, theirs, batch, autocast):
        """The value is float32's; the gradient is rounded once, to the input's dtype."""
        dtype = batch["embeddings"].dtype
        own, whole = (
            leaves(sharded(self, batch)),
            leaves(batch | {"embeddings": batch["embeddings"].double()}),
        )
        with torch.autocast(DEVICE.type, dtype, enabled=autocast):
            actual = ours(**own)
        expected = theirs.to(DEVICE, torch.float64)(**whole)
        actual.backward(), expected.backward()
        self.assertEqual(actual.dtype, torch.float32)
        assert_close(actual, expected, "value", 1e-5)
        wanted = self.size * shard(self, whole["embeddings"].grad)
        self.assertLessEqual((own["embeddings"].grad - wanted).norm(), torch.finfo(dtype).eps * wanted.norm())

    @slow
    @on_ranks(2)
    def test_every_splittable_loss(self):
        for name, dtype, efficient in itertools.product(
            (*BY_ANCHOR, *BY_ROW, "ProxyAnchorLoss"), HALVES, (False, True)
        ):
            ours = DistributedLossWrapper(make_loss(name), efficient and name != "ProxyAnchorLoss").to(DEVICE)
            for autocast in (False, True):
                self.assert_accumulates_in_float32(ours, make_loss(name), rounded(dtype), autocast)
            self.assertTrue(
                all(weight.dtype == weight.grad.dtype == torch.float32 for weight in ours.parameters())
            )

    @on_ranks(2)
    def test_a_half_precision_parameter_stays_one(self):
        for efficient in (False, True):
            ours = DistributedLossWrapper(make_loss("ArcFaceLoss"), efficient).to(DEVICE, torch.bfloat16)
            self.assert_accumulates_in_float32(
                ours, make_loss("ArcFaceLoss").bfloat16(), rounded(torch.bfloat16), False
            )
            self.assertEqual(ours.loss.W.dtype, torch.bfloat16)

    @slow
    @on_ranks(2)
    def test_the_queue(self):
        for name, dtype, half_storage in itertools.product(BY_ANCHOR, HALVES, (False, True)):
            storage = dtype if half_storage else torch.float32
            ours = CrossBatchMemory(make_loss(name), WIDTH, 30).to(storage)
            theirs = losses.CrossBatchMemory(make_loss(name), WIDTH, 30)
            for step in range(2):
                self.assert_accumulates_in_float32(ours, theirs, rounded(dtype, step), autocast=bool(step))
            self.assertEqual(ours.embedding_memory.dtype, storage)

    @on_ranks(2)
    def test_miners(self):
        names = (
            "AngularMiner",
            "BatchEasyHardMiner",
            "BatchHardMiner",
            "MultiSimilarityMiner",
            "PairMarginMiner",
            "TripletMarginMiner",
        )
        for name, dtype in itertools.product(names, HALVES):
            miner, own = DistributedMinerWrapper(make_miner(name), True), sharded(self, rounded(dtype))
            with torch.autocast(DEVICE.type, dtype):
                mined = miner(**own)
            self.assertEqual(as_lists(mined), as_lists(miner(own["embeddings"].double(), own["labels"])))

    @on_ranks(3)
    def test_grad_scaler_skips_a_non_finite_step_on_every_rank(self):
        queue, moco = CrossBatchMemory(losses.TripletMarginLoss(), WIDTH), MoCoLoss(WIDTH, 64)
        towers, classifier = (
            TwoTowerLoss(losses.NTXentLoss()),
            DistributedLossWrapper(make_loss("ArcFaceLoss"), True),
        )
        plain = DistributedLossWrapper(losses.ContrastiveLoss())
        for loss in (queue, classifier, plain, lambda x, _: moco(x, x), lambda x, _: towers(x, x.flip(1))):
            model = DistributedDataParallel(torch.nn.Linear(WIDTH, WIDTH).to(DEVICE))
            optimizer, scaler = (
                torch.optim.SGD(model.parameters(), lr=0.1),
                torch.amp.GradScaler(DEVICE.type, 16),
            )
            for step, bad in enumerate((False, True, False)):
                own = sharded(self, rounded(torch.float32, step))
                before = model.module.weight.clone(), queue.queue_idx + moco.queue_idx
                with torch.autocast(DEVICE.type, torch.float16):
                    rows = model(own["embeddings"] * (1e9 if bad and self.rank == self.size - 1 else 1))
                    value = loss(rows, own["labels"])
                optimizer.zero_grad()
                scaler.scale(value).backward()
                scaler.step(optimizer), scaler.update()
                self.assertEqual(bool(value.isnan()), bad)
                if step:
                    self.assertEqual(torch.equal(model.module.weight, before[0]), bad)
                if bad:
                    self.assertEqual(queue.queue_idx + moco.queue_idx, before[1])
            self.assertEqual(scaler.get_scale(), 8)
