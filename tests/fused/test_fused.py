"""The blockwise path on hard inputs, and the memory of every path."""

import itertools
from unittest import mock

import torch
from pytorch_metric_learning import distances, losses, miners, reducers

from dml_dist import CrossBatchMemory, DistributedLossWrapper, MoCoLoss, TwoTowerLoss
from dml_dist.fused.tiled import tiles
from tests.helpers.allocations import Allocations, counting_products
from tests.helpers.oracle import (
    assert_close,
    assert_same_step,
    assert_wraps,
    clustered,
    labelled,
    leaves,
    randint,
    randn,
    shard,
    tiny_blocks,
    with_references,
)
from tests.helpers.queues import queues
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import FUSED, make_loss

MIB = 2**20
DOT = distances.DotProductSimilarity(normalize_embeddings=False)


class Fused(RankTestCase):
    def assert_fused(self, loss, batch):
        assert_wraps(self, loss, batch, modes=[True], backend="blockwise")


@slow
class TestExactness(Fused):
    @on_ranks(2)
    def test_every_metric_reducer_and_kind_of_reference(self):
        metrics = [distances.CosineSimilarity(), DOT, distances.LpDistance()]
        metrics += [distances.LpDistance(normalize_embeddings=False), distances.LpDistance(power=2)]
        for name, distance, indexed in itertools.product(FUSED, metrics, (False, True)):
            with tiny_blocks(indexed=indexed):
                if name == "CircleLoss" and distance is not metrics[0]:
                    continue
                for reducer in (None, reducers.MeanReducer(), reducers.SumReducer()):
                    self.assert_fused(make_loss(name, distance=distance, reducer=reducer), labelled(19))
                loss = make_loss(name, distance=distance)
                self.assert_fused(loss, with_references(labelled(19)))
                ours, theirs = queues(loss, backend="blockwise")
                for step in range(2):
                    assert_same_step(self, ours, theirs, labelled(13, seed=step))

    @on_ranks(2)
    def test_tiles_that_are_kept_and_tiles_that_mirror_others(self):
        temperature = torch.nn.Parameter(torch.tensor(0.2))
        mined = losses.MultipleLosses([losses.ContrastiveLoss()], [miners.MultiSimilarityMiner()])
        for loss in (*map(make_loss, FUSED), losses.NTXentLoss(temperature), mined):
            for kept_cells, indexed in itertools.product((0, 10**6), (False, True)):
                with tiny_blocks(kept_cells=kept_cells, indexed=indexed):
                    assert_wraps(self, loss, labelled(19), backend="blockwise")

    @on_ranks(2)
    def test_duplicates_with_learned_margins_miners_queues_and_towers(self):
        margin, batch = torch.nn.Parameter(torch.tensor(0.4)), labelled(24)
        batch["embeddings"][12:16] = batch["embeddings"][:4]
        kinds = [make_loss(name) for name in FUSED] + [losses.ContrastiveLoss(margin, 3 * margin.item())]
        kinds += [losses.ContrastiveLoss(0.9, 0.2, distance=d) for d in (DOT, distances.LpDistance(power=2))]
        for loss in kinds:
            assert_wraps(self, loss, batch)
            assert_wraps(self, losses.MultipleLosses([loss], [miners.PairMarginMiner(0.5, 1.5)]), batch)
            assert_same_step(self, *queues(loss, 32), batch)
            with tiny_blocks(indexed=True):
                assert_wraps(self, loss, batch)
            a, b, labels = batch["embeddings"], randn(24, 6, seed=1), batch["labels"]
            both = (loss(a, labels, None, b, labels[:]) + loss(b, labels, None, a, labels[:])) / 2
            own = (shard(self, rows) for rows in (a, b, labels))
            assert_close(TwoTowerLoss(loss)(*own), both, loss)


