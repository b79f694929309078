"""TwoTowerLoss against CLIP's loss and against pml in both directions."""

import copy
import itertools

import torch
from pytorch_metric_learning import losses
from torch import nn

from dml_dist import TwoTowerLoss, errors
from tests.helpers.allocations import counting_products
from tests.helpers.formulas import clip_loss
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
    tiny_blocks,
)
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import BY_ANCHOR, make_loss


def towers(rows=11):
    return {"embeddings": randn(rows, WIDTH), "ref_emb": randn(rows, WIDTH, seed=1)}


class TestTwoTowers(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_clip_with_a_learned_temperature(self):
        for efficient, backend, counts in itertools.product(
            (False, True), ("auto", "pml"), layouts(11, self.size)
        ):
            theirs = losses.NTXentLoss(nn.Parameter(torch.tensor(0.1))).to(DEVICE, torch.float64)
            ours = TwoTowerLoss(copy.deepcopy(theirs), efficient, backend=backend)
            with tiny_blocks():
                assert_same_step(
                    self,
                    ours,
                    theirs,
                    towers(),
                    counts,
                    call_ours=lambda embeddings, ref_emb, loss=ours: loss(embeddings, ref_emb),
                    call_theirs=lambda embeddings, ref_emb, loss=theirs: clip_loss(
                        embeddings, ref_emb, loss.temperature
                    ),
                )

    @on_ranks(1, 3)
    def test_a_temperature_for_each_call(self):
        for efficient, backend in itertools.product((False, True), ("auto", "pml")):
            ours = TwoTowerLoss(losses.NTXentLoss(0.5), efficient, backend=backend)
            scales = [
                torch.tensor(2.0, dtype=torch.float64, device=DEVICE, requires_grad=True) for _ in range(2)
            ]
            own = sharded(self, towers()).values()
            ours(*own, temperature=(-scales[0]).exp()).backward()
            clip_loss(*towers().values(), (-scales[1]).exp()).backward()
            assert_close(scales[0].grad, scales[1].grad)
            assert_close(ours(*own, temperature=0.3), clip_loss(*towers().values(), 0.3))
            assert_close(ours(*own), clip_loss(*towers().values(), 0.5))
        with self.assertRaisesRegex(errors.InputError, "ContrastiveLoss has none"):
            TwoTowerLoss(losses.ContrastiveLoss())(*own, temperature=0.1)

    @on_ranks(1, 2)
    def test_both_directions_take_three_products_and_hold_at_a_scale_of_100(self):
        whole = leaves(towers(40))
        own = leaves({name: rows.float() for name, rows in sharded(self, whole).items()})
        with tiny_blocks(kept_cells=10**6), counting_products() as counter:
            actual = TwoTowerLoss(losses.NTXentLoss(0.01))(*own.values())
            actual.backward()
        self.assertEqual(counter.get_total_flops(), 3 * 2 * len(own["embeddings"]) * 40 * WIDTH)
        (expected := clip_loss(*whole.values(), 0.01)).backward()
        assert_close(actual, expected, tolerance=1e-5)
        assert_close(own["ref_emb"].grad, self.size * shard(self, whole["ref_emb"].grad), tolerance=1e-4)

    @slow
    @on_ranks(3)
    def test_any_pair_or_triplet_loss(self):
        for name, labels in itertools.product(
            (*BY_ANCHOR, "NCALoss"), ({}, {"labels": labelled(11)["labels"]})
        ):
            ours, loss = TwoTowerLoss(make_loss(name)), make_loss(name)

            def both_ways(embeddings, ref_emb, labels=None, loss=loss):
                ids = torch.arange(11, device=DEVICE) if labels is None else labels
                return (
                    loss(embeddings, ids, None, ref_emb, ids + 0)
                    + loss(ref_emb, ids, None, embeddings, ids + 0)
                ) / 2

            call = lambda embeddings, ref_emb, ours=ours, **rest: ours(embeddings, ref_emb, **rest)  # noqa: E731
            calls = {"call_ours": call, "call_theirs": both_ways}
            assert_same_step(self, ours, loss, towers() | labels, **calls)
            for indexed in (False, True):
                with tiny_blocks(indexed=indexed):
                    assert_same_step(self, ours, loss, towers() | labels, layouts(11, self.size)[-1], **calls)
