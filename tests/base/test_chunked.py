"""The by-rows engine on a plain function."""

import functools
import itertools

import torch
from torch.nn import functional as F

from dml_dist import AnchorLoss, DistributedLossWrapper, RowLoss, errors
from dml_dist.base.chunked import PartialLoss, sum_over_chunks
from dml_dist.base.tensors import split_range
from tests.helpers.allocations import Allocations
from tests.helpers.formulas import number
from tests.helpers.oracle import assert_close, labelled, randn, tiny_blocks
from tests.helpers.ranks import DEVICE, RankTestCase, slow


def two_sums(rows, inputs):
    scores = inputs["scale"] * inputs["anchors"][rows] @ inputs["references"].T
    return PartialLoss(
        {"soft": scores.logsumexp(1).sum(), "square": scores.square().sum()}, {"rows": len(scores)}
    )


def by_rows(function, inputs, height, **options):
    chunks = split_range(len(inputs["anchors"]), height)
    return sum_over_chunks(function, chunks, inputs, **{"name": "it", "other_ranks_add": False} | options)


class TestByRows(RankTestCase):
    def test_any_chunks_give_the_whole_function_s_gradients(self):
        rows, scale = randn(11, 3).requires_grad_(), number(0.5)
        inputs = {"anchors": rows, "references": rows, "scale": scale, "unused": number(1.0)}
        found = []
        for tally in (two_sums(slice(None), inputs), *(by_rows(two_sums, inputs, n) for n in (1, 4, 11))):
            value = tally.sums["soft"] * tally.sums["square"] / tally.counts["rows"]
            found.append([value, *torch.autograd.grad(value, [rows, scale])])
        assert_close(found[1:], found[:1] * 3)

    def test_a_queue_may_change_before_backward(self):
        inputs = {"anchors": randn(5, 3).requires_grad_(), "references": randn(7, 3), "scale": 2}
        (expected,) = torch.autograd.grad(two_sums(slice(None), inputs).sums["soft"], inputs["anchors"])
        value = by_rows(two_sums, inputs, 5, may_keep_graph=False).sums["soft"]
        inputs["references"].zero_()
        assert_close(torch.autograd.grad(value, inputs["anchors"])[0], expected)

    def test_no_graph_outlives_its_chunk(self):
        rows = randn(512, 2).requires_grad_()
        with Allocations() as used:
            by_rows(two_sums, {"anchors": rows, "references": rows, "scale": 2}, 8).sums["soft"].backward()
        self.assertLess(used.peak, 512 * 512 * 8 / 8)

    def test_a_tensor_from_a_closure_gets_its_gradient_or_is_refused(self):
        scale, inputs = number(0.5), {"anchors": randn(6, 3), "references": randn(7, 3)}

        def closure(rows, inputs):
            return two_sums(rows, inputs | {"scale": scale})

        for height, options in ((2, {}), (6, {"other_ranks_add": True}), (6, {"may_keep_graph": False})):
            with self.assertRaisesRegex(errors.UnsupportedError, "not its own"):
                by_rows(closure, inputs, height, **options)
        tallies = by_rows(closure, inputs, 6), closure(slice(None), inputs)
        assert_close(*(torch.autograd.grad(tally.sums["soft"], scale) for tally in tallies))


def infonce_in(dtype, factor):
    def function(rows, batch, index):
        logits = (20 * rows["q"].to(dtype)) @ batch["d"].to(dtype).T
        return factor * F.cross_entropy(logits.to(rows["q"].dtype), index, reduction="none")

    return function


class TestFloat16(RankTestCase):
    @slow
    def test_the_error_is_within_twice_that_of_plain_torch_under_its_best_loss_scale(self):
        def gradient(loss, pair, scale=1.0):
            leaves = {name: rows.clone().requires_grad_() for name, rows in zip("qd", pair, strict=True)}
            return torch.cat(torch.autograd.grad(scale * loss(leaves), list(leaves.values()))) / scale

        def whole(function):
            return lambda rows: function(rows, rows, torch.arange(256, device=DEVICE)).mean()

        queries = F.normalize(randn(256, 64))
        for noise, factor in itertools.product((3.0, 0.03), (1, 1e-9, 1e6)):  # early and late in training
            pair = queries, F.normalize(queries + noise * randn(256, 64, seed=1))
            exact = gradient(whole(infonce_in(torch.float64, factor)), pair)
            half, pair = infonce_in(torch.float16, factor), [rows.float() for rows in pair]
            plain = [gradient(whole(half), pair, 2.0**power / factor) for power in range(0, 32, 4)]
            best = min((each - exact).norm() for each in plain if each.isfinite().all())
            for function in (half, torch.compile(half, backend="aot_eager")):
                ours = gradient(RowLoss(function, chunk_size=128), pair, 2.0**16)
                self.assertLess((ours - exact).norm(), 2 * best, (noise, factor))
            self.assertLess(best, 0.05 * exact.norm())

    def test_an_anchor_loss_that_casts_to_half(self):
        def function(scores, positive, negative, dtype):
            return 1e-4 * ((20 * scores.to(dtype)).float().softmax(1) * negative).sum(1)

        rows, labels = labelled(64, 4, width=16).values()
        rows, found = rows.float().requires_grad_(), []
        for dtype in (torch.float32, torch.float16):
            loss = DistributedLossWrapper(AnchorLoss(functools.partial(function, dtype=dtype)))
            with tiny_blocks(256):
                found += torch.autograd.grad(loss(rows, labels), rows)
        self.assertLess((found[1] - found[0]).norm(), 0.02 * found[0].norm())

    def test_a_gradient_that_is_not_finite_at_any_scale_stays_so(self):
        rows = torch.zeros(4, device=DEVICE, requires_grad=True)
        RowLoss(lambda rows, *_: rows["x"].half().sqrt())({"x": rows}).backward()
        self.assertFalse(rows.grad.isfinite().any())

    def test_a_saved_tensor_that_the_function_overwrites_is_noticed(self):
        loss = RowLoss(lambda rows, *_: rows["x"].exp().mul_(2))
        self.assertRaisesRegex(RuntimeError, "modified in place", loss, {"x": randn(3).requires_grad_()})
