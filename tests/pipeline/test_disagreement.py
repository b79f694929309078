"""One rank passes something else: all raise the same error, the queue is kept, and the next call works."""

import contextlib
import copy

import torch
from pytorch_metric_learning import losses, miners

import dml_dist
from dml_dist import CrossBatchMemory, DistributedLossWrapper, DistributedMinerWrapper, errors
from tests.helpers.oracle import (
    WIDTH,
    assert_same_step,
    assert_wraps,
    everyones,
    labelled,
    leaves,
    randn,
    sharded,
    with_references,
)
from tests.helpers.queues import queues, state
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import make_loss

SIZES = (2, 3)


class Disagreeing(RankTestCase):
    @property
    def odd(self):
        return self.rank == self.size - 1

    def assert_all_raise(self, kind, words, call):
        self.require_peers()
        with self.assertRaises(kind) as raised:
            call()
        message = str(raised.exception)
        self.assertEqual(set(everyones(message)), {message})
        for word in (f"rank {self.size - 1}", *words):
            self.assertIn(word, message)


class TestArguments(Disagreeing):
    @slow
    @on_ranks(*SIZES)
    def test_bad_arguments_leave_the_queue_alone(self):
        self.require_peers()
        own = sharded(self, labelled(12))
        rows, labels = own["embeddings"], own["labels"]
        cases = [
            ({"embeddings": rows[:, :5]}, ValueError, ["embeddings", "width 5", "6"]),
            ({"embeddings": rows.float()}, ValueError, ["embeddings dtype", "float32", "float64"]),
            ({"embeddings": rows[None]}, ValueError, ["embeddings"]),
            ({"embeddings": rows[..., None]}, ValueError, ["embeddings", "2 axes", "3"]),
            ({"embeddings": rows.long()}, TypeError, ["embeddings", "int64"]),
            ({"embeddings": None}, TypeError, ["embeddings", "NoneType"]),
            ({"labels": labels[:2]}, ValueError, ["labels has 2"]),
            ({"labels": labels + 0.5}, ValueError, ["labels", ".5"]),
            ({"labels": ["a"] * len(labels)}, TypeError, ["labels"]),
            ({"labels": None}, ValueError, ["labels"]),
            ({"enqueue_mask": labels > 0}, ValueError, ["enqueue_mask", "None", "given"]),
            ({"enqueue_mask": labels}, TypeError, ["enqueue_mask", "bool", "int64"]),
            ({"indices_tuple": ([0], [1], [2])}, ValueError, ["indices_tuple", "None"]),
        ]
        for efficient in (False, True):
            ours, theirs = queues(losses.SupConLoss(), efficient=efficient)
            for step, (change, kind, words) in enumerate(cases):
                before = state(ours)
                arguments = own | change if self.odd else own
                self.assert_all_raise(kind, words, lambda queue=ours, arguments=arguments: queue(**arguments))
                self.assertEqual(state(ours), before)
                assert_same_step(self, ours, theirs, labelled(12, seed=step))

    @on_ranks(*SIZES)
    def test_the_wrappers_arguments(self):
        own = sharded(self, with_references(labelled(12)))
        cases = [
            ({k: own[k][:, :5] for k in ("embeddings", "ref_emb")}, ["embeddings width", "5", "6"]),
            ({"labels": own["labels"].float()}, ["labels dtype", "int64", "float32"]),
            ({"ref_labels": own["ref_labels"].double()}, ["ref_labels dtype", "int64", "float64"]),
            ({"ref_emb": None, "ref_labels": None}, ["ref_emb", "None", "given"]),
            ({"ref_emb": own["ref_emb"].float()}, ["ref_emb dtype", "float32"]),
        ]
        for module in (
            DistributedLossWrapper(losses.NTXentLoss(), True),
            DistributedMinerWrapper(miners.BatchHardMiner()),
        ):
            for change, words in cases:
                arguments = own | change if self.odd else own
                self.assert_all_raise(errors.RankMismatchError, words, lambda m=module, a=arguments: m(**a))
        assert_wraps(self, losses.NTXentLoss(), labelled())

    @on_ranks(*SIZES)
    def test_indices_out_of_range(self):
        own = sharded(self, labelled(12))
        for module in (
            DistributedLossWrapper(losses.TripletMarginLoss()),
            queues(losses.TripletMarginLoss())[0],
        ):
            for bad, word in (
                (([0], [1], [12]), "12"),
                (([99], [1], [2]), "99"),
                (([0], [-1], [2]), "-1"),
                (([0], [1], [2, 3]), "lengths"),
            ):
                indices = bad if self.odd else ([0], [1], [11])
                self.assert_all_raise(
                    errors.InputError,
                    ["indices_tuple", word],
                    lambda m=module, i=indices: m(**own, indices_tuple=i),
                )

    @on_ranks(*SIZES)
    def test_more_rows_than_the_queue_holds(self):
        own = sharded(self, labelled(12))
        queue, moco = CrossBatchMemory(losses.NTXentLoss(), WIDTH, 11), dml_dist.MoCoLoss(WIDTH, 11)
        everything = own["labels"] >= 0
        calls = [
            lambda: queue(**own),
            lambda: queue(**own, enqueue_mask=everything),
            lambda: queue.enqueue(**own),
        ]
        for call in (*calls, lambda: moco(own["embeddings"], own["embeddings"])):
            with self.assertRaisesRegex(errors.InputError, "12 rows.*memory_size is 11"):
                call()
        self.assertEqual((queue.queue_idx, moco.queue_idx), (0, 0))

    @on_ranks(*SIZES)
    def test_the_other_entry_points(self):
        rows, labels = randn(4, 5 if self.odd else 6), [0, 0, 1, 1]
        for call in (
            lambda: dml_dist.all_gather(rows),
            lambda: dml_dist.shuffle_batch(rows),
            lambda: dml_dist.MoCoLoss(6, 64)(rows, rows),
            lambda: dml_dist.MoCoLoss(6, 64).enqueue(rows),
            lambda: dml_dist.TwoTowerLoss(losses.NTXentLoss())(rows, rows),
            lambda: dml_dist.evaluate_retrieval(rows, labels),
            lambda: CrossBatchMemory(losses.NTXentLoss(), 6).enqueue(rows, labels),
        ):
            self.assert_all_raise(ValueError, ["width", "5", "6"], call)
        same_bytes = randn(4, 2, dtype=torch.float32).view(torch.int32 if self.odd else torch.float32)
        self.assert_all_raise(
            ValueError, ["dtype", "int32", "float32"], lambda: dml_dist.all_gather(same_bytes)
        )
        clip, rows = dml_dist.TwoTowerLoss(losses.NTXentLoss()), randn(4, 6)
        self.assert_all_raise(
            ValueError, ["temperature"], lambda: clip(rows, rows, temperature=0.5 if self.odd else None)
        )
        self.assert_all_raise(ValueError, ["aligned"], lambda: clip(rows, rows[: 3 if self.odd else 4]))
        self.assert_all_raise(
            ValueError, ["k:"], lambda: dml_dist.evaluate_retrieval(rows, labels, k=1 + self.odd)
        )