class TestHardInputs(Fused):
    """These batches are small, and so most go to the dense backend."""

    def test_backward_twice(self):
        batch = leaves(labelled())
        value = DistributedLossWrapper(losses.ContrastiveLoss(), backend="blockwise")(**batch)
        assert_close(*(torch.autograd.grad(value, batch["embeddings"], retain_graph=True) for _ in range(2)))

    @slow
    def test_sizes_that_are_no_multiple_of_a_real_block(self):
        for name in FUSED:
            small = name in ("NTXentLoss", "TripletMarginLoss")  # pml's own cost is cubic
            batch = with_references(labelled(3 if small else 259, 130), 2051, 1000)
            self.assert_fused(make_loss(name), batch)

    def test_low_temperatures_and_large_norms(self):
        for name, spread, rows in itertools.product(("NTXentLoss", "SupConLoss"), (0.05, 0.3, 1), (24, 48)):
            batch = clustered(rows, 12, spread)
            self.assert_fused(make_loss(name, temperature=0.01), batch)
            large = batch | {"embeddings": 10 * batch["embeddings"]}
            self.assert_fused(make_loss(name, temperature=1.0, distance=DOT), large)
        for name in ("ContrastiveLoss", "MultiSimilarityLoss", "TripletMarginLoss"):
            self.assert_fused(
                make_loss(name, distance=distances.LpDistance(normalize_embeddings=False)), large
            )

    @slow
    def test_supcon_counts_the_terms_that_pml_counts_in_float64(self):
        # Where a term is about 1e-16, pml's count may depend on the order in which it adds up a row. A batch
        # is an oracle only if pml agrees with itself, and then it is compared as it is.
        loss, compared, dropping = losses.SupConLoss(0.01), 0, 0
        for seed in range(40):
            rows, labels = clustered(24, 12, 0.15, seed).values()
            expected = loss(rows, labels)
            if all(abs(loss(rows[o], labels[o]) - expected) <= 1e-9 for o in map(torch.randperm, [24] * 30)):
                assert_close(DistributedLossWrapper(loss)(rows, labels), expected, seed)
                compared += 1
                dropping += expected > 1.01 * losses.SupConLoss(0.01, reducer=reducers.MeanReducer())(
                    rows, labels
                )
        self.assertGreaterEqual(min(compared, dropping), 25)

    def test_float32_follows_float64_pml(self):
        hard = [losses.NTXentLoss(0.01), losses.SupConLoss(0.01), losses.CircleLoss(gamma=256)]
        for loss, batch in itertools.product(
            [*hard, *map(make_loss, FUSED)], (labelled(40, 4), clustered(24, 12, 0.2))
        ):
            single = leaves(batch | {"embeddings": batch["embeddings"].float()})
            double = leaves(single | {"embeddings": single["embeddings"].double()})
            actual, expected = DistributedLossWrapper(loss, backend="blockwise")(**single), loss(**double)
            (actual + expected).backward()
            self.assertEqual(actual.dtype, torch.float32)
            assert_close(actual, expected, loss, 1e-5)
            found, wanted = single["embeddings"].grad, double["embeddings"].grad
            self.assertLessEqual((found - wanted).norm(), 1e-4 * wanted.norm(), loss)

    def test_float32_with_opposite_and_equal_rows_at_large_scales(self):
        batch = clustered(24, 2, 0.01)
        batch["embeddings"][batch["labels"] == 1] = -batch["embeddings"][batch["labels"] == 0]
        batch["labels"][:2] = torch.tensor([5, 6])  # so that cosines near 1 are negatives too
        for kind, scale in itertools.product((losses.NTXentLoss, losses.SupConLoss), (29.9, 30.1, 100)):
            single = leaves(batch | {"embeddings": batch["embeddings"].float()})
            double = leaves(single | {"embeddings": single["embeddings"].double()})
            actual, expected = DistributedLossWrapper(kind(1 / scale))(**single), kind(1 / scale)(**double)
            (65536 * (actual + expected)).backward()
            assert_close(actual, expected, scale, 1e-5)
            found, wanted = single["embeddings"].grad, double["embeddings"].grad
            self.assertLessEqual((found - wanted).norm(), 1e-4 * wanted.norm(), (kind, scale))

    def test_long_rows_assigned_to_a_moco_queue_do_not_overflow(self):
        queries, keys, rows = randn(8, 6).requires_grad_(), randn(8, 6, seed=1), 5 * randn(40, 6, seed=2)
        ours = MoCoLoss(6, 40).to(DEVICE)
        ours.embedding_memory, ours.has_been_filled = rows.float(), True
        unit, partners = (torch.nn.functional.normalize(each) for each in (queries, keys))
        logits = torch.cat([(unit * partners).sum(1, keepdim=True), unit @ rows.T], 1) / 0.07
        values = ours(queries.float(), keys.float()), -logits.log_softmax(1)[:, 0].mean()
        assert_close(*values, tolerance=1e-5)
        assert_close(*(torch.autograd.grad(value, queries) for value in values), tolerance=1e-4)

    def test_duplicate_and_zero_rows(self):
        batch = labelled(24)  # up to 25 rows, pml's cdist is exact
        batch["embeddings"][12:20] = batch["embeddings"][:8]
        batch["embeddings"][20] = batch["embeddings"][8] + 1e-5
        for name in FUSED:
            self.assert_fused(make_loss(name), batch)
        batch["embeddings"][21] = 0
        self.assert_fused(losses.SupConLoss(), batch)

    def test_duplicates_are_at_distance_zero_in_a_large_batch_too(self):
        class ExactDistance(distances.LpDistance):
            def compute_mat(self, anchors, refs):
                return torch.cdist(anchors, refs, compute_mode="donot_use_mm_for_euclid_dist")

        batch = {name: tensor.repeat_interleave(2, 0) for name, tensor in labelled(50, 25).items()}
        expected = losses.ContrastiveLoss(distance=ExactDistance())(**batch)
        ours = DistributedLossWrapper(losses.ContrastiveLoss())
        assert_close(ours(**batch), expected)
        assert_close(ours(batch["embeddings"].float(), batch["labels"]), expected, tolerance=1e-5)

    def test_float_labels(self):
        batch = with_references(labelled())
        self.assert_fused(losses.SupConLoss(), batch | {"labels": batch["labels"] / 2})


