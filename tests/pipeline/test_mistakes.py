"""Ordinary jobs that would train wrongly without a word: each is right, refused or warned of."""

import contextlib
import copy
import itertools
import pickle
import warnings
from unittest import mock

import torch
from pytorch_metric_learning import losses, miners, reducers
from torch.utils.checkpoint import checkpoint

import dml_dist
from dml_dist import (
    CrossBatchMemory,
    DistributedLossWrapper,
    DistributedMinerWrapper,
    MoCoLoss,
    SigLIPLoss,
    TwoTowerLoss,
    errors,
)
from tests.helpers.allocations import Allocations
from tests.helpers.launching import launch
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    assert_same_step,
    everyones,
    labelled,
    leaves,
    randn,
    shard,
    sharded,
    tiny_blocks,
)
from tests.helpers.queues import queues, state
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow, starts_ranks
from tests.helpers.zoo import FUSED, OwnStep, heads, make_loss


def warnings_of(call, times=3):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(times):
            call()
    return [str(warning.message) for warning in caught]


class TestNumbers(RankTestCase):
    @on_ranks(2)
    def test_an_anchor_without_positives_in_float32(self):
        batch = labelled(classes=2)
        batch = batch | {"embeddings": batch["embeddings"].float()}
        batch["labels"][-1] = 2
        weighted, summed = reducers.ClassWeightedReducer(torch.tensor([1.0, 1, 5])), reducers.SumReducer()
        for (reducer, scale), queued in itertools.product(((weighted, 1), (summed, 2)), (False, True)):
            theirs = losses.SupConLoss(reducer=reducer)
            theirs = losses.CrossBatchMemory(theirs, WIDTH, 30) if queued else theirs
            whole, own = leaves(batch), leaves(sharded(self, batch))
            (scale * DistributedLossWrapper(copy.deepcopy(theirs), True, backend="pml")(**own)).backward()
            (scale * theirs(**whole)).backward()
            assert_close(
                own["embeddings"].grad, self.size * shard(self, whole["embeddings"].grad), reducer, 1e-4
            )

    @on_ranks(2)
    def test_a_queue_inside_an_activation_checkpoint_is_refused(self):
        queue, moco = queues(losses.SupConLoss())[0], MoCoLoss(WIDTH, 30)
        opaque = DistributedLossWrapper(OwnStep(losses.SupConLoss(), WIDTH))
        rows, labels = leaves(sharded(self, labelled())).values()
        for reentrant, call in itertools.product(
            (False, True), ((queue, rows, labels), (moco, rows, rows), (opaque, rows, labels))
        ):
            queue.reset_queue(), moco.reset_queue(), opaque.loss.reset_queue()
            value = checkpoint(*call, use_reentrant=reentrant)
            self.assertRaisesRegex(errors.UnsupportedError, "checkpoint.*Call it outside", value.backward)
            self.assertEqual(queue.queue_idx + moco.queue_idx + opaque.loss.queue_idx, 18)  # written once
        ours = DistributedLossWrapper(losses.SupConLoss(), True)
        inside = lambda embeddings, labels: checkpoint(ours, embeddings, labels, use_reentrant=False)  # noqa: E731
        assert_same_step(self, ours, ours.loss, labelled(), call_ours=inside)

    @on_ranks(2)
    def test_merged_losses_inside_an_activation_checkpoint(self):
        a, b = (shard(self, randn(18, WIDTH, seed=seed)).requires_grad_() for seed in range(2))
        clip, siglip = TwoTowerLoss(losses.NTXentLoss()), SigLIPLoss()

        def both(a, b):
            return clip(a, b) + siglip(a, b, scale=5, bias=-1)

        for sizes in (contextlib.nullcontext, tiny_blocks):
            with sizes():
                values = both(a, b), checkpoint(both, a, b, use_reentrant=False)
                assert_close(*([value, *torch.autograd.grad(value, [a, b])] for value in values))

    @on_ranks(2)
    def test_enqueue_writes_from_a_backward_hook(self):
        for reentrant in (None, False, True):
            (ours, theirs), (rows, labels) = (
                queues(losses.SupConLoss()),
                leaves(sharded(self, labelled())).values(),
            )

            def layer(inputs, ours=ours, rows=rows, labels=labels):
                outputs = inputs.tanh()
                if outputs.requires_grad:
                    outputs.register_hook(lambda _: ours.enqueue(rows, labels))
                return outputs

            outputs = layer(rows) if reentrant is None else checkpoint(layer, rows, use_reentrant=reentrant)
            outputs.sum().backward()
            theirs(**labelled())
            self.assertEqual(state(ours), state(theirs), reentrant)
        with self.assertRaisesRegex(errors.UnsupportedError, "checkpoint"):
            checkpoint(
                lambda x: ours.enqueue(x, labels) or x.exp().sum(), rows, use_reentrant=False
            ).backward()

    @on_ranks(2)
    def test_two_likely_mistakes_are_warned_of_once(self):
        own, miner = sharded(self, labelled()), DistributedMinerWrapper(miners.BatchHardMiner())
        queue, plain = (
            CrossBatchMemory(losses.ContrastiveLoss(), WIDTH),
            DistributedLossWrapper(losses.NTXentLoss()),
        )
        (message,) = warnings_of(lambda: queue(**own, indices_tuple=miner(**own)))
        self.assertIn("miner=", message)
        rows, ids = own["embeddings"].requires_grad_(), shard(self, torch.arange(18))
        (message,) = warnings_of(lambda: plain(rows, ids, None, rows + 1, ids))
        self.assertIn("labels.clone()", message)
        for labels, ref_labels in ((ids, ids.clone()), (own["labels"], own["labels"])):
            fresh = DistributedLossWrapper(losses.NTXentLoss())
            self.assertEqual(
                warnings_of(lambda f=fresh, y=labels, z=ref_labels: f(rows, y, None, rows + 1, z)), []
            )

    @on_ranks(2)
    def test_labels_that_would_merge_and_temperatures_below_zero(self):
        rows, cold = randn(3, WIDTH), torch.tensor(-1.0, device=DEVICE)
        for labels in ([2**63 + 1, 2**63 + 2, 5], [2**63 + 1, 2**63 + 2, -5], [2**60 + 1, 2**60 + 2, 0.5]):
            with self.assertRaisesRegex(
                errors.InputError, "rank 0.*labels has" if self.size > 1 else "labels has"
            ):
                DistributedLossWrapper(losses.SupConLoss())(rows, labels if self.rank == 0 else [0, 1, 2])
        used = TwoTowerLoss(losses.NTXentLoss())
        used(rows, rows, temperature=-cold)
        if DEVICE.type == "cpu":  # a GPU is not waited for, and gives NaN
            self.assertRaisesRegex(errors.InputError, "must be positive", used, rows, rows, temperature=cold)
        for call in (
            lambda: MoCoLoss(WIDTH, 30, cold),
            lambda: TwoTowerLoss(losses.NTXentLoss())(rows, rows, temperature=cold),
            lambda: DistributedLossWrapper(losses.SupConLoss(cold))(rows, [0, 0, 1]),
        ):
            self.assertRaisesRegex(errors.InputError, "temperature must be positive", call)

    @on_ranks(2)
    def test_pml_s_code_never_sees_a_non_finite_row(self):
        batch = labelled()
        batch["embeddings"][-1] = torch.nan
        for name in ("HistogramLoss", "DynamicSoftMarginLoss"):
            loss = make_loss(name)
            with mock.patch.object(loss, "compute_loss") as compute:
                self.assertTrue(DistributedLossWrapper(loss)(**sharded(self, batch)).isnan())
            compute.assert_not_called()

    def test_training_after_a_first_call_in_inference_mode(self):
        for name, efficient in itertools.product(("SphereFaceLoss", "LargeMarginSoftmaxLoss"), (False, True)):
            ours = DistributedLossWrapper(make_loss(name).double(), efficient)
            with torch.inference_mode():
                ours(**labelled())
            assert_same_step(self, ours, make_loss(name).double(), labelled())

    def test_a_queue_too_large_to_allocate(self):
        for size in (10**12, 10**30):
            self.assertRaisesRegex(errors.InputError, "memory_size=.*GiB", MoCoLoss, 128, size)


