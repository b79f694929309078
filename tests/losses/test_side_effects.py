"""A function that runs once for each chunk is refused if that changes a result, and only then."""

import copy
import functools
import itertools
import types

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dml_dist
from dml_dist import AnchorLoss, DistributedLossWrapper, RowLoss, errors
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    assert_same_step,
    labelled,
    layouts,
    leaves,
    randn,
    shard,
    sharded,
)
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks


def plain(rows, batch, index, **_):
    return F.cross_entropy(rows["x"] @ batch["x"].T, index, reduction="none")


class Updating(nn.Module):
    def __init__(self, update, layer=None):
        super().__init__()
        self.register_buffer("centre", randn(WIDTH))
        self.mean, self.update, self.layer = randn(WIDTH), update, layer or nn.Identity()

    def forward(self, rows, batch, index):
        self.update(self, rows["x"].detach().mean(0))
        return plain({"x": self.layer(rows["x"] - self.centre)}, batch, index)

    def of_scores(self, scores, positive, negative):
        self.centre.add_(1)
        return scores.sum(1)


def doing(effect):
    def function(rows, batch, index, **shared):
        effect(rows, batch, shared)
        return plain(rows, batch, index)

    return function


def centred_by(centre_of):
    def function(rows, batch, index, **_):
        return plain({"x": rows["x"] - centre_of(rows["x"].detach())}, batch, index)

    return function


def refused():
    centre, holder = randn(WIDTH), types.SimpleNamespace(centre=0.0)
    in_a_dict, in_a_list = {"centre": 0.0}, []

    def through_a_float(rows):
        holder.centre = 0.9 * holder.centre + 0.1 * rows.mean().item()
        return holder.centre

    def through_a_dict(rows):
        in_a_dict["centre"] = 0.9 * in_a_dict["centre"] + 0.1 * rows.mean(0)
        return in_a_dict["centre"]

    def through_a_list(rows):
        in_a_list.append(rows)
        return torch.cat(in_a_list).sum(0)

    def by_position(rows, batch, index, **_):
        return plain(rows, batch, index - index[0])

    after, chunk = "after the loss", "other rows of its chunk.*SyncBatchNorm"
    norm = nn.BatchNorm1d(WIDTH).to(centre)
    return [
        (f"buffer centre.*{after}", Updating(lambda self, mean: self.centre.lerp_(mean, 0.1))),
        (f"buffer centre.*{after}", Updating(lambda self, mean: self.centre.data.lerp_(mean, 0.1))),
        (chunk, Updating(lambda self, mean: setattr(self, "centre", mean))),
        ("buffer layer.running_mean.*SyncBatchNorm", Updating(lambda *_: None, copy.deepcopy(norm))),
        (f"called again.*{after}", centred_by(lambda rows: centre.add_(1))),
        *(
            (f"called again.*{after}", centred_by(f))
            for f in (through_a_float, through_a_dict, through_a_list)
        ),
        (chunk, centred_by(norm)),
        (chunk, centred_by(lambda rows: rows.mean(0))),
        (chunk, by_position),
        (chunk, lambda rows, *others, **_: plain(rows, *others) / len(rows["x"])),
        ("'x'. in place.*new tensor", doing(lambda rows, batch, shared: rows["x"].mul_(2))),
        ("'teacher'.*new tensor", doing(lambda rows, batch, shared: rows["teacher"].mul_(2))),
        ("'teacher'.*new tensor", doing(lambda rows, batch, shared: batch["teacher"].mul_(2))),
        (f"argument centre.*{after}", doing(lambda rows, batch, shared: shared["centre"].add_(1))),
        ("all_gather.*before the loss", doing(lambda rows, batch, shared: dml_dist.all_gather(rows["x"]))),
    ]


