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
