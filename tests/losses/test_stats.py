"""`collect_stats` against the whole score matrix."""

import contextlib
import itertools
from unittest import mock

import torch
from torch.nn.functional import normalize

from dml_dist import InfoNCELoss, MoCoLoss
from dml_dist.comm.communicator import Communicator
from tests.helpers.oracle import WIDTH, assert_close, layouts, randint, randn, shard, tiny_blocks
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow


def plain_stats(right, wrong):
    hardest = torch.cat([wrong, wrong.new_full((len(wrong), 1), -torch.inf)], 1).amax(1)
    means = {"accuracy": right > hardest, "positive_score": right, "hardest_negative_score": hardest}
    return {name: values.double().mean() for name, values in means.items()}


def step_and_collectives(loss, *rows, **arguments):
    leaf = rows[0].clone().requires_grad_()
    with mock.patch.object(Communicator, "_run", autospec=True, side_effect=Communicator._run) as run:
        value = loss(leaf, *rows[1:], **arguments)
        value.backward()
    return value, leaf.grad, run.call_count


class TestStats(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_infonce(self):
        for options, blocks in itertools.product(
            ({}, {"symmetric": True, "false_negative_margin": 0}, {"dims": (2, 4)}, {"normalize": False}),
            (contextlib.nullcontext, tiny_blocks),
        ):
            ours, plain = (
                InfoNCELoss(embedding_size=WIDTH, memory_size=199, collect_stats=flag, **options).double()
                for flag in (True, False)
            )
            queued, queued_ids = randn(0, WIDTH), randint(1, 0)
            for seed, counts in enumerate(layouts(12, self.size) * 2):
                q, noise, hard = (randn(12, WIDTH, seed=3 * seed + n) for n in range(3))
                d, ids, hard_ids = q + 0.5 * noise, randint(9, 12, seed), randint(9, 12, seed + 9)
                own = [shard(self, each, counts) for each in (q, d, hard, ids, hard_ids)]
                with blocks():
                    assert_close(
                        *(
                            step_and_collectives(f, *own[:3], ids=own[3], negative_ids=own[4])
                            for f in (ours, plain)
                        )
                    )
                queued, queued_ids = torch.cat([d, hard, queued]), torch.cat([ids, hard_ids, queued_ids])
                a, b = (rows[:, : max(options.get("dims", [WIDTH]))] for rows in (q, queued))
                scores = normalize(a) @ normalize(b).T if options.get("normalize", True) else a @ b.T
                wrong = scores.masked_fill(ids[:, None] == queued_ids, -torch.inf)
                assert_close(ours.stats, plain_stats(scores.diagonal(), wrong), options)
                self.assertEqual(plain.stats, {})

    @slow
    @on_ranks(1, 3)
    def test_moco(self):
        for sharded, blocks in itertools.product((False, True), (contextlib.nullcontext, tiny_blocks)):
            ours, plain = (
                MoCoLoss(WIDTH, 99, sharded=sharded, collect_stats=flag).double() for flag in (True, False)
            )
            queued = randn(0, WIDTH)
            for seed, counts in enumerate(layouts(12, self.size) * 2):
                q, k = (
                    randn(12, WIDTH, seed=seed),
                    randn(12, WIDTH, seed=seed) + 0.6 * randn(12, WIDTH, seed=9 + seed),
                )
                with blocks():
                    assert_close(
                        *(
                            step_and_collectives(f, shard(self, q, counts), shard(self, k, counts))
                            for f in (ours, plain)
                        )
                    )
                q, k = normalize(q), normalize(k)
                assert_close(ours.stats, plain_stats((q * k).sum(1), q @ queued.T))
                queued = torch.cat([queued, k])

    def test_a_collapsed_model_gets_no_accuracy_and_a_spoiled_step_no_numbers(self):
        for seed, loss in itertools.product(
            range(8), (InfoNCELoss(collect_stats=True), MoCoLoss(96, 64, collect_stats=True))
        ):
            rows = randn(1, 96, seed=seed).float().expand(19, -1)
            loss.to(DEVICE)(rows, rows), loss(rows, rows)
            self.assertEqual(loss.stats["accuracy"], 0)
        loss(rows / 0, rows)
        self.assertEqual([each.isnan().item() for each in loss.stats.values()], [True] * 3)
