"""The route changes the cost and nothing else, and follows every change that a user makes."""

import copy
import itertools
import random
import types
import warnings
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from pytorch_metric_learning import distances, losses, miners, reducers
from torch import nn

from dml_dist import CrossBatchMemory, DistributedLossWrapper, DistributedMinerWrapper, errors
from dml_dist.pml.routing import description
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    assert_same_step,
    assert_wraps,
    everyones,
    labelled,
    leaves,
    seeded,
    sharded,
    tiny_blocks,
)
from tests.helpers.queues import queues, state
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import BY_ANCHOR, BY_ROW, FUSED, OwnStep, make_loss


def class_weights():
    return torch.tensor([0.5, 1.0, 3.0, 2.0], dtype=torch.float64, device=DEVICE)


class Jittered(reducers.MeanReducer):
    def element_reduction(self, terms, *_):
        return (terms * torch.rand_like(terms)).mean() * random.random() * np.random.rand()


class OwnSum(losses.MultipleLosses):
    pass


def statistics(*modules):
    parts = [part for module in modules for part in module.modules()]
    return [{name: float(getattr(p, name)) for name in getattr(p, "_record_these_stats", ())} for p in parts]


class TestLearnedReducers(RankTestCase):
    @slow
    @on_ranks(2)
    def test_every_loss_with_every_reducer_that_learns(self):
        def kinds():
            yield reducers.ClassWeightedReducer(nn.Parameter(class_weights()))
            yield reducers.PerAnchorReducer(reducers.ClassWeightedReducer(nn.Parameter(class_weights())))
            yield reducers.ThresholdReducer(low=nn.Parameter(torch.tensor(0.1)))

        refuses_per_anchor = ("TripletMarginLoss", "MarginLoss", "TupletMarginLoss", "AngularLoss")
        for name in (*BY_ANCHOR, *BY_ROW, "NCALoss", "IntraPairVarianceLoss", "FastAPLoss"):
            for reducer in kinds():
                if name not in refuses_per_anchor or not isinstance(reducer, reducers.PerAnchorReducer):
                    with tiny_blocks(200):
                        assert_wraps(self, make_loss(name, reducer=reducer), labelled())
        for name in ("MultiSimilarityLoss", "CircleLoss"):
            assert_wraps(self, make_loss(name, reducer=next(kinds())), labelled(80))
            assert_same_step(self, *queues(make_loss(name, reducer=next(kinds()))), labelled())

    @on_ranks(2)
    def test_weights_that_are_computed_or_that_pml_casts(self):
        for name, efficient in itertools.product(
            ("MultiSimilarityLoss", "NTXentLoss", "NCALoss"), (False, True)
        ):
            logs, cast = (
                [class_weights().log().requires_grad_() for _ in range(2)],
                nn.Parameter(class_weights().float()),
            )
            theirs, ours, narrow = (make_loss(name) for _ in range(3))
            for loss, weights in ((theirs, logs[0].exp()), (ours, logs[1].exp()), (narrow, cast)):
                loss.reducer = reducers.ClassWeightedReducer(weights)
            theirs(**labelled()).backward()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", errors.WholeBatchWarning)
                for loss in (ours, narrow):
                    DistributedLossWrapper(loss, efficient)(**sharded(self, labelled())).backward()
            assert_close(logs[1].grad, logs[0].grad, name)
            assert_close(cast.grad, logs[0].grad / class_weights(), name, 1e-6)
            self.assertIs(dict(narrow.named_parameters())["reducer.weights"], cast)


