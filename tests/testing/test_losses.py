"""assert_matches_single_process passes what is right, and names what is wrong."""

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses, miners
from torch import nn

import dml_dist
from dml_dist import errors
from dml_dist.testing import assert_matches_single_process
from tests.helpers.oracle import WIDTH, randn
from tests.helpers.ranks import RankTestCase, on_ranks, slow, starts_ranks
from tests.helpers.zoo import CentredContrastive, ScaledPairs, make_loss


class WronglySplit(CentredContrastive):
    splits_by_anchor = True


class FirstTriplets(miners.BaseMiner):
    def __init__(self):
        super().__init__()
        self.miner = miners.BatchHardMiner()

    def mine(self, *arguments):
        return tuple(part[:4] for part in self.miner(*arguments))


def spread(rows, batch, index, scale=1.0):
    return (scale * rows["z"] @ batch["z"].T).logsumexp(1)


def centered_on_its_chunk(rows, batch, index):
    return (rows["z"] - rows["z"].mean(0)).square().sum(1)


class TestLosses(RankTestCase):
    @slow
    @on_ranks(3)
    def test_pml_s_losses(self):
        self.require_peers()
        assert_matches_single_process(ScaledPairs())
        assert_matches_single_process(CentredContrastive(), miner=miners.DistanceWeightedMiner())
        assert_matches_single_process(losses.TripletMarginLoss(), miner=FirstTriplets())
        assert_matches_single_process(make_loss("SelfSupervisedLoss"))
        assert_matches_single_process(make_loss("CrossBatchMemory"))
        assert_matches_single_process(make_loss("ArcFaceLoss"), embedding_size=WIDTH)
        for efficient in (None, False):
            with self.assertRaisesRegex(
                AssertionError, "efficient=True, ranks 0, 1.*: the gradient of embeddings"
            ):
                assert_matches_single_process(WronglySplit(), efficient=efficient)

    @slow
    @on_ranks(2)
    def test_our_losses(self):
        self.require_peers()
        for loss in (
            dml_dist.CrossBatchMemory(losses.ContrastiveLoss(), 5, 30),
            dml_dist.MoCoLoss(5, 30, sharded=True),
            dml_dist.InfoNCELoss(nn.Parameter(torch.tensor(0.1)), symmetric=True),
            dml_dist.SigLIPLoss(),
            dml_dist.TwoTowerLoss(losses.NTXentLoss()),
            dml_dist.DistributedLossWrapper(make_loss("SelfSupervisedLoss")),
        ):
            assert_matches_single_process(loss)
        with self.assertRaisesRegex(AssertionError, "step 2, .*the value"):  # the queue is empty in the first
            loss = dml_dist.MoCoLoss(5, 30)
            loss.register_forward_hook(lambda _, __, value: value * dist.get_world_size())
            assert_matches_single_process(loss)

    @slow
    @on_ranks(2)
    def test_row_losses(self):
        self.require_peers()
        rows, scale = {"z": randn(12, 4)}, torch.tensor(0.5)
        for batch in (rows, rows | {"scale": scale}, {"rows": rows, "scale": scale.repeat(4)}):
            assert_matches_single_process(dml_dist.RowLoss(spread), batch=batch)
        with self.assertRaisesRegex(errors.UnsupportedError, "other rows of its chunk"):
            assert_matches_single_process(dml_dist.RowLoss(centered_on_its_chunk), batch=rows)
        self.assertRaisesRegex(
            errors.InputError, "needs batch=", assert_matches_single_process, dml_dist.RowLoss(spread)
        )

    @on_ranks(2)
    def test_ids_in_a_list(self):
        self.require_peers()
        batch = {"queries": randn(9, 4), "documents": randn(9, 4, seed=1), "ids": list("abcabcdea")}
        assert_matches_single_process(dml_dist.InfoNCELoss(), batch=batch)

    @on_ranks(2)
    def test_nan_and_zero_gradients_are_no_match(self):
        self.require_peers()
        with self.assertRaisesRegex(AssertionError, "the value is NaN in one process"):
            assert_matches_single_process(
                dml_dist.RowLoss(spread), batch={"z": torch.full((6, 2), torch.nan)}
            )
        with self.assertRaisesRegex(AssertionError, "proves nothing"):
            assert_matches_single_process(losses.ContrastiveLoss(), miner=miners.PairMarginMiner(9, -9))

    @starts_ranks
    def test_a_sharded_head_on_spawned_ranks(self):
        head = dml_dist.DistributedLossWrapper(losses.ArcFaceLoss(3, 8), sharded=True)
        assert_matches_single_process(head)
        self.assertEqual(head.loss.W.shape, (8, 3))
