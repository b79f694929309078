"""assert_trains_as_single_process fails a table of wrong models, and passes a table of right ones."""

import collections
import copy

import numpy as np
import torch
import torch.distributed as dist
from pytorch_metric_learning import losses
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import dml_dist
from dml_dist import errors
from dml_dist.testing import assert_trains_as_single_process
from tests.helpers.oracle import assert_close
from tests.helpers.ranks import RankTestCase, on_ranks, slow, starts_ranks

BATCHES = [{"rows": torch.randn(12, 4, generator=torch.Generator().manual_seed(seed))} for seed in range(3)]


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


class Centred(nn.Module):
    """As in DINO, only `update` moves the centre. `mean` is over the rows."""

    def __init__(self, mean):
        super().__init__()
        self.encoder, self.mean, self.center = nn.Linear(4, 3), mean, torch.zeros(3)

    def forward(self, rows):
        z = self.encoder(rows)
        self.last_mean = self.mean(z.detach())
        return dml_dist.all_mean((z - self.center).square()).sum()

    def update(self):
        self.center = self.center.lerp(self.last_mean, 0.1)


class Labelled(nn.Module):
    """`embed` gets the encoder and the inputs."""

    def __init__(self, encoder=None, embed=lambda encoder, rows: encoder(rows), loss=None):
        super().__init__()
        self.encoder, self.embed = encoder or nn.Linear(4, 3), embed
        self.loss = loss or dml_dist.DistributedLossWrapper(losses.SupConLoss(), efficient=True)

    def forward(self, rows, labels):
        return self.loss(self.embed(self.encoder, rows), labels)


class Retrieval(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.loss = nn.Linear(4, 3), dml_dist.InfoNCELoss()

    def forward(self, rows, ids, widths):
        z = self.encoder(rows)
        return sum(self.loss(z[:, :width], z[:, :width].flip(1), ids=ids) for width in widths)


class MoCo(nn.Module):
    """With the key encoder of the manual, and both views as queries."""

    def __init__(self, join):
        super().__init__()
        self.encoder, self.loss, self.join = nn.Linear(4, 3), dml_dist.MoCoLoss(3, 30), join
        self.key_encoder = AveragedModel(self.encoder, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        self.key_encoder.requires_grad_(False)

    def forward(self, rows):
        views = rows, rows.flip(1)
        return self.loss(self.encoder(self.join(views)), self.key_encoder(self.join(views[::-1])))

    def update(self):
        self.key_encoder.update_parameters(self.encoder)


class FrozenNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def interleaved(views):
    return torch.stack(views, 1).flatten(0, 1)


def with_labels(rows=lambda rows: rows, labels=lambda labels: labels):
    return [{"rows": rows(batch["rows"]), "labels": labels(torch.arange(12) % 5)} for batch in BATCHES]


def with_layer(layer):
    return nn.Sequential(nn.Linear(4, 4), layer)


def in_own_group():
    model = Model()
    model.queue.group = dist.new_subgroups(1)[0]
    return model


def attending(encoder, rows):
    tokens = encoder(rows).view(-1, 1, 3, 1)
    return F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=0.5).flatten(1)


def wrong_models():
    """By name: the model, its batches, and the pattern of its failure."""
    labelled, unique = with_labels(), with_labels(labels=lambda _: torch.arange(12))
    norm_and_dropout = with_layer(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()))
    return {
        "a queue in its own group": (
            in_own_group(),
            BATCHES,
            "step 1, .*: the queue queue.queue.z is off by",
        ),
        "a gather without gradient": (
            GatherWithoutGradient(),
            BATCHES,
            "step 1, .*gradient of encoder.0.weight",
        ),
        "a mean of means": (MeanOfMeans(), BATCHES, "step 1, .*: the loss is off by [0-9]"),
        "a queue on each rank": (QueueOnEachRank(), BATCHES, "step 2, .*: the loss is off by"),
        "BatchNorm": (Model(nn.BatchNorm1d), BATCHES, "rank 1: the buffer encoder.1.running_mean is off by"),
        "BatchNorm behind eval()": (
            Labelled(norm_and_dropout).eval(),
            labelled,
            "running_mean(.|\n)*own `train`",
        ),
        "a local statistic": (LocalStatistic(), BATCHES, "step 1, rank 0: the buffer center is off by"),
        "a local centre": (Centred(lambda z: z.mean(0)), BATCHES, "step 2, .*: the loss is off by"),
        "an unwrapped loss": (Labelled(loss=losses.SupConLoss()), labelled, "step 1, .*: the loss is off by"),
        "an unwrapped loss that is 0": (Labelled(loss=losses.SupConLoss()), unique, "proves nothing"),
        "a queue that stays empty": (MoCo(interleaved), BATCHES[:1], "proves nothing"),
        "concatenated views": (MoCo(torch.cat), BATCHES, "step 1, .*another order.*interleave"),
        "noise": (Labelled(with_layer(nn.RReLU())), labelled, "step 1, (.|\n)*draws random numbers"),
        "a mean of means in float32": (
            Labelled(loss=lambda z, _: z.float().square().mean()),
            labelled,
            "step 1, .*: the loss is off by",
        ),
    }