class Harmless(nn.Module):
    """It caches a mask, logs a value, casts a buffer and clamps its temperature."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.01, dtype=torch.float64, device=DEVICE))
        self.register_buffer("weights", torch.linspace(1, 2, WIDTH))
        self.mask = torch.empty(0)

    def forward(self, rows, batch, index):
        self.weights = self.weights.to(rows["x"])
        return self.of_scores(rows["x"] * self.weights @ batch["x"].T)

    def of_scores(self, scores, *_):
        if self.mask.shape != scores.shape:
            self.mask = torch.ones_like(scores)
        with torch.no_grad():
            self.temperature.clamp_(min=0.5)
        loss = (scores * self.mask / self.temperature).logsumexp(1)
        self.last = loss.detach()
        return loss


class OfScores(Harmless):
    forward = Harmless.of_scores


def configured(*arguments, config):
    return config["weight"] * (plain(*arguments) if isinstance(arguments[0], dict) else arguments[0].sum(1))


class TestSideEffects(RankTestCase):
    @on_ranks(1, 2)
    def test_each_is_refused_with_the_remedy(self):
        for words, function in refused():
            rows = {"x": shard(self, randn(9, WIDTH)).requires_grad_(), "teacher": shard(self, randn(9, 2))}
            shared = {} if isinstance(function, nn.Module) else {"centre": randn(WIDTH)}
            self.assertRaisesRegex(errors.UnsupportedError, words, RowLoss(function), rows, **shared)
        calls = itertools.count()
        for efficient, (words, function) in itertools.product(
            (False, True),
            (
                ("changes its buffer centre", Updating(None).of_scores),
                ("gives other values", lambda scores, *_: scores.sum(1) * next(calls)),
                ("gives a row a value that depends", lambda scores, *_: (scores - scores.mean(0)).amax(1)),
            ),
        ):
            loss = DistributedLossWrapper(AnchorLoss(function), efficient)
            with self.assertRaisesRegex(errors.UnsupportedError, f"AnchorLoss {words}"):
                loss(**leaves(sharded(self, labelled())))

    @on_ranks(1, 2)
    def test_what_changes_no_result_is_allowed(self):
        theirs, of_scores = Harmless(), AnchorLoss(OfScores())
        ours, wrapper = (
            RowLoss(Harmless(), chunk_size=4),
            DistributedLossWrapper(AnchorLoss(OfScores()), True),
        )

        def whole(embeddings, labels):
            return theirs({"x": embeddings}, {"x": embeddings}, None).mean()

        for rows in (18, 18, 7):
            calls = {"call_ours": lambda embeddings, labels: ours({"x": embeddings}), "call_theirs": whole}
            assert_same_step(self, ours, theirs, labelled(rows), **calls)
            assert_same_step(self, wrapper, of_scores, labelled(rows))

    @on_ranks(2)
    def test_a_config_may_differ_between_ranks_unless_it_changes_the_result(self):
        self.require_peers()
        batch = labelled()
        own, whole = leaves(sharded(self, batch)), {"x": batch["embeddings"]}
        function = functools.partial(configured, config={"weight": 2, "local_rank": self.rank})
        expected = function(whole, whole, torch.arange(18, device=DEVICE)).mean()
        assert_close(RowLoss(function)({"x": own["embeddings"]}), expected)
        assert_close(DistributedLossWrapper(AnchorLoss(function), True)(**own), AnchorLoss(function)(**batch))
        loss = RowLoss(functools.partial(configured, config={"weight": 2 + (self.rank == 1)}))
        with self.assertRaisesRegex(errors.RankMismatchError, "other values on rank 1 than on rank 0"):
            loss({"x": own["embeddings"]})

    @on_ranks(2)
    def test_state_that_is_only_read(self):
        torch.manual_seed(0)
        layers = nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH)), nn.BatchNorm1d(WIDTH).eval()
        function = Updating(lambda *_: None, nn.Sequential(*layers).to(DEVICE, torch.float64))
        loss, whole = RowLoss(function, chunk_size=2), {"x": randn(9, WIDTH)}
        for _ in range(2):
            value = loss({"x": shard(self, whole["x"]).requires_grad_()})
            assert_close(value, function(whole, whole, torch.arange(9, device=DEVICE)).mean())
            function.centre += 1

    @on_ranks(1, 3)
    def test_inside_an_activation_checkpoint(self):
        row_loss = RowLoss(
            lambda *arguments: {"loss": plain(*arguments), "place": arguments[2]}, chunk_size=2
        )
        infonce, anchors = (
            dml_dist.InfoNCELoss(),
            AnchorLoss(lambda scores, positive, _: (scores * positive).sum(1)),
        )
        wrapper = DistributedLossWrapper(anchors, True)
        losses = [lambda x, y: row_loss({"x": x}), lambda x, y: infonce(x, x.flip(1)), wrapper]
        for loss, counts in itertools.product(losses, layouts(18, self.size)):
            rows, labels = leaves(sharded(self, labelled(), counts)).values()

            def step(rows, loss=loss, labels=labels):
                return loss(rows.tanh(), labels)

            values = step(rows), checkpoint(step, rows, use_reentrant=False)
            assert_close(*([value, *torch.autograd.grad(value, rows)] for value in values))
            assert_close(row_loss.stats["place"].item(), 8.5)
