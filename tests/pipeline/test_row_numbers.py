"""Labels that number each rank's own rows are refused, and `global_arange` makes them right."""

import itertools
from functools import partial

import torch
from pytorch_metric_learning import losses, miners

import dml_dist
from dml_dist import CrossBatchMemory, DistributedLossWrapper, errors, global_arange
from tests.helpers.oracle import WIDTH, assert_close, everyones, layouts, randn, shard
from tests.helpers.queues import queues
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks
from tests.helpers.zoo import make_loss


def rows_for(case, labels):
    return randn(len(labels), WIDTH, seed=case.rank).requires_grad_()


class TestRowNumbers(RankTestCase):
    @on_ranks(1, 3)
    def test_global_arange(self):
        for counts in layouts(9, self.size):
            numbers = global_arange(counts[self.rank], device=DEVICE)
            assert_close(numbers, shard(self, torch.arange(9, device=DEVICE), counts))
            self.assertEqual(numbers.dtype, torch.int64)
        for bad in (-1, 2.0):
            self.assertRaisesRegex(errors.InputError, "count must", global_arange, 1 if self.rank else bad)

    @on_ranks(2, 3)
    def test_they_are_refused_in_every_loss_that_compares_labels(self):
        self.require_peers()
        numbers = torch.arange(5 + self.rank, device=DEVICE)
        miner, queue = miners.BatchHardMiner(), CrossBatchMemory(losses.NTXentLoss(), WIDTH)
        mine = dml_dist.DistributedMinerWrapper(miner)
        triplets = DistributedLossWrapper(losses.TripletMarginLoss())
        of_views = [
            *(DistributedLossWrapper(losses.NTXentLoss(), efficient) for efficient in (False, True)),
            DistributedLossWrapper(losses.FastAPLoss()),
            DistributedLossWrapper(losses.TripletMarginLoss(), True, miner=miner),
            queue,
            mine,
            lambda rows, labels: triplets(rows, labels, mine(rows.detach(), labels)),
        ]
        of_towers = [
            lambda rows, labels: dml_dist.TwoTowerLoss(losses.NTXentLoss())(rows, rows, labels),
            lambda rows, labels: dml_dist.SigLIPLoss()(rows, rows, labels, scale=1, bias=0),
            lambda rows, labels: dml_dist.InfoNCELoss()(rows, rows, ids=labels),
            lambda rows, labels: triplets(rows, labels, ref_emb=rows + 1, ref_labels=labels.clone()),
        ]
        views = numbers.repeat(2), numbers.repeat_interleave(2) + 7, numbers.repeat(2).double()
        for call, labels in (*itertools.product(of_views, views), *itertools.product(of_towers, [numbers])):
            with torch.no_grad():  # a sanity check before training does not use up the check
                call(rows_for(self, labels), labels)
            queue.reset_queue()
            with self.assertRaisesRegex(errors.InputError, "global_arange.*check_labels=False"):
                call(rows_for(self, labels), labels)
            self.assertEqual(queue.queue_idx, 0)

    @on_ranks(2, 3)
    def test_pml_s_moco_recipe(self):
        self.require_peers()
        (ours, theirs), count = queues(losses.NTXentLoss(), 64), 4 + self.rank
        is_key = torch.arange(2 * count, device=DEVICE) >= count
        for step in range(3):
            rows = randn(2 * count, WIDTH, seed=10 * step + self.rank).requires_grad_()
            offset = ours.label_memory.max() + 1
            if step == 0:
                labels = torch.arange(count, device=DEVICE).repeat(2) + offset
                self.assertRaisesRegex(errors.InputError, "global_arange", ours, rows, labels, None, is_key)
            value = ours(rows, global_arange(count, device=DEVICE).repeat(2) + offset, enqueue_mask=is_key)
            queries, keys = map(torch.cat, zip(*everyones(rows.detach().chunk(2)), strict=True))
            labels = torch.arange(len(keys), device=DEVICE).repeat(2) + theirs.label_memory.max() + 1
            mask = torch.arange(len(labels), device=DEVICE) >= len(keys)
            assert_close(value, theirs(torch.cat([queries, keys]), labels, enqueue_mask=mask))

    @on_ranks(2)
    def test_real_classes_pass(self):
        numbers = torch.arange(4, device=DEVICE)
        sorted_set = numbers.repeat_interleave(2)
        few_classes, shuffled = numbers[:3].repeat(4), numbers[[2, 0, 3, 1]].repeat(2)
        for loss, labels, training in (
            (losses.SupConLoss(), few_classes, True),
            (losses.SupConLoss(), shuffled, True),
            (losses.SupConLoss(), numbers, True),
            (losses.SupConLoss(), sorted_set, False),
            (make_loss("ArcFaceLoss").double(), sorted_set, True),
            (make_loss("ProxyAnchorLoss").double(), sorted_set, True),
        ):
            rows = rows_for(self, labels)
            value = DistributedLossWrapper(loss).train(training)(rows, labels)
            assert_close(value, loss(torch.cat(everyones(rows.detach())), labels.repeat(self.size)))
        rows, loss = rows_for(self, sorted_set), losses.TripletMarginLoss()
        local_tuples = miners.BatchHardMiner()(rows, sorted_set)
        value = DistributedLossWrapper(loss)(rows, sorted_set, local_tuples)
        self.assertTrue(value.isfinite())

    @on_ranks(2)
    def test_sorted_real_classes_pass_without_the_check(self):
        off, loss, miner = {"check_labels": False}, losses.SupConLoss(), miners.BatchHardMiner()
        for labels in (torch.arange(10).repeat_interleave(4), torch.arange(32) % 8):
            rows, labels = rows_for(self, labels), labels.to(DEVICE)
            whole, all_labels = torch.cat(everyones(rows.detach())), labels.repeat(self.size)
            mined = dml_dist.DistributedMinerWrapper(miner, **off)(rows, labels)
            queued = losses.CrossBatchMemory(loss, WIDTH)(whole, all_labels)
            for found, wanted in (
                (DistributedLossWrapper(loss, **off)(rows, labels), loss(whole, all_labels)),
                (
                    DistributedLossWrapper(loss, **off)(rows, labels, mined),
                    loss(whole, all_labels, miner(whole, all_labels)),
                ),
                (CrossBatchMemory(loss, WIDTH, **off).double()(rows, labels), queued),
                (DistributedLossWrapper(CrossBatchMemory(loss, WIDTH, **off).double())(rows, labels), queued),
            ):
                assert_close(found, wanted)
            for kind, call in (
                (partial(dml_dist.TwoTowerLoss, loss), lambda f, rows=rows, y=labels: f(rows, rows + 1, y)),
                (dml_dist.SigLIPLoss, lambda f, rows=rows, y=labels: f(rows, rows + 1, y, scale=2, bias=0)),
                (dml_dist.InfoNCELoss, lambda f, rows=rows, y=labels: f(rows, rows + 1, ids=y)),
            ):
                assert_close(call(kind(**off)), call(kind().eval()))
