"""The by-rows engine on a plain function."""

import torch

from dml_dist import errors
from dml_dist.base.by_rows import tally_by_rows
from dml_dist.base.cuts import spans
from dml_dist.base.tally import Tally
from tests.helpers.allocations import Allocations
from tests.helpers.formulas import number
from tests.helpers.oracle import assert_close, randn
from tests.helpers.ranks import RankTestCase


def two_sums(rows, inputs):
    scores = inputs["scale"] * inputs["anchors"][rows] @ inputs["references"].T
    return Tally({"soft": scores.logsumexp(1).sum(), "square": scores.square().sum()}, {"rows": len(scores)})


def by_rows(function, inputs, height, **options):
    chunks = spans(len(inputs["anchors"]), height)
    return tally_by_rows(function, chunks, inputs, **{"name": "it", "other_ranks_add": False} | options)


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
