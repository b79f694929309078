"""DistributedSamplerWrapper, and resuming either sampler in a stateful loader."""

import itertools

import numpy as np
import torch
from pytorch_metric_learning import samplers
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from dml_dist import DistributedMPerClassSampler, DistributedSamplerWrapper, errors
from dml_dist.base.random_state import current_state, has_drawn_since
from tests.helpers.launching import launch
from tests.helpers.oracle import everyones
from tests.helpers.ranks import RankTestCase, on_ranks, slow, starts_ranks
from tests.helpers.recipes import run

LABELS = np.arange(144) % 12
HIERARCHY = np.stack([LABELS, LABELS // 4], 1)
BUILDERS = {
    "MPerClass": lambda: samplers.MPerClassSampler(LABELS, 2, 12, 60),
    "own generator": lambda: RandomSampler(
        range(70), generator=torch.Generator().manual_seed(np.random.randint(99))
    ),
    "Hierarchical": lambda: samplers.HierarchicalSampler(HIERARCHY, 8, 2),
    "batches": lambda: BatchSampler(RandomSampler(range(70)), 11, False),
}


def batches_of(wrapper):
    rows = range(len(LABELS))
    options = {"batch_sampler": wrapper} if wrapper.batch_size is None else {"sampler": wrapper}
    return [
        batch.tolist()
        for batch in DataLoader(rows, wrapper.batch_size or 1, generator=torch.Generator(), **options)
    ]


def assert_resumes(check, workers, stops):
    for kind, sets_epoch, stop in itertools.product(("class", "wrapped", "batches"), (True, False), stops):

        def loader(kind=kind):
            if kind == "batches":
                wrapper = DistributedSamplerWrapper(
                    samplers.HierarchicalSampler(HIERARCHY, 8, 2), num_replicas=2, rank=1
                )
                return StatefulDataLoader(range(144), batch_sampler=wrapper, num_workers=workers), wrapper
            place = {"num_replicas": 2, "rank": 1}
            sampler = DistributedMPerClassSampler(LABELS, 2, 6, **place)
            if kind == "wrapped":
                sampler = DistributedSamplerWrapper(samplers.MPerClassSampler(LABELS, 2, 12, 144), 6, **place)
            return StatefulDataLoader(range(144), 6, sampler=sampler, num_workers=workers), sampler

        def steps(loader, sampler, first_epoch, sets_epoch=sets_epoch):
            for epoch in itertools.count(first_epoch):
                if sets_epoch:
                    sampler.set_epoch(epoch)
                yield from (batch.tolist() for batch in loader)

        unbroken = list(itertools.islice(steps(*loader(), 0), stop + 14))
        stopped, sampler = loader()
        list(itertools.islice(steps(stopped, sampler, 0), stop))
        for first_epoch in {(stop - 1) // 12, stop // 12}:  # an epoch has 12 steps
            resumed, sampler = loader()
            resumed.load_state_dict(stopped.state_dict())
            found = list(itertools.islice(steps(resumed, sampler, first_epoch), 14))
            check.assertEqual(found, unbroken[stop:], (kind, sets_epoch, stop, first_epoch))


def with_workers():
    assert_resumes(RankTestCase(), 1, [17, 23])


class TestWrapper(RankTestCase):
    @on_ranks(2, 3)
    def test_the_ranks_share_out_the_batches_of_one_process(self):
        np.random.seed(self.rank), torch.manual_seed(self.rank)
        for name, build in BUILDERS.items():
            is_batched = name in ("Hierarchical", "batches")
            ours = DistributedSamplerWrapper(build(), None if is_batched else 12 // self.size, seed=3)
            alone = DistributedSamplerWrapper(build(), None if is_batched else 12, seed=3, num_replicas=1)
            before = current_state([])
            epochs = [batches_of(ours) for _ in range(3)]
            alone.set_epoch(2)  # with no epochs before it
            joined = [list(itertools.chain(*parts)) for parts in zip(*everyones(epochs[2]), strict=True)]
            self.assertEqual(joined, batches_of(alone))
            self.assertEqual(len(ours), len(joined) * (ours.batch_size or 1))
            self.assertNotEqual(*epochs[:2])
            self.assertFalse(has_drawn_since(before))
            self.assertIsInstance(ours, DistributedSampler)

    @slow
    @on_ranks(2)
    def test_the_manual_s_loop(self):
        loader = run(
            "pml-projects", "DistributedSamplerWrapper", labels=LABELS, dataset=range(144), ranks=self.size
        ).loader
        batch = np.concatenate(everyones(next(iter(loader)).numpy()))
        self.assertEqual(set(np.bincount(LABELS[batch])) - {0}, {4})

    def test_a_batch_with_fewer_rows_than_ranks_is_left_out_on_all(self):
        for rank, expected in enumerate(([[0, 1], [3, 4]], [[2], [5]])):
            wrapper = DistributedSamplerWrapper(BatchSampler(range(7), 3, False), num_replicas=2, rank=rank)
            self.assertEqual((list(wrapper), len(wrapper)), (expected, 2))

    def test_misuse(self):
        for words, sampler, batch_size in (
            ("this rank's batch_size", BUILDERS["MPerClass"](), None),
            ("batch_size=None", BUILDERS["Hierarchical"](), 4),
            ("do not fill", range(3), 4),
            ("a length", iter(range(3)), 1),
            ("already yields", DistributedSampler(range(8), 2, 0), 1),
        ):
            with self.assertRaisesRegex(errors.InputError, words):
                list(DistributedSamplerWrapper(sampler, batch_size))


class TestResuming(RankTestCase):
    @slow
    def test_in_a_stateful_loader(self):
        assert_resumes(self, 0, [5, 12, 17, 24])

    @starts_ranks
    def test_with_a_worker_that_loads_ahead(self):
        launch(with_workers, ranks=None)
