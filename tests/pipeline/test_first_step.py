"""What a module's first training step notices: isolated ranks, and unequal factors on the loss."""

import copy
import itertools
import warnings

import torch
from pytorch_metric_learning import losses, miners, reducers, regularizers

import dml_dist
from dml_dist import DistributedLossWrapper, errors
from tests.helpers.oracle import WIDTH, assert_close, labelled, leaves, randn, shard, sharded, uneven
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import heads, make_loss


def count_warnings(words, call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(), call()
    return sum(words in str(each.message) for each in caught)


class TestIsolatedRanks(RankTestCase):
    @on_ranks(2, 3)
    def test_the_same_rows_get_one_warning(self):
        self.require_peers()
        rows, labels = leaves(labelled()).values()
        own = randn(18, WIDTH, seed=1 + self.rank).requires_grad_()
        for wanted, loss, arguments in (
            (1, DistributedLossWrapper(losses.SupConLoss()), (rows, labels)),
            (1, DistributedLossWrapper(make_loss("ArcFaceLoss"), True), (rows, labels)),
            (1, dml_dist.MoCoLoss(WIDTH, 64), (rows, rows + 1)),
            (1, dml_dist.RowLoss(lambda rows, *_: rows["x"].sum(1)), ({"x": rows},)),
            (0, DistributedLossWrapper(losses.SupConLoss()), (own, labels)),
            (0, DistributedLossWrapper(losses.SupConLoss()), (0 * rows + 1, labels)),
            (0, dml_dist.InfoNCELoss(), (rows, own)),
        ):
            found = count_warnings("tensor parallelism", lambda f=loss, given=arguments: f(*given))
            self.assertEqual(found, wanted, loss)

    @on_ranks(2)
    def test_an_unwrapped_miner_gets_one_warning(self):
        self.require_peers()
        own, miner = leaves(sharded(self, labelled(36))), miners.BatchHardMiner()
        mined = dml_dist.DistributedMinerWrapper(miner)(**own)
        for wanted, tuples in ((1, miner(**own)), (0, mined), (0, [part.clone() for part in mined])):
            loss = DistributedLossWrapper(losses.TripletMarginLoss(), True)
            found = count_warnings("`miner=`", lambda f=loss, given=tuples: f(**own, indices_tuple=given))
            self.assertEqual(found, wanted)


class TestMixup(RankTestCase):
    def mixed(self, loss, own, weight):
        rows, labels = own.values()
        return weight * loss(rows, labels) + (1 - weight) * loss(rows, (labels + 1) % 3)

    @on_ranks(2, 3)
    def test_each_rank_s_factor_weighs_its_own_rows(self):
        ours = DistributedLossWrapper(make_loss("CosFaceLoss").to(DEVICE, torch.float64), True)
        theirs, weights = copy.deepcopy(ours.loss), 0.2 + 0.25 * torch.arange(self.size).double()
        theirs.reducer = reducers.DoNothingReducer()
        whole, own = leaves(labelled()), leaves(sharded(self, labelled()))
        by_row = weights.repeat_interleave(torch.tensor(uneven(18, self.size))).to(DEVICE)
        self.mixed(lambda *given: theirs(*given)["loss"]["losses"], whole, by_row).mean().backward()
        self.mixed(ours, own, weights[self.rank].item()).backward()
        assert_close(ours.loss.W.grad, theirs.W.grad)
        assert_close(own["embeddings"].grad, self.size * shard(self, whole["embeddings"].grad))

    @slow
    @on_ranks(2)
    def test_elsewhere_unequal_factors_are_refused_and_equal_ones_pass(self):
        self.require_peers()
        towers, symmetric = dml_dist.TwoTowerLoss(losses.NTXentLoss()), dml_dist.InfoNCELoss(symmetric=True)
        regularized = losses.SupConLoss(embedding_regularizer=regularizers.LpRegularizer())
        moco = dml_dist.MoCoLoss(WIDTH, 64, sharded=True)
        for loss, weight in itertools.product(
            (
                DistributedLossWrapper(make_loss("CosFaceLoss")),
                DistributedLossWrapper(losses.SupConLoss()),
                DistributedLossWrapper(regularized, True),
                heads("CosFaceLoss")[0],
                lambda rows, labels: towers(rows, rows + 1, labels),
                lambda rows, _: symmetric(rows, rows + 1),
                lambda rows, _: moco(rows, rows + 1),
            ),
            (0.25 + 0.5 * (self.rank == 1), 0.25),
        ):
            weights_differ = len(set(dml_dist.all_gather(torch.tensor(weight)).tolist())) > 1
            value = self.mixed(loss, leaves(sharded(self, labelled())), weight)
            if weights_differ:
                self.assertRaisesRegex(errors.RankMismatchError, "0.25 on rank.*mixup", value.backward)
            else:
                value.backward()
