"""A user's function as a loss, against the same function on the whole matrix."""

import copy
import itertools
import random
from unittest import mock

import numpy as np
import torch
from pytorch_metric_learning import distances, losses, miners
from torch import nn
from torch.nn.functional import normalize

from dml_dist import AnchorLoss, CrossBatchMemory, DistributedLossWrapper, TwoTowerLoss, errors
from dml_dist.comm.communicator import Communicator
from tests.helpers.formulas import by_hand
from tests.helpers.oracle import (
    WIDTH,
    assert_same_step,
    assert_wraps,
    labelled,
    layouts,
    leaves,
    randn,
    seeded,
    sharded,
    tiny_blocks,
    with_references,
)
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import Soft


class LogTemperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(-2.0, dtype=torch.float64, device=DEVICE))

    def forward(self, scores, positive, negative):
        return ((scores / self.temperature.exp()).exp() * negative).sum(1).log1p() - (scores * positive).sum(
            1
        )


class TestAnchorLoss(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_in_the_wrapper(self):
        function, own = Soft(), torch.arange(18, device=DEVICE)
        plain = lambda embeddings, labels: by_hand(function, embeddings, labels, embeddings, labels, own)  # noqa: E731
        for efficient, counts, cells in itertools.product((False, True), layouts(18, self.size), (10, 1000)):
            ours = DistributedLossWrapper(AnchorLoss(Soft()), efficient)
            with tiny_blocks(cells):
                assert_same_step(self, ours, function, labelled(), counts, call_theirs=plain)
        self.assertIn("AnchorLoss: by rows", repr(ours))
        assert_wraps(self, AnchorLoss(Soft(), distances.LpDistance()), with_references(labelled()))
        assert_wraps(self, losses.MultipleLosses([AnchorLoss(Soft()), losses.NTXentLoss()]), labelled())

    @on_ranks(2)
    def test_the_masks_hold_a_miner_s_pairs(self):
        function, miner = Soft(), miners.MultiSimilarityMiner()

        def plain(embeddings, labels):
            a1, p, a2, n = miner(embeddings, labels)
            masks = torch.zeros(2, 18, 18, dtype=torch.bool, device=DEVICE)
            masks[0, a1, p] = masks[1, a2, n] = True
            return function(normalize(embeddings) @ normalize(embeddings).T, *masks).mean()

        with tiny_blocks(10):
            ours = DistributedLossWrapper(AnchorLoss(Soft()), True, miner=miner)
            assert_same_step(self, ours, function, labelled(), call_theirs=plain)
            assert_wraps(self, AnchorLoss(Soft()), labelled(), miner=miners.BatchHardMiner())

    @on_ranks(2)
    def test_in_a_queue_and_between_two_towers(self):
        function, queue = (
            Soft(),
            losses.CrossBatchMemory(losses.NTXentLoss(), WIDTH, 23).to(DEVICE, torch.float64),
        )

        def queued(embeddings, labels):
            queue.add_to_memory(embeddings, labels, len(labels))
            filled = slice(23 if queue.has_been_filled else queue.queue_idx)
            refs = queue.embedding_memory[filled], queue.label_memory[filled]
            return by_hand(function, embeddings, labels, *refs, queue.curr_batch_idx)

        ours = CrossBatchMemory(AnchorLoss(Soft()), WIDTH, 23).double()
        for step in range(3):
            with tiny_blocks(12):
                assert_same_step(self, ours, function, labelled(10, seed=step), call_theirs=queued)
        towers, ids = TwoTowerLoss(AnchorLoss(copy.deepcopy(function))), torch.arange(9, device=DEVICE)
        assert_same_step(
            self,
            towers,
            function,
            {"embeddings": randn(9, WIDTH), "ref_emb": randn(9, WIDTH, seed=1)},
            call_ours=lambda embeddings, ref_emb: towers(embeddings, ref_emb),
            call_theirs=lambda embeddings, ref_emb: (
                (
                    by_hand(function, embeddings, ids, ref_emb, ids)
                    + by_hand(function, ref_emb, ids, embeddings, ids)
                )
                / 2
            ),
        )

    def test_a_queue_s_norms_are_found_once_a_call(self):
        queue = CrossBatchMemory(AnchorLoss(Soft()), WIDTH, 18).to(DEVICE, torch.float64)
        queue(**labelled())
        with tiny_blocks(10), torch.profiler.profile(record_shapes=True) as profile:
            queue(**leaves(labelled(12)))
        norms = [
            event.input_shapes[0] for event in profile.events() if event.name == "aten::linalg_vector_norm"
        ]
        self.assertGreater(len(norms), 4)  # those of each chunk's anchors
        self.assertEqual(norms.count([18, WIDTH]), 1)

    @on_ranks(2)
    def test_what_cannot_be_right_is_refused(self):
        own, hidden = leaves(sharded(self, labelled())), Soft()
        closure = AnchorLoss(lambda *arguments: hidden(*arguments))
        for ours in (CrossBatchMemory(closure, WIDTH), DistributedLossWrapper(closure, True))[: self.size]:
            self.assertRaisesRegex(errors.UnsupportedError, "Make the function a module", ours, **own)
        scalar = DistributedLossWrapper(AnchorLoss(lambda scores, *_: scores.mean()))
        self.assertRaisesRegex(errors.InputError, "one value for each anchor", scalar, **own)
        self.assertRaisesRegex(
            errors.InputTypeError, "AnchorLoss", DistributedLossWrapper, lambda scores: scores
        )

    @on_ranks(2)
    def test_a_parameter_that_is_only_named_temperature(self):
        for efficient in (False, True):
            theirs = AnchorLoss(LogTemperature())
            value = assert_same_step(
                self, DistributedLossWrapper(copy.deepcopy(theirs), efficient), theirs, labelled()
            )
            self.assertTrue(value.isfinite() and theirs.function.temperature.grad != 0)

    @on_ranks(2)
    def test_a_user_s_function_costs_one_small_broadcast(self):
        def traffic(loss, efficient):
            ours = DistributedLossWrapper(loss, efficient, backend="pml")
            for _ in range(2):
                torch.rand(())  # as dropout or a data loader does between steps
                with mock.patch.object(
                    Communicator, "_run", autospec=True, side_effect=Communicator._run
                ) as run:
                    ours(**leaves(sharded(self, labelled()))).backward()
            return [call.args[1].nbytes for call in run.mock_calls]

        for efficient in (False, True):
            plain = AnchorLoss(lambda scores, positive, _: (scores * positive).sum(1))
            sizes = [traffic(loss, efficient) for loss in (plain, losses.SupConLoss())]
            self.assertEqual(len(sizes[0]) - len(sizes[1]), self.size > 1)
            self.assertLess(sum(sizes[0]) - sum(sizes[1]), 16_000)

    @on_ranks(2)
    def test_a_function_that_draws_makes_rank_0_s_draw_from_its_first_draw_on(self):
        draws = lambda: torch.rand(()).item(), random.random, np.random.rand
        for draw, efficient, counts in zip(
            draws * 2, [False] * 3 + [True] * 3, layouts(18, self.size) * 6, strict=False
        ):
            scales = [lambda: 1]
            theirs = AnchorLoss(lambda scores, positive, _, s=scales: s[0]() * (scores * positive).sum(1))
            ours = DistributedLossWrapper(theirs, efficient)
            for step in range(3):
                calls = {"call_ours": seeded(ours, step + self.rank), "call_theirs": seeded(theirs, step)}
                assert_same_step(self, ours, theirs, labelled(seed=step), counts, **calls)
                scales[0] = draw
