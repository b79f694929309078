"""Ranks with different hyperparameters are refused, and ranks that differ in anything else are not."""

import copy
import functools

import numpy as np
import torch
from pytorch_metric_learning import distances, losses, miners, reducers

import dml_dist
from dml_dist import AnchorLoss, CrossBatchMemory, DistributedLossWrapper, RowLoss, errors
from tests.helpers.oracle import WIDTH, assert_close, assert_same_step, everyones, labelled, sharded
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks
from tests.helpers.zoo import make_loss


def scaled(rows, batch, index, scale=1.0, **_):
    return scale * rows["x"].sum(1)


def pulled(scores, positive, negative, weight=1.0):
    return -weight * (scores * positive).sum(1)


def pushed(scores, positive, negative):
    return (scores * negative).sum(1)


def calls(rows, labels):
    """(the setting's name, a call that takes its value)."""

    def wrapped(loss, **options):
        return DistributedLossWrapper(loss, True, **options)(rows, labels)

    def tensor(value):
        return torch.tensor(value, device=DEVICE)

    supcon, clip, siglip = losses.SupConLoss, dml_dist.TwoTowerLoss, dml_dist.SigLIPLoss
    weighted, threshold = reducers.ClassWeightedReducer, reducers.ThresholdReducer
    return [
        ("loss.temperature", lambda v: wrapped(supcon(v))),
        ("loss.temperature", lambda v: wrapped(supcon(tensor(v)))),
        ("loss.neg_margin", lambda v: DistributedLossWrapper(losses.ContrastiveLoss(0, v))(rows, labels)),
        ("loss.scale", lambda v: wrapped(make_loss("ArcFaceLoss", scale=v), sharded=True)),
        ("loss.distance.power", lambda v: wrapped(supcon(distance=distances.LpDistance(power=v)))),
        ("loss.reducer.low", lambda v: wrapped(supcon(reducer=threshold(low=v)))),
        ("loss.reducer.weights", lambda v: wrapped(supcon(reducer=weighted(tensor([1, 1, v]))))),
        ("loss.function.keywords", lambda v: wrapped(AnchorLoss(functools.partial(pulled, weight=v)))),
        ("weight of loss 1", lambda v: wrapped(losses.MultipleLosses([supcon(), supcon()], weights=[1, v]))),
        ("miner.epsilon", lambda v: wrapped(supcon(), miner=miners.MultiSimilarityMiner(v))),
        (
            "miner.margin",
            lambda v: dml_dist.DistributedMinerWrapper(miners.TripletMarginMiner(v))(rows, labels),
        ),
        ("loss.temperature", lambda v: CrossBatchMemory(supcon(v), WIDTH)(rows, labels)),
        ("loss.temperature", lambda v: wrapped(losses.CrossBatchMemory(supcon(v), WIDTH))),
        ("temperature", lambda v: dml_dist.MoCoLoss(WIDTH, 64, v)(rows, rows)),
        ("temperature", lambda v: dml_dist.InfoNCELoss(v)(rows, rows)),
        ("temperature", lambda v: dml_dist.InfoNCELoss()(rows, rows, temperature=tensor(v))),
        ("temperature", lambda v: clip(losses.NTXentLoss())(rows, rows, temperature=v)),
        ("scale", lambda v: siglip()(rows, rows, scale=v, bias=0)),
        ("bias", lambda v: siglip()(rows, rows, scale=1, bias=tensor(v).requires_grad_())),
        ("scale=", lambda v: RowLoss(scaled)({"x": rows}, scale=np.float32(v))),
        ("scale=", lambda v: RowLoss(scaled)({"x": rows}, scale=tensor(v))),
        ("options=['a'][1]", lambda v: RowLoss(scaled)({"x": rows}, options={"a": [1, v]})),
    ]


class TestSettings(RankTestCase):
    @property
    def odd(self):
        return self.rank == self.size - 1

    def assert_refused(self, words, call, *arguments):
        with self.assertRaises(errors.RankMismatchError) as raised:
            call(*arguments)
        self.assertEqual(set(everyones(str(raised.exception))), {str(raised.exception)})
        for word in (*words, f"rank {self.size - 1}"):
            self.assertIn(word, str(raised.exception))

    @on_ranks(2)
    def test_each_kind_of_setting_is_named_with_both_values(self):
        self.require_peers()
        for name, call in calls(*sharded(self, labelled()).values()):
            self.assert_refused([name, "0.25", "0.5"], call, 0.5 if self.odd else 0.25)
            call(0.25)

    @on_ranks(2)
    def test_numbers_are_compared_in_each_call_and_tensors_after_a_load(self):
        self.require_peers()
        rows, labels = sharded(self, labelled()).values()
        reducer = reducers.ClassWeightedReducer(torch.ones(4))
        head = DistributedLossWrapper(make_loss("ArcFaceLoss", reducer=reducer), True)
        head(rows, labels)
        head.loss.scale += self.odd
        self.assert_refused(["loss.scale", "64", "65"], head, rows, labels)
        head.loss.scale = 64.0 if self.odd else 64
        head.loss.reducer.weights += self.odd
        head.load_state_dict(head.state_dict())
        self.assert_refused(["loss.reducer.weights"], head, rows, labels)

    @on_ranks(2)
    def test_each_rank_picks_one_of_two_modules(self):
        self.require_peers()
        rows, labels = sharded(self, labelled()).values()
        for words, pair in (
            (["loss.temperature"], [losses.SupConLoss(0.1), losses.SupConLoss(0.5)]),
            (["pulled", "pushed"], [AnchorLoss(pulled), AnchorLoss(pushed)]),
            (["different modules"], [losses.ArcFaceLoss(3, WIDTH), losses.ArcFaceLoss(3, WIDTH)]),
        ):
            wrappers = [DistributedLossWrapper(loss, True) for loss in pair]
            before = [wrapper(rows, labels) for wrapper in wrappers]
            self.assert_refused(words, wrappers[self.odd], rows, labels)
            assert_close([wrapper(rows, labels) for wrapper in wrappers], before)

    @on_ranks(2)
    def test_statistics_schedules_and_own_attributes_are_no_settings(self):
        class Counting(losses.TripletMarginLoss):
            def __init__(self, device_name):
                super().__init__(reducer=reducers.AvgNonZeroReducer(collect_stats=True), collect_stats=True)
                self.device_name = device_name

        own = sharded(self, labelled(seed=self.rank))
        for loss in (Counting(f"gpu {self.rank}"), losses.MarginLoss(collect_stats=True)):
            miner = miners.TripletMarginMiner(collect_stats=True)
            loss(**own, indices_tuple=miner(**own))  # leaves this rank's statistics
            theirs, their_miner = copy.deepcopy((loss, miner))
            ours = DistributedLossWrapper(loss, True, miner=miner)
            for step in range(3):
                loss.seen, loss.last = self.rank + step, own["embeddings"]
                loss.margin = theirs.margin = 0.1 * (step + 1)

                def mined(theirs=theirs, miner=their_miner, **batch):
                    return theirs(**batch, indices_tuple=miner(**batch))

                assert_same_step(self, ours, theirs, labelled(seed=step), call_theirs=mined)
