"""maxsim against the whole tensor of token scores."""

import itertools

import torch

from dml_dist import errors, maxsim
from tests.helpers.allocations import Allocations
from tests.helpers.formulas import plain_maxsim
from tests.helpers.oracle import assert_close, randn, tiny_blocks
from tests.helpers.ranks import DEVICE, RankTestCase


class TestMaxSim(RankTestCase):
    def test_values_and_gradients(self):
        shapes = ((7, 5, 3), (4, 3, 5, 3), (2, 300, 3), (1, 1, 3))
        for shape, masked, cells in itertools.product(shapes, (False, True), (8, 200, 2**20)):
            queries, documents = randn(4, 6, 3) + 1, randn(*shape, seed=1) - 1  # most scores are negative
            masks = [randn(*rows.shape[:-1], seed=2) > -0.3 for rows in (queries, documents)]
            masks[0][1], masks[1][0] = False, False
            masks = masks if masked else [torch.ones_like(mask) for mask in masks]
            leaves = queries.requires_grad_(), documents.requires_grad_()
            expected = plain_maxsim(*leaves, *masks)
            spoiled = [
                rows.where(mask[..., None], torch.nan) for rows, mask in zip(leaves, masks, strict=True)
            ]
            with tiny_blocks(cells):
                actual = maxsim(*spoiled, masks[0].long(), masks[1].float()) if masked else maxsim(*leaves)
                upstream = randn(*expected.shape, seed=3)
                assert_close(
                    *([each, *torch.autograd.grad(each, leaves, upstream)] for each in (actual, expected))
                )

    def test_one_side_without_a_gradient(self):
        for side in range(2):
            rows = [randn(4, 6, 3), randn(7, 5, 3, seed=1)]
            leaf = rows[side].requires_grad_()
            assert_close(
                *(torch.autograd.grad(f(*rows).square().sum(), leaf) for f in (maxsim, plain_maxsim))
            )

    def test_nothing_to_score(self):
        for shapes in (
            ((0, 2, 3), (4, 2, 3)),
            ((2, 2, 3), (0, 2, 3)),
            ((2, 0, 3), (4, 2, 3)),
            ((2, 2, 3), (2, 4, 0, 3)),
        ):
            leaves = [randn(*shape).requires_grad_() for shape in shapes]
            scores = maxsim(*leaves)
            assert_close(scores, torch.zeros(shapes[0][0], shapes[1][-3], device=DEVICE))
            assert_close(torch.autograd.grad(scores.sum(), leaves), [0 * each for each in leaves])

    def test_half_precision_accumulates_in_float32(self):
        for dtype in (torch.bfloat16, torch.float16):
            rows = [randn(4, 6, 32, seed=seed, dtype=dtype).requires_grad_() for seed in range(2)]
            with torch.autocast(DEVICE.type, dtype):
                scores = maxsim(*rows)
                gradients = torch.autograd.grad(scores.sum(), rows)
            expected = plain_maxsim(*(each.double() for each in rows))
            self.assertEqual(scores.dtype, torch.float32)
            assert_close(scores, expected, tolerance=1e-6)
            assert_close(
                gradients, torch.autograd.grad(expected.sum(), rows), tolerance=torch.finfo(dtype).eps
            )

    def test_neither_pass_holds_the_token_scores(self):
        queries, documents = (randn(32, tokens, 4).requires_grad_() for tokens in (16, 100))
        with tiny_blocks(2**14), Allocations() as used:
            maxsim(queries, documents).sum().backward()
        self.assertLess(used.peak, 32 * 16 * 32 * 100 * 8 / 10)

    def test_bad_arguments(self):
        good = randn(2, 3, 4)
        for arguments in (
            (good[0], good),
            (good, good[..., :2]),
            (good, good[None]),
            (good, good, good),
            (good, good.long()),
        ):
            self.assertRaises(errors.InputError, maxsim, *arguments)
