"""dml_dist.testing passes what is right, and names what is wrong."""

import copy

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses, miners
from torch import nn

import dml_dist
from dml_dist import errors
from dml_dist.testing import assert_matches_single_process, assert_trains_as_single_process
from tests.helpers.oracle import WIDTH, assert_close
from tests.helpers.ranks import RankTestCase, on_ranks, starts_ranks
from tests.helpers.zoo import CentredContrastive, ScaledPairs, make_loss

BATCHES = [{"rows": torch.randn(12, 4, generator=torch.Generator().manual_seed(seed))} for seed in range(3)]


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


class Model(nn.Module):
    """Right, unless a subclass replaces one of its parts."""

    def __init__(self, norm=nn.SyncBatchNorm):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 3), norm(3))
        self.unused = nn.Parameter(torch.ones(1))
        self.queue = dml_dist.Queue(20, {"z": torch.empty(3)})
        self.moco = dml_dist.MoCoLoss(3, 20, sharded=True)

    def forward(self, rows):
        z = self.encoder(rows)
        others = torch.cat([self.gather(z), self.remember(z)])
        return self.mean((z @ others.T @ torch.eye(len(others))).logsumexp(1)) + self.moco(z, z.flip(1))

    def gather(self, z):
        return dml_dist.all_gather(z)

    def mean(self, terms):
        return dml_dist.all_mean(terms)

    def remember(self, z):
        earlier = self.queue["z"]
        self.queue.enqueue({"z": z})
        return earlier


class WeightedRankMeans(Model):
    """Right too: no rank has the global loss, but their mean is."""

    def mean(self, terms):
        count = torch.tensor(len(terms))
        dist.all_reduce(count)
        return terms.sum() * dist.get_world_size() / count


class GatherWithoutGradient(Model):
    def gather(self, z):
        gathered = dml_dist.all_gather(z.detach())
        return gathered.index_copy(0, dml_dist.global_arange(len(z)), z)


class MeanOfMeans(Model):
    def mean(self, terms):
        return terms.mean()


class QueueOnEachRank(Model):
    earlier = None

    def remember(self, z):
        earlier, self.earlier = self.earlier, z.detach()
        return z[:0] if earlier is None else earlier


class LocalStatistic(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(3))

    def gather(self, z):
        self.center += z.detach().mean(0)
        return super().gather(z)


class TestWholeModels(RankTestCase):
    @on_ranks(3)
    def test_a_right_model_passes_and_is_left_as_it_was(self):
        self.require_peers()
        torch.manual_seed(self.rank)  # the first rank's weights count, as in DDP
        for model in (Model(), WeightedRankMeans()):
            before, state, world = copy.deepcopy(model), torch.get_rng_state(), dist.group.WORLD
            assert_trains_as_single_process(model, BATCHES)
            assert_close(
                [*model.parameters(), *model.buffers()],
                [*before.parameters(), *before.buffers()],
                tolerance=0,
            )
            self.assertEqual((len(model.queue), model.unused.dtype), (0, torch.get_default_dtype()))
            self.assertTrue(torch.equal(state, torch.get_rng_state()) and dist.group.WORLD is world)

    @on_ranks(2)
    def test_the_usual_mistakes_are_named(self):
        self.require_peers()
        in_own_group = Model()
        in_own_group.queue.group = dist.new_subgroups(1)[0]
        for model, first_line in (
            (in_own_group, "step 1, .*: the queue queue.queue.z is off by"),
            (GatherWithoutGradient(), "step 1, .*: the gradient of encoder.0.weight is off by [0-9]"),
            (MeanOfMeans(), "step 1, .*: the loss is off by [0-9]"),
            (QueueOnEachRank(), "step 2, .*: the loss is off by"),
            (Model(nn.BatchNorm1d), "step 1, (.|\n)*rank 1: the buffer encoder.1.running_mean is off by"),
            (LocalStatistic(), "step 1, rank 0: the buffer center is off by"),
            (Model(lambda _: nn.Dropout()), "step 1, (.|\n)*Turn dropout off"),
        ):
            with self.assertRaisesRegex(AssertionError, f"does not match one process:\n  {first_line}"):
                assert_trains_as_single_process(model, BATCHES)

    @on_ranks(2)
    def test_nan_is_no_match(self):
        self.require_peers()
        model = WeightedRankMeans()
        model.moco = None
        with self.assertRaises(TypeError):  # the model's own error, on every rank
            assert_trains_as_single_process(model, BATCHES)
        with self.assertRaisesRegex(AssertionError, "the value is NaN in one process"):
            assert_matches_single_process(
                dml_dist.RowLoss(spread), batch={"z": torch.full((6, 2), torch.nan)}
            )

    def test_bad_arguments(self):
        for model, batches in ((Model(), BATCHES[0]), (Model(), []), (nn.ReLU(), BATCHES)):
            self.assertRaises(errors.InputError, assert_trains_as_single_process, model, batches)

    @starts_ranks
    def test_on_spawned_ranks(self):
        with self.assertRaisesRegex(AssertionError, "step 2, ranks 0, 1: the loss"):
            assert_trains_as_single_process(QueueOnEachRank(), BATCHES)


class TestLosses(RankTestCase):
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

    @on_ranks(2)
    def test_row_losses(self):
        self.require_peers()
        rows, scale = {"z": BATCHES[0]["rows"]}, torch.tensor(0.5)
        for batch in (rows, rows | {"scale": scale}, {"rows": rows, "scale": scale.repeat(4)}):
            assert_matches_single_process(dml_dist.RowLoss(spread), batch=batch)
        with self.assertRaisesRegex(errors.UnsupportedError, "other rows of its chunk"):
            assert_matches_single_process(dml_dist.RowLoss(centered_on_its_chunk), batch=rows)
        self.assertRaisesRegex(
            errors.InputError, "needs batch=", assert_matches_single_process, dml_dist.RowLoss(spread)
        )

    @starts_ranks
    def test_a_sharded_head_on_spawned_ranks(self):
        head = dml_dist.DistributedLossWrapper(losses.ArcFaceLoss(3, 8), sharded=True)
        assert_matches_single_process(head)
        self.assertEqual(head.loss.W.shape, (8, 3))
