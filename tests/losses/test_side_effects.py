"""A function that runs once for each chunk is refused if it has side effects."""

import functools
import itertools
import types

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dml_dist
from dml_dist import AnchorLoss, DistributedLossWrapper, RowLoss, errors
from tests.helpers.oracle import WIDTH, assert_close, labelled, layouts, leaves, randn, shard, sharded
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


def refused():
    centre, holder = randn(WIDTH), types.SimpleNamespace(centre=randn(WIDTH))

    def closure(*arguments, **shared):
        centre.add_(1)
        return plain(*arguments)

    def through_an_object(*arguments, state, **shared):
        state.centre = state.centre + 1
        return plain(*arguments)

    after = "after the loss"
    norm = nn.BatchNorm1d(WIDTH, track_running_stats=False)
    return [
        (f"function.centre.*{after}", Updating(lambda self, mean: self.centre.lerp_(mean, 0.1))),
        (f"function.centre.*{after}", Updating(lambda self, mean: self.centre.data.lerp_(mean, 0.1))),
        (f"function.centre.*{after}", Updating(lambda self, mean: setattr(self, "centre", mean))),
        (f"function.mean.*{after}", Updating(lambda self, mean: setattr(self, "mean", mean))),
        ("BatchNorm1d in training mode.*SyncBatchNorm", Updating(lambda *_: None, norm)),
        (f"function.centre.*{after}", closure),
        (f"function.state.centre.*{after}", functools.partial(through_an_object, state=holder)),
        ("input in place.*new tensor", doing(lambda rows, batch, shared: rows["x"].mul_(2))),
        ("'teacher'.*new tensor", doing(lambda rows, batch, shared: rows["teacher"].mul_(2))),
        ("'teacher'.*new tensor", doing(lambda rows, batch, shared: batch["teacher"].mul_(2))),
        (f"argument centre.*{after}", doing(lambda rows, batch, shared: shared["centre"].add_(1))),
        ("all_gather.*before the loss", doing(lambda rows, batch, shared: dml_dist.all_gather(rows["x"]))),
    ]


class TestSideEffects(RankTestCase):
    @on_ranks(1, 2)
    def test_each_is_refused_with_the_remedy(self):
        for words, function in refused():
            rows = {"x": shard(self, randn(9, WIDTH)).requires_grad_(), "teacher": shard(self, randn(9, 2))}
            shared = {} if isinstance(function, nn.Module) else {"centre": randn(WIDTH)}
            loss = RowLoss(function, chunk_size=2)
            with self.case(words):
                self.assertRaisesRegex(errors.UnsupportedError, words, loss, rows, **shared)
        for efficient in (False, True):
            loss = DistributedLossWrapper(AnchorLoss(Updating(None).of_scores), efficient)
            with self.assertRaisesRegex(errors.UnsupportedError, "AnchorLoss changes function.self.centre"):
                loss(**leaves(sharded(self, labelled())))

    @on_ranks(2)
    def test_one_that_begins_in_a_later_call(self):
        loss, rows = RowLoss(Updating(lambda *_: None)), {"x": shard(self, randn(9, WIDTH)).requires_grad_()}
        loss(rows)
        loss.function.update = lambda self, mean: self.centre.lerp_(mean, 0.1)
        self.assertRaisesRegex(errors.UnsupportedError, "function.centre", loss, rows)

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
