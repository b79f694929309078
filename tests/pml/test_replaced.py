"""Code that a user puts on one of pml's objects is run, or the call is refused."""

import copy
import itertools
import types

import torch
from pytorch_metric_learning import losses, miners
from torch import nn

from dml_dist import AnchorLoss, CrossBatchMemory, DistributedLossWrapper, errors
from tests.helpers.oracle import WIDTH, assert_same_step, assert_wraps, labelled, sharded
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import FUSED, Soft, batch_for, make_loss


def replaced(owner, name, change=lambda rows: rows - rows.mean(0)):
    """Give that one object a method that first changes its first argument. By default it couples the rows."""

    def method(self, embeddings, *rest, **named):
        return getattr(type(self), name)(self, change(embeddings), *rest, **named)

    setattr(owner, name, types.MethodType(method, owner))
    return owner


class TestReplacedMethods(RankTestCase):
    def assert_honoured(self, stock, change, batch=None, **options):
        changed = copy.deepcopy(stock)
        change(changed)
        values = [assert_wraps(self, loss, batch or labelled(), **options) for loss in (stock, changed)]
        self.assertNotAlmostEqual(*map(float, values), msg=changed)
        return changed

    @slow
    @on_ranks(2)
    def test_on_a_loss_its_distance_or_its_reducer(self):
        kinds = [*map(make_loss, FUSED), make_loss("MarginLoss"), AnchorLoss(Soft())]
        for stock, miner in zip(kinds, itertools.cycle([None, miners.BatchHardMiner()]), strict=False):
            changed = self.assert_honoured(stock, lambda loss: replaced(loss, "compute_loss"), miner=miner)
            self.assertIn(": whole]", repr(DistributedLossWrapper(changed)))
            self.assert_honoured(stock, lambda loss: replaced(loss.distance, "compute_mat"))
        doubled = lambda loss: replaced(loss.reducer, "element_reduction", lambda terms: 2 * terms)  # noqa: E731
        self.assert_honoured(losses.SupConLoss(), doubled)
        with self.assertRaisesRegex(errors.UnsupportedError, "SupConLoss.compute_loss has been replaced"):
            DistributedLossWrapper(replaced(losses.SupConLoss(), "compute_loss"), backend="blockwise")

    @slow
    @on_ranks(2)
    def test_on_a_container_or_a_miner(self):
        for name in ("MultipleLosses", "SelfSupervisedLoss", "CrossBatchMemory"):
            self.assert_honoured(make_loss(name), lambda loss: replaced(loss, "forward"), batch_for(name))
        for miner in (miners.MultiSimilarityMiner(), miners.BatchHardMiner()):
            stock = losses.MultipleLosses([losses.ContrastiveLoss()], [miner])
            self.assert_honoured(stock, lambda loss: replaced(loss.miners[0], "mine", torch.square))

    @on_ranks(2)
    def test_between_two_steps(self):
        theirs = losses.NTXentLoss()
        ours = DistributedLossWrapper(copy.deepcopy(theirs))
        assert_same_step(self, ours, theirs, labelled())
        replaced(ours.loss, "compute_loss"), replaced(theirs, "compute_loss")
        assert_same_step(self, ours, theirs, labelled())

    @on_ranks(2)
    def test_a_sharded_loss_refuses_what_it_would_ignore(self):
        weights = torch.tensor([1.0, 2, 3, 4], dtype=torch.float64, device=DEVICE)
        for options in ({"label_smoothing": 0.2}, {"weight": weights}, {"ignore_index": 1}):
            entropy = nn.CrossEntropyLoss(reduction="none", **options)
            changed = self.assert_honoured(
                make_loss("ArcFaceLoss"), lambda loss, e=entropy: setattr(loss, "cross_entropy", e)
            )
            with self.assertRaisesRegex(
                errors.UnsupportedError, "sharded=True.*cross_entropy.*drop that option"
            ):
                DistributedLossWrapper(changed, sharded=True)
        head = DistributedLossWrapper(make_loss("CosFaceLoss"), sharded=True)
        head.loss.cross_entropy.label_smoothing = 0.1
        with self.assertRaisesRegex(errors.UnsupportedError, "cross_entropy"):
            head(**sharded(self, labelled()))
        for build in (
            lambda: DistributedLossWrapper(replaced(make_loss("ArcFaceLoss"), "get_cosine"), sharded=True),
            lambda: CrossBatchMemory(replaced(losses.SupConLoss(), "compute_loss"), WIDTH, sharded=True),
        ):
            self.assertRaisesRegex(errors.UnsupportedError, "has been replaced", build)

    @on_ranks(2)
    def test_a_sharded_head_calls_a_replaced_margin(self):
        theirs = make_loss("CosFaceLoss").to(DEVICE, torch.float64)
        replaced(theirs, "modify_cosine_of_target_classes", torch.tanh)
        ours = DistributedLossWrapper(copy.deepcopy(theirs), sharded=True)
        self.assertAlmostEqual(ours(**sharded(self, labelled())).item(), theirs(**labelled()).item(), 9)
