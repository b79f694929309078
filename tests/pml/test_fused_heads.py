"""ArcFace and its like, fused without sharding."""

import copy
import itertools

import torch
from pytorch_metric_learning import miners, reducers, regularizers
from torch import nn

from dml_dist import DistributedLossWrapper
from tests.helpers.allocations import Allocations
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    assert_wraps,
    labelled,
    layouts,
    leaves,
    sharded,
    tiny_blocks,
)
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import FUSED_HEADS, make_loss


class TestFusedHeads(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_in_tiles(self):
        for name, counts in itertools.product(FUSED_HEADS, layouts(18, self.size)):
            for kept_cells in (0, 10**6):
                with tiny_blocks(kept_cells=kept_cells):
                    assert_wraps(
                        self, make_loss(name, num_classes=17), labelled(), counts, backend="blockwise"
                    )

    @slow
    @on_ranks(2)
    def test_options(self):
        for name in FUSED_HEADS:
            learned = make_loss(name)
            attribute = "temperature" if name == "NormalizedSoftmaxLoss" else "scale"
            setattr(learned, attribute, nn.Parameter(torch.tensor(2.0)))
            regularized = make_loss(name, weight_regularizer=regularizers.RegularFaceRegularizer())
            with tiny_blocks():
                for loss in (learned, regularized, make_loss(name, reducer=reducers.AvgNonZeroReducer())):
                    assert_wraps(self, loss, labelled(), backend="blockwise")
                assert_wraps(
                    self, make_loss(name), labelled(), miner=miners.BatchHardMiner(), backend="blockwise"
                )

    @on_ranks(2)
    def test_a_changed_cross_entropy_runs_pml_s_code(self):
        loss = make_loss("ArcFaceLoss")
        loss.cross_entropy = nn.CrossEntropyLoss(reduction="none", label_smoothing=0.1)
        self.assertIn("by rows", repr(DistributedLossWrapper(loss, True)))
        assert_wraps(self, loss, labelled())

    @on_ranks(2)
    def test_the_first_of_equal_sub_centres_gets_the_gradient(self):
        loss = make_loss("SubCenterArcFaceLoss")
        with torch.no_grad():
            loss.W.copy_(torch.eye(WIDTH)[:, :4].repeat_interleave(3, 1))  # whose products have no rounding
        assert_wraps(self, loss, labelled())

    @on_ranks(2)
    def test_the_gradient_is_finite_at_a_class_centre(self):
        for name, efficient in itertools.product(("ArcFaceLoss", "SubCenterArcFaceLoss"), (False, True)):
            loss = make_loss(name).to(DEVICE)
            batch = labelled()
            centres = loss.W.detach().T[:: getattr(loss, "sub_centers", 1)]
            batch["embeddings"] = centres[batch["labels"]] * torch.arange(1, 19, device=DEVICE)[:, None]
            whole, own = leaves(batch), leaves(sharded(self, batch))
            expected = copy.deepcopy(loss)(**whole)
            self.assertGreaterEqual(loss.get_cosine(whole["embeddings"]).max(), 1)  # acos is steepest there
            value = DistributedLossWrapper(loss, efficient)(**own)
            value.backward()
            assert_close(value.detach(), expected.detach(), (name, efficient), 1e-3)
            self.assertTrue(own["embeddings"].grad.isfinite().all() and loss.W.grad.isfinite().all(), name)

    @slow
    def test_no_matrix_of_logits_is_held(self):
        for name in FUSED_HEADS:
            wrapper = DistributedLossWrapper(make_loss(name, num_classes=400).to(DEVICE, torch.float64))
            batch = leaves(labelled(200))
            with tiny_blocks(12000, tile=50), Allocations() as allocations:
                wrapper(**batch).backward()
            self.assertLess(allocations.peak, 200 * 400 * 8, name)