class TestSavedState(RankTestCase):
    @on_ranks(2)
    def test_queues_unpickled_from_different_steps(self):
        ours, saved = queues(losses.SupConLoss(), 18)[0], []
        for step in range(2):
            ours(**sharded(self, labelled(seed=step)))
            saved.append(pickle.dumps(ours))
        if self.size > 1:
            restored = pickle.loads(saved[self.rank > 0])
            self.assertRaisesRegex(
                errors.RankMismatchError, "contents", restored, **sharded(self, labelled())
            )

    @on_ranks(2)
    def test_parameters_loaded_on_rank_0_are_copied_again(self):
        theirs = make_loss("ArcFaceLoss").to(DEVICE, torch.float64)
        ours = DistributedLossWrapper(copy.deepcopy(theirs), True)
        for module, prefix in ((ours, "loss."), (ours.loss, ""), (torch.nn.Sequential(ours), "0.loss.")):
            assert_same_step(self, ours, theirs, labelled())
            theirs.W.data += 1
            if self.rank == 0:
                module.load_state_dict(theirs.state_dict(prefix=prefix))
        assert_same_step(self, ours, theirs, labelled())
        self.assertEqual(len(set(everyones(str(ours.loss.W.tolist())))), 1)

    def test_a_load_is_all_or_nothing(self):
        def build(classes=4, sizes=(20, 20)):
            inside = [queues(losses.SupConLoss(), size)[own] for own, size in zip((1, 0), sizes, strict=True)]
            ours = DistributedLossWrapper(
                losses.MultipleLosses([losses.ArcFaceLoss(classes, WIDTH), *inside])
            )
            ours(**labelled(seed=classes + sum(sizes)))
            return ours

        ours = build()
        before = copy.deepcopy(ours.state_dict())
        for other in (build(5), build(sizes=(21, 20)), build(sizes=(20, 21))):
            self.assertRaises(errors.CheckpointError, ours.load_state_dict, other.state_dict())
            assert_close(ours.state_dict(), before, tolerance=0)

    @slow
    @on_ranks(2)
    def test_eval_mode_does_not_write_at_all(self):
        names = (*FUSED, "MarginLoss", "NCALoss")
        for name, indexed, rows in itertools.product(names, (False, True), (4, 10, 19)):
            ours, theirs = queues(make_loss(name))
            assert_same_step(self, ours, theirs, labelled(rows))
            versions, before = (ours.embedding_memory._version, ours.label_memory._version), state(ours)
            with tiny_blocks(200, indexed=indexed):
                assert_same_step(self, ours.eval(), theirs, labelled(13, seed=1))
            self.assertEqual((ours.embedding_memory._version, ours.label_memory._version), versions)
            self.assertEqual(state(ours), before)

    def test_a_fused_step_in_eval_mode_does_not_copy_the_queue(self):
        ours = CrossBatchMemory(losses.SupConLoss(), 64, 65536).to(DEVICE).eval()
        ours.has_been_filled, batch = True, labelled(8, width=64)
        with Allocations() as used:
            ours(batch["embeddings"].float(), batch["labels"] + 1)
        self.assertLess(used.largest, ours.embedding_memory.nbytes // 4 if DEVICE.type == "cpu" else 2**30)


def without_a_process_group():
    loss, batch = DistributedLossWrapper(losses.ArcFaceLoss(3, WIDTH), sharded=True), labelled()
    messages = warnings_of(lambda: [loss(**batch), dml_dist.all_gather(batch["labels"])])
    print(f"{sum('init_process_group' in message for message in messages)} warnings")


class TestRightPrograms(RankTestCase):
    @on_ranks(2)
    def test_eval_mode_takes_more_rows_than_the_queue_holds(self):
        queries, keys = randn(32, WIDTH), randn(32, WIDTH, seed=1)
        for build in (
            lambda size: MoCoLoss(WIDTH, size),
            lambda size: dml_dist.InfoNCELoss(embedding_size=WIDTH, memory_size=size),
        ):
            small, large = build(16).double().eval(), build(64).double()
            for loss in (small, large):
                loss.enqueue(shard(self, randn(9, WIDTH, seed=2)))
            assert_close(*(loss(shard(self, queries), shard(self, keys)) for loss in (small, large)))
            self.assertEqual(small.queue_idx, 9)

    @on_ranks(2)
    def test_a_whole_optimizer_state_is_sliced_in_the_first_step(self):
        head, whole = heads()
        theirs = torch.optim.Adam(whole.parameters())
        whole(**labelled()).backward(), theirs.step()
        ours = torch.optim.Adam(head.parameters())
        ours.load_state_dict(theirs.state_dict())
        ours.step()
        for name in ("exp_avg", "exp_avg_sq"):
            moment = ours.state[head.loss.W][name]
            assert_close(moment, theirs.state[whole.W][name].tensor_split(self.size, 1)[self.rank])
            self.assertEqual(moment.untyped_storage().nbytes(), head.loss.W.nbytes)

    @starts_ranks
    def test_a_launch_without_a_process_group_gets_one_warning(self):
        self.assertEqual(launch(without_a_process_group).count("1 warnings"), 2)
        self.assertIn("0 warnings", launch(without_a_process_group, ranks=None))