class TestHardInputsOnTheWalk(TestHardInputs):
    def setUp(self):
        limits = {name: getattr(tiles, name)._replace(dense=0) for name in ("CPU_LIMITS", "GPU_LIMITS")}
        patch = mock.patch.multiple(tiles, **limits)
        patch.start()
        self.addCleanup(patch.stop)


class TestMemory(RankTestCase):
    def step(self, queue, rows, classes):
        size, width = queue.embedding_memory.shape
        queue.enqueue(randn(size, width, dtype=torch.float32), randint(classes, size))
        anchors = randn(rows, width, seed=1, dtype=torch.float32).requires_grad_()
        with Allocations() as allocations:
            queue(anchors, randint(classes, rows, 1)).backward()
        self.assertGreater(anchors.grad.abs().sum(), 0)
        return allocations

    @slow
    def test_a_fused_queue_step_holds_neither_the_matrix_nor_a_copy_of_the_queue(self):
        recipes = [(make_loss(name), None) for name in FUSED]
        recipes += [
            (losses.MultiSimilarityLoss(), miner)
            for miner in (miners.MultiSimilarityMiner(), miners.PairMarginMiner())
        ]
        recipes += [(losses.TripletMarginLoss(), miners.BatchHardMiner())]
        for (loss, miner), classes in itertools.product(recipes, (2, 16384)):
            used = self.step(CrossBatchMemory(loss, 64, 65536, miner), 64, classes)
            if DEVICE.type == "cpu":  # the matrix and the queue are 16 MiB each
                self.assertLess(used.largest, 8 * MIB)
                self.assertLess(used.peak, (48 if classes == 2 else 12) * MIB)

    @slow
    def test_the_general_path_does_not_grow_with_the_anchors(self):
        for name in (
            "MultiSimilarityLoss",
            "TupletMarginLoss",
            "MarginLoss",
            "SignalToNoiseRatioContrastiveLoss",
        ):
            with tiny_blocks(2**14):
                few, many = (
                    self.step(CrossBatchMemory(make_loss(name), 4, 1024, backend="pml"), rows, 256).peak
                    for rows in (32, 128)
                )
            self.assertLess(many, 1.5 * few, name)

    def test_the_general_path_makes_no_copy_of_the_queue(self):
        for loss, miner in ((losses.MarginLoss(), miners.BatchEasyHardMiner()), (losses.SupConLoss(), None)):
            with tiny_blocks(2**13):
                used = self.step(CrossBatchMemory(loss, 64, 4096, miner, backend="pml"), 4, 1024)
            self.assertLess(used.peak, 4096 * 64 * 4)

    def test_chunks_keep_no_graphs(self):
        batch = leaves(labelled(256, 64))
        with tiny_blocks(2**11), Allocations() as used:
            value = DistributedLossWrapper(losses.GeneralizedLiftedStructureLoss())(**batch)
            self.assertLess(used.peak, 256 * 256 * 8)
            value.backward()

    def test_a_moco_step_is_two_matrix_products(self):
        queue = MoCoLoss(16, 5000)
        queue.enqueue(randn(5000, 16))
        with (
            Allocations(),
            counting_products() as counter,
        ):
            queue(randn(8, 16).requires_grad_(), randn(8, 16, seed=1)).backward()
        self.assertEqual(counter.get_total_flops(), 2 * (2 * 8 * 5000 * 16))
