"""DistributedMPerClassSampler."""

from collections import Counter

import torch
from torch.utils.data import DistributedSampler

from dml_dist import DistributedMPerClassSampler, errors
from tests.helpers.oracle import everyones
from tests.helpers.ranks import RankTestCase, on_ranks

LABELS = [row % 13 for row in range(200)]


class TestSampler(RankTestCase):
    @on_ranks(1, 3, 4)
    def test_ranks_share_out_one_balanced_batch(self):
        rows, epochs = 24 // self.size, []
        sampler = DistributedMPerClassSampler(torch.tensor(LABELS), 4, rows, seed=5)
        alone = DistributedMPerClassSampler(LABELS, 4, 24, seed=5, num_replicas=1)
        self.assertIsInstance(sampler, DistributedSampler)
        for epoch in (0, 1, 0):
            sampler.set_epoch(epoch), alone.set_epoch(epoch)
            batches = torch.cat([torch.tensor(own).view(-1, rows) for own in everyones(list(sampler))], dim=1)
            self.assertEqual((len(batches), len(sampler)), (200 // 24, 200 // 24 * rows))
            for batch in batches.tolist():
                self.assertEqual(len(set(batch)), 24)
                self.assertEqual(set(Counter(LABELS[row] for row in batch).values()), {4})
            self.assertEqual(batches.flatten().tolist(), list(alone))
            epochs.append(batches.tolist())
        self.assertTrue(epochs[0] == epochs[2] != epochs[1])

    def test_it_moves_on_by_itself_until_an_epoch_is_set(self):
        free, fixed = (DistributedMPerClassSampler(LABELS, 4, 24) for _ in range(2))
        for epoch in range(3):
            fixed.set_epoch(epoch)
            next(iter(free))  # a look at the first batch is no epoch
            self.assertEqual([list(free), list(fixed)], [list(fixed)] * 2)

    def test_an_epoch_covers_about_63_percent(self):
        sampler = DistributedMPerClassSampler([row % 100 for row in range(20000)], 4, 32)
        self.assertAlmostEqual(len(set(sampler)) / 20000, 0.63, delta=0.02)

    def test_a_small_class_repeats_its_rows(self):
        drawn = Counter(DistributedMPerClassSampler(["a", "b", "b"], 4, 8))
        self.assertEqual(drawn, {0: 4, 1: 2, 2: 2})

    def test_impossible_batches(self):
        for m, rows, options, words in (
            (5, 6, {"num_replicas": 2, "rank": 0}, "12 rows.*multiple of m=5"),
            (2, 14, {"num_replicas": 2, "rank": 0}, "14 classes.*has 13"),
            (2, 4, {"num_replicas": 2, "rank": 2}, "rank is 2"),
            (0, 4, {}, "m must be"),
        ):
            with self.assertRaisesRegex(errors.InputError, words):
                DistributedMPerClassSampler(LABELS, m, rows, **options)
