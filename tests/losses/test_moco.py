"""MoCoLoss against the paper's pseudo-code in one process."""

import copy

import torch
from torch import nn

from dml_dist import MoCoLoss, errors
from tests.helpers.oracle import WIDTH, assert_close, everyones, layouts, sharded, tiny_blocks
from tests.helpers.queues import PlainMoCo, assert_same_moco_step, state, views
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow


class TestMoCo(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_steps_from_an_empty_queue_past_its_end(self):
        for temperature in (0.07, 0.01, nn.Parameter(torch.tensor(0.2, dtype=torch.float64, device=DEVICE))):
            ours, theirs = (
                MoCoLoss(WIDTH, 23, copy.deepcopy(temperature)).double(),
                PlainMoCo(23, temperature),
            )
            for step, counts in enumerate(layouts(10, self.size) * 4):
                with tiny_blocks():
                    assert_same_moco_step(self, ours, theirs, views(10, step), counts)
            self.assertEqual(everyones(state(ours)), [state(ours)] * self.size)
            assert_close(ours.embedding_memory.roll(-ours.queue_idx, 0), theirs.keys)

    @on_ranks(2)
    def test_eval_mode_and_keys_without_gradient(self):
        ours, theirs = MoCoLoss(WIDTH, 23).double().eval(), PlainMoCo(23, 0.07)
        ours.enqueue(sharded(self, views(10, 0))["keys"]), theirs(**views(10, 0))
        before = state(ours)
        assert_same_moco_step(self, ours, theirs, views(10, 1))
        queries, keys = (rows.clone().requires_grad_() for rows in sharded(self, views(10, 2)).values())
        ours(queries, keys).backward()
        self.assertIsNone(keys.grad)
        self.assertEqual(state(ours), before)

    def test_no_queue_names_the_loss_that_needs_none(self):
        self.assertRaisesRegex(errors.InputError, "InfoNCELoss", MoCoLoss, WIDTH, memory_size=0)
