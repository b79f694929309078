"""Whole training runs under DDP."""

import copy
import itertools

import torch
from pytorch_metric_learning import losses, miners
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel

from dml_dist import CrossBatchMemory, DistributedLossWrapper, all_gather
from tests.helpers.models import Model
from tests.helpers.oracle import WIDTH, assert_close, labelled, layouts, shard, sharded
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import make_loss


def assert_same_weights(ours, theirs):
    for mine, (name, weight) in zip(ours.parameters(), theirs.named_parameters(), strict=True):
        assert_close(mine, weight, name)


class TestTraining(RankTestCase):
    @slow
    @on_ranks(3)
    def test_many_steps_end_with_the_single_process_weights(self):
        def mixed():
            parts = [losses.SupConLoss(nn.Parameter(torch.tensor(0.5))), make_loss("CosFaceLoss", scale=4)]
            queue = losses.CrossBatchMemory(
                losses.ContrastiveLoss(), WIDTH, 50, miners.PairMarginMiner(0.3, 1.2)
            )
            return losses.MultipleLosses([*parts, queue])

        for efficient, inside in itertools.product((False, True), repeat=2):
            theirs, ours = Model(mixed()), Model(DistributedLossWrapper(mixed(), efficient))
            if inside:
                step = DistributedDataParallel(ours)
            else:
                step, ours.encoder = ours, DistributedDataParallel(ours.encoder)
            optimizers = [torch.optim.SGD(m.parameters(), lr=0.01, momentum=0.9) for m in (ours, theirs)]
            start = copy.deepcopy(theirs.encoder[0].weight)
            for seed, counts in zip(range(40), itertools.cycle(layouts(12, self.size)), strict=False):
                batch = labelled(12, seed=seed)
                step(**sharded(self, batch, counts)).backward()
                theirs(**batch).backward()
                for optimizer in optimizers:
                    optimizer.step(), optimizer.zero_grad()
            assert_same_weights(ours, theirs)
            self.assertGreater((theirs.encoder[0].weight - start).abs().max(), 0.05)

    @on_ranks(2)
    def test_a_rank_without_terms_still_joins_ddp(self):
        for loss in (
            DistributedLossWrapper(losses.NTXentLoss(), True),
            CrossBatchMemory(losses.MarginLoss(learn_beta=True), WIDTH),
        ):
            model = DistributedDataParallel(Model(loss))
            for classes in (12, 12, 1):
                model(**sharded(self, labelled(12, classes))).backward()
                self.assertTrue(all(weight.grad is not None for weight in model.parameters()))

    @on_ranks(2)
    def test_the_published_infonce_gradients(self):
        image_gradient = [[-0.0559, 0.0055, -0.0663, 0.0330], [0.1006, -0.0770, 0.0099, 0.0591]]
        text_gradient = [[-0.0575, 0.0046, -0.0505, 0.0319], [0.0871, -0.0862, 0.0119, 0.0704]]
        counts = [8] if self.size == 1 else [4, 4, *[0] * (self.size - 2)]
        ids = shard(self, torch.arange(8, device=DEVICE), counts)

        def seeded(make):
            torch.manual_seed(42)
            return make().to(DEVICE)

        def wrapped(efficient):
            loss = DistributedLossWrapper(losses.NTXentLoss(temperature=1), efficient)
            return lambda image, text: loss(image, ids, ref_emb=text, ref_labels=ids.clone())

        def by_hand(image, text):
            return cross_entropy(all_gather(image) @ all_gather(text).T, all_gather(ids))

        for loss in (wrapped(False), wrapped(True), by_hand):
            rows = shard(self, seeded(lambda: torch.randn(8, 4)), counts)
            towers = [DistributedDataParallel(seeded(lambda: nn.Linear(4, 2, bias=False))) for _ in range(2)]
            loss(*(normalize(tower(rows)) for tower in towers)).backward()
            for tower, published in zip(towers, (image_gradient, text_gradient), strict=True):
                # The figures have four decimals.
                torch.testing.assert_close(
                    tower.module.weight.grad.cpu(), torch.tensor(published), rtol=0, atol=5e-5
                )
