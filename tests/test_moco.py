"""MoCoLoss against the paper's pseudo-code in one process."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from dml_dist import MoCoLoss

from .oracle import WIDTH, assert_close, assert_same_step, everyones, layouts, randn, sharded, tiny_blocks
from .ranks import DEVICE, RankTestCase, on_ranks
from .test_memory import state


class PlainMoCo(nn.Module):
    def __init__(self, size, temperature, width=WIDTH):
        super().__init__()
        self.size, self.temperature, self.keys = size, temperature, randn(0, width)

    def forward(self, embeddings, keys):
        queries, keys = normalize(embeddings), normalize(keys).detach()
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.keys.to(queries).T], dim=1)
        self.keys = torch.cat([self.keys, keys])[-self.size :]
        return cross_entropy(logits / self.temperature, logits.new_zeros(len(logits), dtype=torch.int64))


def views(rows, seed):
    return {"embeddings": randn(rows, WIDTH, seed=seed), "keys": randn(rows, WIDTH, seed=100 + seed)}


def assert_same_moco_step(case, ours, theirs, batch, counts=None):
    assert_same_step(
        case, ours, theirs, batch, counts, call_ours=lambda embeddings, keys: ours(embeddings, keys)
    )


class TestMoCo(RankTestCase):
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
