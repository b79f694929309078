"""What users really pass, and the contexts they call from."""

import copy
import itertools
import pickle
import types

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses, miners

import dml_dist
from dml_dist import CrossBatchMemory, DistributedLossWrapper, DistributedMinerWrapper, errors
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    assert_same_step,
    labelled,
    layouts,
    leaves,
    randn,
    sharded,
)
from tests.helpers.queues import queues, state
from tests.helpers.ranks import DEVICE, RankTestCase, join_group, on_ranks, slow
from tests.helpers.zoo import CentredContrastive, make_loss


class TestArguments(RankTestCase):
    @on_ranks(3)
    def test_labels_of_any_kind(self):
        batch, loss = labelled(), losses.SupConLoss()
        kinds = [
            torch.Tensor.tolist,
            list,
            lambda y: y.cpu().numpy(),
            torch.Tensor.cpu,
            torch.Tensor.int,
            torch.Tensor.byte,
        ]
        floats = [lambda y: y / 4, lambda y: (y / 4).double(), lambda y: (y / 4).tolist()]
        for counts, choices in itertools.product(layouts(18, self.size), (kinds, floats)):
            own = sharded(self, batch, counts)
            for turn in range(len(choices)):
                labels = choices[(turn + self.rank) % len(choices)](own["labels"])
                assert_close(DistributedLossWrapper(loss, True)(own["embeddings"], labels), loss(**batch))

    @on_ranks(2)
    def test_non_contiguous_arguments(self):
        def strided(module):
            return lambda embeddings, labels: module(
                embeddings.T.contiguous().T, labels.repeat_interleave(2)[::2]
            )

        ours, theirs = queues(losses.ContrastiveLoss())
        assert_same_step(self, ours, theirs, labelled(), call_ours=strided(ours))
        ours = DistributedLossWrapper(losses.ContrastiveLoss(), True)
        assert_same_step(self, ours, ours.loss, labelled(), call_ours=strided(ours))

    @on_ranks(2)
    def test_an_empty_rank_whose_rows_need_no_gradient(self):
        whole, loss = leaves(labelled()), losses.NTXentLoss()
        own = leaves(labelled()) if self.rank == 0 else {"embeddings": randn(0, WIDTH), "labels": []}
        DistributedLossWrapper(loss, True)(**own).backward()
        loss(**whole).backward()
        if self.rank == 0:
            assert_close(own["embeddings"].grad, self.size * whole["embeddings"].grad)

    def test_bad_constructor_arguments(self):
        for make in (
            lambda: CrossBatchMemory(losses.NTXentLoss(), 0),
            lambda: CrossBatchMemory(losses.NTXentLoss(), 8, 1.5),
            lambda: CrossBatchMemory(losses.NTXentLoss(), 8, miner=losses.NTXentLoss()),
            lambda: CrossBatchMemory(None, 8),
            lambda: DistributedLossWrapper(losses.NTXentLoss(), timeout=0),
            lambda: DistributedLossWrapper(
                losses.MultipleLosses([DistributedLossWrapper(losses.NTXentLoss())])
            ),
            lambda: DistributedMinerWrapper(losses.NTXentLoss()),
            lambda: dml_dist.MoCoLoss(8, temperature=0),
            lambda: dml_dist.MoCoLoss(8, backend="pml"),
            lambda: dml_dist.TwoTowerLoss(make_loss("ArcFaceLoss")),
        ):
            self.assertRaises(errors.DmlDistError, make)


class TestGroups(RankTestCase):
    @on_ranks(3)
    def test_a_subgroup_without_rank_0(self):
        group = dist.new_group(list(range(min(1, self.size - 1), self.size)))
        theirs = losses.MultipleLosses(
            [losses.NTXentLoss(), make_loss("ArcFaceLoss"), losses.TripletMarginLoss(triplets_per_anchor=2)]
        )
        ours = DistributedLossWrapper(copy.deepcopy(theirs.to(DEVICE, torch.float64)), True, group=group)
        if self.rank == 0 and self.size > 1:
            self.assertRaisesRegex(errors.InputError, "includes rank 0", ours, **labelled())
            return
        place = types.SimpleNamespace(rank=group.rank(), size=group.size())
        for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
            self.assertIs(module.group, group)
            assert_same_step(place, module, theirs, labelled())

    @on_ranks(2)
    def test_construction_before_the_group_and_a_group_made_again(self):
        dist.destroy_process_group()
        ours, theirs = queues(losses.SupConLoss())
        assert_same_step(types.SimpleNamespace(rank=0, size=1), ours, theirs, labelled(10))
        for turn in range(3):
            join_group(self, f"again {turn}")
            assert_same_step(self, ours, theirs, labelled(10, seed=turn + 1))
            dist.barrier()
            dist.destroy_process_group()


class TestContexts(RankTestCase):
    @on_ranks(2)
    def test_copies_are_independent(self):
        ours, theirs = queues(losses.SupConLoss())
        wrapped = DistributedLossWrapper(copy.deepcopy(theirs), True)
        for module in (ours, wrapped):
            oracle = copy.deepcopy(theirs)
            assert_same_step(self, module, oracle, labelled(10))
            before = copy.deepcopy(module.state_dict())
            for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
                assert_same_step(self, clone, copy.deepcopy(oracle), labelled(10, seed=1))
                clone.load_state_dict(before)
            assert_close(module.state_dict(), before)

    @on_ranks(2)
    def test_no_grad_and_inference_mode(self):
        for context, name in itertools.product(
            (torch.inference_mode, torch.no_grad), ("SupConLoss", "MarginLoss", "TripletMarginLoss")
        ):
            with context():
                ours, theirs = queues(make_loss(name))
                own = sharded(self, labelled(10))
                value = ours(**own)
                assert_close(
                    DistributedLossWrapper(make_loss(name), True)(**own), make_loss(name)(**labelled(10))
                )
                self.assertEqual(
                    len(DistributedMinerWrapper(miners.BatchHardMiner(), True)(**own)[0]), len(own["labels"])
                )
            _, theirs = queues(make_loss(name))
            assert_close(value, theirs(**labelled(10)))
            self.assertFalse(value.requires_grad)
            assert_same_step(self, ours, theirs, labelled(10, seed=1))

    @slow
    @on_ranks(2)
    def test_under_torch_compile(self):
        ours, theirs = queues(losses.SupConLoss())
        step = torch.compile(
            lambda embeddings, labels: ours(embeddings.tanh(), labels) * 2, backend="aot_eager"
        )
        for seed in range(2):
            plain = lambda embeddings, labels: theirs(embeddings.tanh(), labels) * 2  # noqa: E731
            assert_same_step(self, ours, theirs, labelled(10, seed=seed), call_ours=step, call_theirs=plain)
        self.assertEqual(state(ours), state(theirs))

    @on_ranks(2)
    def test_deterministic_losses_leave_the_generator_alone(self):
        torch.manual_seed(self.rank)
        before = torch.get_rng_state()
        for loss in (losses.NTXentLoss(), CentredContrastive()):
            DistributedLossWrapper(loss)(**sharded(self, labelled()))
        self.assertTrue(torch.equal(torch.get_rng_state(), before))