class TestSameValue(RankTestCase):
    @on_ranks(2)
    def test_duplicate_rows_at_any_size(self):
        for rows in (8, 32, 100):
            batch = labelled(rows, rows // 2)
            batch = {
                "embeddings": batch["embeddings"].float().repeat(2, 1),
                "labels": batch["labels"].repeat(2),
            }
            first, *others = (
                DistributedLossWrapper(losses.ContrastiveLoss(), efficient, backend=backend)(
                    **sharded(self, batch)
                )
                for efficient, backend in itertools.product((False, True), ("auto", "blockwise"))
            )
            assert_close(others, [first] * 3, rows, 1e-6)

    @on_ranks(1, 2)
    def test_a_fused_miner_keeps_float32_uncapped(self):
        batch, loss = labelled(), losses.NTXentLoss(0.005)
        own = sharded(self, batch | {"embeddings": batch["embeddings"].float()})
        for miner, efficient in itertools.product(
            (miners.BatchHardMiner(), miners.PairMarginMiner(1.4, 1.0)), (False, True)
        ):
            ours, expected = (
                DistributedLossWrapper(loss, efficient, miner=miner),
                loss(**batch, indices_tuple=miner(**batch)),
            )
            self.assertGreater(expected, 88)  # where pml caps a float32 term
            self.assertIn("blockwise", repr(ours))
            assert_close(ours(**own), expected, miner, 1e-5)

    def test_batch_hard_keeps_its_second_derivatives(self):
        loss, miner, found = losses.NTXentLoss(), miners.BatchHardMiner(), []
        for call in (
            DistributedLossWrapper(loss, miner=miner),
            lambda **b: loss(**b, indices_tuple=miner(**b)),
        ):
            batch = leaves(labelled())
            (slope,) = torch.autograd.grad(call(**batch), batch["embeddings"], create_graph=True)
            found.append(torch.autograd.grad(slope.square().sum(), batch["embeddings"]))
        assert_close(*found)

    @on_ranks(2)
    def test_statistics_change_no_value(self):
        batch = labelled(40, 4, width=4)
        own = sharded(self, batch | {"embeddings": batch["embeddings"].float()})
        for name, efficient in itertools.product(("NTXentLoss", "SupConLoss"), (False, True)):
            loss = make_loss(name, temperature=0.01, collect_stats=True)
            assert_close(DistributedLossWrapper(loss, efficient)(**own), loss(**batch), name, 1e-5)

    @slow
    @on_ranks(2)
    def test_statistics_are_those_of_the_global_batch(self):
        with mock.patch("pytorch_metric_learning.utils.common_functions.COLLECT_STATS", True):
            kinds = [make_loss(name) for name in (*FUSED, "MarginLoss", "ArcFaceLoss")]
            per_anchor = reducers.PerAnchorReducer(reducers.ThresholdReducer(0.1, 0.9))
            kinds.append(losses.ContrastiveLoss(reducer=per_anchor))
            kinds.append(
                losses.MultipleLosses([make_loss("TripletMarginLoss")], [miners.TripletMarginMiner()])
            )
            kinds.append(losses.MultipleLosses([make_loss("ContrastiveLoss")], [miners.PairMarginMiner()]))
            kinds.append(losses.CrossBatchMemory(make_loss("ContrastiveLoss"), WIDTH, 30))
            miner = miners.TripletMarginMiner()
        for theirs, efficient in itertools.product(kinds, (False, True)):
            theirs = copy.deepcopy(theirs).to(DEVICE, torch.float64)
            ours = DistributedLossWrapper(copy.deepcopy(theirs), efficient)
            with tiny_blocks():
                assert_same_step(self, ours, theirs, labelled())
                assert_close(statistics(ours.loss), statistics(theirs))
        ours = DistributedMinerWrapper(copy.deepcopy(miner), True)
        ours(**sharded(self, labelled())), miner(**labelled())
        assert_close(statistics(ours.miner), statistics(miner))

    @on_ranks(2)
    def test_a_reducer_that_draws_makes_one_draw(self):
        for efficient in (False, True):
            theirs = losses.SupConLoss(reducer=Jittered())
            ours = DistributedLossWrapper(copy.deepcopy(theirs), efficient)
            assert_same_step(
                self,
                ours,
                theirs,
                labelled(),
                call_ours=seeded(ours, self.rank),
                call_theirs=seeded(theirs, 0),
            )
            self.assertEqual(len(set(everyones(random.random()))), self.size)

    @on_ranks(2)
    def test_eval_mode_leaves_any_pml_queue_alone(self):
        def queue(kind=losses.CrossBatchMemory):
            return kind(losses.ContrastiveLoss(), WIDTH, 30).to(DEVICE, torch.float64)

        mined = losses.MultipleLosses([queue()], [miners.BatchHardMiner()])
        for theirs in (mined, queue(OwnStep), OwnSum([queue()])):
            ours = DistributedLossWrapper(copy.deepcopy(theirs))
            assert_same_step(self, ours, theirs, labelled())
            before = copy.deepcopy(ours.state_dict())
            self.assertEqual(before["queue0._extra_state"].tolist(), [1, 18, 18])
            if theirs is mined:  # the miner's rows are read as slots, which must not contradict the labels
                ours.loss.miners[0] = theirs.miners[0] = miners.PairMarginMiner(9, 0)
            assert_same_step(self, ours.eval(), theirs, labelled(seed=1))
            assert_close(ours.state_dict(), before, tolerance=0)


class TestChanges(RankTestCase):
    @on_ranks(2)
    def test_changes_between_steps_take_effect(self):
        theirs = losses.TripletMarginLoss()
        ours = DistributedLossWrapper(copy.deepcopy(theirs), True)
        for change, route in (
            (lambda loss: None, "blockwise"),
            (lambda loss: setattr(loss, "margin", 0.7), "blockwise"),
            (lambda loss: setattr(loss, "margin", nn.Parameter(class_weights()[0])), "blockwise"),
            (lambda loss: setattr(loss, "reducer", reducers.SumReducer()), "blockwise"),
            (lambda loss: setattr(loss.distance, "p", 1), "by rows"),
            (lambda loss: setattr(loss, "distance", distances.CosineSimilarity()), "blockwise"),
            (lambda loss: setattr(loss, "reducer", reducers.ThresholdReducer(0.2)), "by rows"),
            (lambda loss: setattr(loss, "swap", True), "whole"),
        ):
            change(theirs), change(ours.loss)
            assert_same_step(self, ours, theirs, labelled())
            self.assertIn(f"[TripletMarginLoss: {route}]", repr(ours))
        torch.manual_seed(self.rank)
        ours.loss = losses.ArcFaceLoss(4, WIDTH).to(DEVICE, torch.float64)
        assert_same_step(self, ours, everyones(ours.loss)[0], labelled())

    def test_nothing_is_planned_again_when_nothing_changed(self):
        ours = CrossBatchMemory(losses.TripletMarginLoss(), WIDTH, 40, miners.TripletMarginMiner())
        ours(**labelled())
        with mock.patch.object(description, "_read", side_effect=AssertionError):
            for seed in range(3):
                ours(**leaves(labelled(seed=seed))).backward()

    @on_ranks(2)
    def test_a_new_queue_is_saved_and_loaded(self):
        ours = DistributedLossWrapper(queues(losses.SupConLoss())[1])
        for steps in (1, 0):
            ours.loss, theirs = (queues(losses.SupConLoss(), 30)[1] for _ in range(2))
            for _ in range(steps):
                assert_same_step(self, ours, theirs, labelled())
            saved = copy.deepcopy(ours.state_dict())
            ours(**sharded(self, labelled(seed=1)))
            ours.load_state_dict(saved)
            self.assertEqual((len(saved), state(ours.loss)), (3, state(theirs)))
        ours.loss = losses.SupConLoss()
        self.assertEqual(ours.state_dict(), {})

    def test_a_queue_added_inside_the_loss_is_refused_until_it_is_registered(self):
        wrapper = DistributedLossWrapper(losses.MultipleLosses([losses.SupConLoss()]))
        wrapper.loss.losses[0] = queues(losses.SupConLoss())[1]
        for use in (wrapper.state_dict, lambda: wrapper(**labelled())):
            self.assertRaisesRegex(errors.UnsupportedError, "wrapper.loss = wrapper.loss", use)
        wrapper.loss = wrapper.loss
        wrapper(**labelled())
        self.assertEqual(wrapper.state_dict()["queue0._extra_state"][1], len(labelled()["labels"]))

    @on_ranks(2)
    def test_the_group_of_a_wrapped_queue_is_used_or_refused(self):
        group = [dist.new_group([rank]) for rank in range(self.size)][self.rank]
        ours, theirs = queues(losses.SupConLoss(), group=group, backend="pml")
        wrapper = DistributedLossWrapper(ours)
        assert_same_step(types.SimpleNamespace(rank=0, size=1), wrapper, theirs, labelled(seed=self.rank))
        self.assertIn("[SupConLoss: by rows]", repr(wrapper))
        for refused in (
            DistributedLossWrapper(ours, group=dist.group.WORLD),
            DistributedLossWrapper(losses.MultipleLosses([ours])),
        ):
            self.assertRaisesRegex(errors.UnsupportedError, "its own group", refused, **labelled())