def right_models():
    """By name: the model, and its batches."""
    labelled = with_labels()
    in_bytes = with_labels(lambda rows: (rows.sigmoid() * 255).byte())
    tokens = with_labels(lambda rows: (rows.sigmoid() * 9).long())
    transformer = nn.TransformerEncoderLayer(2, 1, 4, dropout=0.5, batch_first=True)
    recurrent = nn.LSTM(2, 3, num_layers=2, dropout=0.5, batch_first=True)
    with_ids = [batch | {"ids": list("abcabcdefghi"), "widths": [3, 2]} for batch in BATCHES]
    return {
        "our building blocks": (Model(), BATCHES),
        "weighted means of the ranks": (WeightedRankMeans(), BATCHES),
        "a global centre": (Centred(dml_dist.all_mean), BATCHES),
        "MoCo": (MoCo(interleaved), BATCHES),
        "float()": (Labelled(embed=lambda f, x: f(x).float()), labelled),
        "other casts": (Labelled(embed=lambda f, x: f(x.half()).softmax(1, dtype=torch.float32)), labelled),
        "bytes": (Labelled(embed=lambda f, x: f(x.float() / 255)), in_bytes),
        "a cast and dropout in a checkpoint": (
            Labelled(
                embed=lambda f, x: checkpoint(lambda: F.dropout(f(x).float()).tanh(), use_reentrant=False)
            ),
            labelled,
        ),
        "a sparse Embedding": (Labelled(nn.Embedding(9, 3, sparse=True), lambda f, x: f(x).mean(1)), tokens),
        "labels in a list": (Labelled(), with_labels(labels=torch.Tensor.tolist)),
        "labels in an array": (Labelled(), with_labels(labels=torch.Tensor.numpy)),
        "rows in an array": (Labelled(embed=lambda f, x: f(torch.from_numpy(x))), with_labels(np.asarray)),
        "a tokenizer's output": (
            Labelled(embed=lambda f, x: f(x["rows"])),
            with_labels(lambda rows: collections.UserDict(rows=rows)),
        ),
        "ids in a list, beside a list of options": (Retrieval(), with_ids),
        "dropout": (Labelled(with_layer(nn.Dropout())), labelled),
        "dropout behind eval()": (Labelled(with_layer(nn.Dropout1d())).eval(), labelled),
        "attention's dropout": (Labelled(embed=attending), labelled),
        "a transformer": (Labelled(transformer, lambda f, x: f(x.view(-1, 2, 2)).flatten(1)), labelled),
        "an LSTM": (Labelled(recurrent, lambda f, x: f(x.view(-1, 2, 2))[0][:, -1]), labelled),
        "a frozen BatchNorm": (Labelled(with_layer(FrozenNorm(4))), labelled),
    }


def weights_and_buffers(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def check(model, batches):
    assert_trains_as_single_process(model, batches, after_step=getattr(type(model), "update", None))


class TestWholeModels(RankTestCase):
    @slow
    @on_ranks(2)
    def test_wrong_models_fail(self):
        self.require_peers()
        for name, (model, batches, failure) in wrong_models().items():
            with self.assertRaisesRegex(AssertionError, failure, msg=name):
                check(model, batches)

    @slow
    @on_ranks(3)
    def test_right_models_pass_and_are_left_as_they_were(self):
        self.require_peers()
        torch.manual_seed(self.rank)  # the first rank's weights count, as in DDP
        for name, (model, batches) in right_models().items():
            before, state, world = copy.deepcopy(model), torch.get_rng_state(), dist.group.WORLD
            check(model, batches)
            assert_close(weights_and_buffers(model), weights_and_buffers(before), name, tolerance=0)
            self.assertEqual(
                (model.training, next(model.parameters()).dtype), (before.training, torch.float32)
            )
            self.assertTrue(torch.equal(state, torch.get_rng_state()) and dist.group.WORLD is world)

    @on_ranks(2)
    def test_the_model_s_own_error_reaches_every_rank(self):
        self.require_peers()
        model = WeightedRankMeans()
        model.moco = None
        self.assertRaises(TypeError, assert_trains_as_single_process, model, BATCHES)

    def test_bad_arguments(self):
        for model, batches in ((Model(), BATCHES[0]), (Model(), []), (nn.ReLU(), BATCHES)):
            self.assertRaises(errors.InputError, assert_trains_as_single_process, model, batches)
        with self.assertRaisesRegex(errors.InputError, "after_step"):
            assert_trains_as_single_process(Model(), BATCHES, after_step="update")

    @starts_ranks
    def test_on_spawned_ranks(self):
        with self.assertRaisesRegex(AssertionError, "step 2, ranks 0, 1: the loss"):
            assert_trains_as_single_process(QueueOnEachRank(), BATCHES)

    @starts_ranks
    def test_a_key_encoder_and_a_lambda_reach_spawned_ranks(self):
        assert_trains_as_single_process(MoCo(interleaved), BATCHES, after_step=lambda model: model.update())
