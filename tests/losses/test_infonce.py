"""InfoNCELoss and SigLIPLoss against a few lines of PyTorch in one process."""

import contextlib
import copy
import itertools
import math

import torch
from hypothesis import strategies as st
from pytorch_metric_learning.losses import NTXentLoss
from torch import nn

from dml_dist import InfoNCELoss, SigLIPLoss, TwoTowerLoss, errors
from dml_dist.base.ids import id_number
from tests.helpers.allocations import Allocations
from tests.helpers.formulas import number, plain_infonce, plain_siglip
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    everyones,
    for_all,
    grad,
    layouts,
    randint,
    randn,
    shard,
    tiny_blocks,
    uneven,
)
from tests.helpers.ranks import RankTestCase, on_ranks, slow


def part(case, items, counts):
    return items[sum(counts[: case.rank]) : sum(counts[: case.rank + 1])]


class TestInfoNCE(RankTestCase):
    def assert_steps(self, options, steps, with_ids, size=0):
        """Each step is (the ranks' rows, their negatives)."""
        ours = InfoNCELoss(
            nn.Parameter(number(0.2)), embedding_size=WIDTH, memory_size=size, **options
        ).double()
        queue, queue_ids = randn(0, WIDTH), []
        for seed, (counts, negative_counts) in enumerate(steps):
            layout, temperature = (counts, counts, negative_counts), number(0.2)
            whole = [randn(sum(n), WIDTH, seed=3 * seed + i).requires_grad_() for i, n in enumerate(layout)]
            ids = [
                [f"text {i}" if with_ids and i else None for i in randint(6, sum(n), seed + k).tolist()]
                for k, n in enumerate(layout[1:])
            ]
            own = [
                part(self, rows, n).detach().requires_grad_() for rows, n in zip(whole, layout, strict=True)
            ]
            own_ids = [part(self, each, n) for each, n in zip(ids, layout[1:], strict=True)]
            named = {
                name: each for name, each in zip(("ids", "negative_ids"), own_ids, strict=True) if any(each)
            }
            ours.zero_grad()
            actual = ours(own[0], own[1], own[2] if len(own[2]) else None, **named)
            others = torch.cat([whole[2], queue])
            expected = plain_infonce(*whole[:2], others, ids[0], ids[1] + queue_ids, temperature, **options)
            (3 * actual).backward(), (3 * expected).backward()
            assert_close([actual, ours.temperature.grad], [expected, temperature.grad])
            for mine, rows, n in zip(own, whole, layout, strict=True):
                assert_close(grad(mine), self.size * part(self, grad(rows), n))
            if size:
                queue = torch.cat([queue, whole[1].detach(), whole[2].detach()])[-size:]
                queue_ids = (queue_ids + ids[0] + ids[1])[-size:]
                assert_close(ours.embedding_memory.roll(-ours.queue_idx, 0)[-len(queue) :], queue)

    @slow
    @on_ranks(1, 3)
    def test_all_the_options_together(self):
        steps = [(counts, counts[::-1]) for counts in (layouts(7, self.size) * 2)[:2]]
        steps.append((uneven(9, self.size), [0] * self.size))
        choices = (False, True), (None, 0.1), (None, (6, 2, 4)), (False, True), (0, 20)
        for turn, (symmetric, margin, dims, with_ids, size) in enumerate(itertools.product(*choices)):
            options = {
                "symmetric": symmetric,
                "false_negative_margin": margin,
                "dims": dims,
                "normalize": turn % 3 > 0,
            }
            self.assert_steps(options, steps, with_ids, size)

    @slow
    @on_ranks(2)
    def test_random_shapes_over_many_tiles(self):
        def check(example):
            options, steps, with_ids, size, kept, indexed = example
            with tiny_blocks(kept_cells=kept, indexed=indexed):
                self.assert_steps(options, steps, with_ids, size)

        counts = st.lists(st.integers(0, 8), min_size=self.size, max_size=self.size)
        options = st.fixed_dictionaries(
            {
                "symmetric": st.booleans(),
                "normalize": st.booleans(),
                "false_negative_margin": st.sampled_from([None, -0.1, 0.2]),
                "dims": st.sampled_from([None, None, (3,), (5, 2, 5)]),
            }
        )
        steps = st.lists(st.tuples(counts.filter(any), counts), min_size=2, max_size=2)
        sizes, kept = st.sampled_from([0, 16 * self.size + 1]), st.sampled_from([0, 10**6])
        for_all(self, st.tuples(options, steps, st.booleans(), sizes, kept, st.booleans()), check, 60)

    @on_ranks(2)
    def test_negatives_for_each_row_and_a_temperature_for_each_call(self):
        whole = [
            randn(5, WIDTH),
            randn(5, WIDTH, seed=1),
            randn(5, 3, WIDTH, seed=2),
            randint(4, 5),
            randint(4, 15, 1).view(5, 3),
        ]
        (*rows, ids, negative_ids), logs = (shard(self, each) for each in whole), [number(-1.0), number(-1.0)]
        flat = whole[2].flatten(0, 1), whole[3].tolist(), whole[4].flatten().tolist()
        expected = plain_infonce(*whole[:2], *flat, logs[1].exp())
        for convert in (torch.clone, torch.Tensor.tolist):
            actual = InfoNCELoss()(
                *rows, ids=convert(ids), negative_ids=convert(negative_ids), temperature=logs[0].exp()
            )
            assert_close(actual, expected)
        actual.backward(), expected.backward()
        assert_close(logs[0].grad, logs[1].grad)

    def test_the_same_tensor_on_both_sides_and_sides_that_are_frozen(self):
        for options, trained in itertools.product(
            ({}, {"symmetric": True}, {"dims": (2, 5)}), ("x", "xy", "y", "")
        ):
            ours, theirs = (
                {name: randn(9, WIDTH, seed=ord(name)).requires_grad_(name in trained) for name in "xy"}
                for _ in "ab"
            )
            for second, tiles in itertools.product("xy", (contextlib.nullcontext, tiny_blocks)):
                ours["t"], theirs["t"] = number(0.3), number(0.3)
                with tiles():
                    InfoNCELoss(**options)(ours["x"], ours[second], temperature=ours["t"]).backward()
                plain_infonce(
                    theirs["x"], theirs[second], randn(0, WIDTH), [None] * 9, [], theirs["t"], **options
                ).backward()
                assert_close(
                    [*map(grad, ours.values())], [*map(grad, theirs.values())], (options, trained, second)
                )

    @on_ranks(1, 2)
    def test_any_non_finite_row_spoils_the_step_everywhere(self):
        calls = [
            InfoNCELoss(),
            InfoNCELoss(normalize=False),
            InfoNCELoss(dims=(2,)),
            InfoNCELoss(symmetric=True),
        ]
        calls += [
            lambda a, b, c: TwoTowerLoss(NTXentLoss())(a, b + c),
            lambda a, b, c: SigLIPLoss()(a, b + c, scale=9, bias=0),
        ]
        for call, side, bad in itertools.product(calls, range(3), (torch.nan, -torch.inf)):
            rows = [randn(3, WIDTH, seed=seed).abs() for seed in range(3)]
            rows[side][0, -1] = bad if self.rank == 0 else 1
            value = call(*(each.requires_grad_() for each in rows))
            value.backward()
            self.assertTrue(value.isnan() and all(each.grad.isnan().all() for each in rows))

    def test_a_copy_of_the_right_answer_is_not_above_it(self):
        queries, documents = (randn(64, 96, seed=seed).float() for seed in range(2))
        value = InfoNCELoss(false_negative_margin=0.0)(documents + queries, documents, documents)
        assert_close(value, InfoNCELoss()(documents + queries, documents, documents), tolerance=1e-6)

    def test_nor_is_a_copy_whose_dot_product_is_small_beside_its_rows(self):
        for dims, seed in itertools.product((None, (96,)), range(4)):
            queries, documents = 30 * randn(8, 96, seed=seed), 30 * randn(8, 96, seed=seed + 9)
            queries -= queries @ torch.linalg.pinv(documents) @ documents  # so all the products are about 0
            loss = InfoNCELoss(1.0, normalize=False, false_negative_margin=0.0, dims=dims)
            values = [loss(q[None], d[None], d[None]) for q, d in zip(queries, documents, strict=True)]
            assert_close(torch.stack(values), queries.new_full((8,), math.log(2)))

    @on_ranks(2)
    def test_a_temperature_that_is_clamped_before_backward_keeps_its_gradient(self):
        a, b = (shard(self, randn(9, WIDTH, seed=seed)) for seed in range(2))
        calls = [InfoNCELoss(), InfoNCELoss(dims=(2, 4)), TwoTowerLoss(NTXentLoss())]
        for loss, sizes in itertools.product(calls, (contextlib.nullcontext, tiny_blocks)):
            kept, clamped = number(0.1), number(0.1)
            with sizes():
                values = [loss(a, b, temperature=temperature) for temperature in (kept, clamped)]
                clamped.detach().clamp_(min=0.2)
                values[0].backward(), values[1].backward()
            assert_close(clamped.grad, kept.grad)

    @on_ranks(2)
    def test_the_queue_s_guarantees(self):
        ours, rows = (
            InfoNCELoss(embedding_size=WIDTH, memory_size=40).double(),
            randn(3, WIDTH, seed=self.rank),
        )
        ours.enqueue(rows, ["a", None, 7])
        before = copy.deepcopy(ours.state_dict())
        self.assertEqual(ours.label_memory[:3].tolist(), [id_number("", "a"), -(2**63), 7])
        value = ours.eval()(rows + 1, rows)
        self.assertTrue(ours.train()(rows, rows, rows / self.rank).isnan())
        assert_close(ours.state_dict(), before, tolerance=0)
        restored = InfoNCELoss(embedding_size=WIDTH, memory_size=40).double()
        restored.load_state_dict(before)
        self.assertEqual(set(everyones(restored(rows + 1, rows).item())), {value.item()})

    def test_string_ids_are_the_same_in_every_run(self):  # saved queues hold them
        self.assertEqual(id_number("ids", "a"), 3405396810240292928)

    @on_ranks(2)
    def test_bad_arguments(self):
        rows = randn(4, WIDTH)
        for options in (
            {"temperature": 0},
            {"memory_size": 8},
            {"dims": ()},
            {"dims": (0,)},
            {"backend": "pml"},
        ):
            self.assertRaises(errors.DmlDistError, InfoNCELoss, **options)
        for bad in (
            {"documents": rows[:3]},
            {"negatives": rows[:, :3]},
            {"ids": ["a"]},
            {"ids": [0.5] * 4},
            {"negative_ids": [1]},
            {"temperature": -1},
        ):
            (name,) = bad
            with self.assertRaisesRegex(errors.InputError, f"rank 0.*{name}" if self.size > 1 else name):
                InfoNCELoss()(**{"queries": rows, "documents": rows} | (bad if self.rank == 0 else {}))
        self.assertRaisesRegex(errors.InputError, "dims has 7", InfoNCELoss(dims=(7,)), rows, rows)
        self.assertRaisesRegex(errors.InputError, "no queue", InfoNCELoss().enqueue, rows)

    @slow
    def test_memory_is_linear_in_the_rows(self):
        rows, ids = randn(1024, 4).float().requires_grad_(), torch.arange(1024)
        for call in (
            lambda: InfoNCELoss(symmetric=True, false_negative_margin=0.1, dims=(2, 4))(
                rows, rows + 1, ids=ids
            ),
            lambda: SigLIPLoss()(rows, rows + 1, scale=10, bias=-10),
        ):
            with tiny_blocks(2**12, tile=128), Allocations() as used:
                call().backward()
            self.assertLess(used.peak, 1024 * 1024)