class TestModules(Disagreeing):
    @on_ranks(*SIZES)
    def test_different_settings(self):
        own, usual = (
            sharded(self, labelled(12)),
            {"loss": losses.SupConLoss(), "embedding_size": WIDTH, "memory_size": 30},
        )
        for change, words in (
            ({"efficient": False}, ["efficient", "True", "False"]),
            ({"loss": losses.NTXentLoss()}, ["SupConLoss", "NTXentLoss"]),
            ({"memory_size": 31}, ["memory_size", "30", "31"]),
            ({"miner": miners.BatchHardMiner()}, ["miner", "BatchHardMiner"]),
            ({"backend": "pml"}, ["backend", "auto", "pml"]),
        ):
            queue = CrossBatchMemory(**usual | change if self.odd else usual)
            self.assert_all_raise(errors.RankMismatchError, words, lambda queue=queue: queue(**own))
        queue = CrossBatchMemory(**usual).train(not self.odd)
        self.assert_all_raise(errors.RankMismatchError, ["train()", "eval()"], lambda: queue(**own))
        with torch.no_grad() if self.odd else contextlib.nullcontext():
            self.assert_all_raise(errors.RankMismatchError, ["grad mode"], lambda: queue.train()(**own))
        classifier = DistributedLossWrapper(losses.ArcFaceLoss(4 + self.odd, WIDTH))
        self.assert_all_raise(errors.RankMismatchError, ["(6, 4)", "(6, 5)"], lambda: classifier(**own))

    @on_ranks(*SIZES)
    def test_one_rank_in_the_miner_and_another_in_the_loss(self):
        module = (
            DistributedMinerWrapper(miners.BatchHardMiner())
            if self.odd
            else DistributedLossWrapper(losses.NTXentLoss())
        )
        words = ["DistributedMinerWrapper", "DistributedLossWrapper"]
        self.assert_all_raise(errors.RankMismatchError, words, lambda: module(**sharded(self, labelled())))
        assert_wraps(self, losses.NTXentLoss(), labelled())

    @on_ranks(*SIZES)
    def test_a_rank_that_skipped_backward_and_went_on(self):
        loss, own = DistributedLossWrapper(losses.NTXentLoss(), True), leaves(sharded(self, labelled()))
        value = loss(**own)
        self.assert_all_raise(
            errors.RankMismatchError, ["backward"], lambda: loss(**own) if self.odd else value.backward()
        )
        assert_wraps(self, losses.NTXentLoss(), labelled())

    @on_ranks(*SIZES)
    def test_backward_through_different_gathers(self):
        first, second = (dml_dist.all_gather(randn(2, width).requires_grad_()) for width in (3, 4))
        self.assert_all_raise(
            errors.RankMismatchError, ["backward"], (second if self.odd else first).sum().backward
        )

    @on_ranks(*SIZES)
    def test_a_queue_restored_on_one_rank(self):
        ours, theirs = queues(losses.SupConLoss(), 24)
        saved = []
        for step in range(4):
            assert_same_step(self, ours, theirs, labelled(12, seed=step))
            saved.append(copy.deepcopy(ours.state_dict()))
        for earlier, word in ((2, "position"), (1, "contents")):  # the second has the same position
            if self.odd:
                ours.load_state_dict(saved[earlier])
            for _ in range(2):
                self.assert_all_raise(
                    errors.RankMismatchError, [word, "restored"], lambda: ours(**sharded(self, labelled(12)))
                )
        if self.odd:
            ours.load_state_dict(saved[-1])
        assert_same_step(self, ours, theirs, labelled(12, seed=9))

    @on_ranks(*SIZES)
    def test_the_loss_raises_on_one_rank_s_anchors(self):
        ours, theirs = queues(losses.MultiSimilarityLoss())
        assert_same_step(self, ours, theirs, labelled(12))
        before, own = state(ours), sharded(self, labelled(12, seed=1))
        contradiction = ([0], [1], [0], [1]) if self.odd else ([], [], [], [])
        words = ["AssertionError", "positive or negative"]
        self.assert_all_raise(errors.RankFailedError, words, lambda: ours(**own, indices_tuple=contradiction))
        self.assertEqual(state(ours), before)
        assert_same_step(self, ours, theirs, labelled(12, seed=2))
        if DEVICE.type == "cpu":  # on CUDA, an index out of range poisons the process
            classifier = DistributedLossWrapper(make_loss("SphereFaceLoss"), True)
            labels = own["labels"] + 9 * self.odd
            self.assert_all_raise(
                errors.RankFailedError, ["IndexError"], lambda: classifier(own["embeddings"], labels)
            )
            fused = DistributedLossWrapper(make_loss("ArcFaceLoss"), True)
            self.assert_all_raise(errors.InputError, ["0 to 3"], lambda: fused(own["embeddings"], labels))

    @on_ranks(2)
    def test_an_error_of_the_whole_batch_is_pml_s_own(self):
        for efficient in (False, True):
            with self.assertRaisesRegex(ValueError, "same number of elements"):
                DistributedLossWrapper(losses.SmoothAPLoss(), efficient)(**sharded(self, labelled(10)))