class TestSigLIP(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_values_and_the_gradients_of_scale_and_bias(self):
        cases = itertools.product(
            (None, randint(4, 11)), (10.0, -3.0, 0.0), layouts(11, self.size), (False, True)
        )
        for labels, scale, counts, indexed in cases:
            whole = [randn(11, WIDTH, seed=seed).requires_grad_() for seed in range(2)]
            own = [shard(self, rows, counts).detach().requires_grad_() for rows in whole]
            ours, theirs = ({"scale": number(scale), "bias": number([-2.0])} for _ in range(2))
            with tiny_blocks(indexed=indexed):
                actual = SigLIPLoss()(*own, None if labels is None else shard(self, labels, counts), **ours)
                expected = plain_siglip(*whole, labels, **theirs)
                actual.backward(), expected.backward()
                assert_close([actual, *map(grad, ours.values())], [expected, *map(grad, theirs.values())])
                assert_close(
                    [rows.grad for rows in own],
                    [self.size * shard(self, rows.grad, counts) for rows in whole],
                )
        assert_close(SigLIPLoss()(*own, scale=5, bias=-1), plain_siglip(*whole, None, 5, -1))
        self.assertRaisesRegex(errors.InputError, "scale", SigLIPLoss(), *own, scale=torch.ones(2), bias=0)
