"""all_sum and all_mean, against one process."""

from unittest import mock

import torch

from dml_dist import all_mean, all_sum, errors
from dml_dist.comm.communicator import Communicator, padding_only
from tests.helpers.oracle import assert_close, layouts, randn, shard
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks


def moments(rows, mean, total):
    """The first mean is used by each rank for its own rows, and the others by all alike."""
    centered = rows - mean(rows)
    return total(centered.T @ centered).square().sum() + mean(centered.sin()).sum() + total(rows.sum())


class TestReduce(RankTestCase):
    @on_ranks(1, 3)
    def test_values_and_two_derivatives(self):
        for counts in layouts(9, self.size):
            whole = randn(9, 4).requires_grad_()
            rows = shard(self, whole.detach(), counts).clone().requires_grad_()
            ours, theirs = moments(rows, all_mean, all_sum), moments(whole, lambda x: x.mean(0), lambda x: x)
            assert_close(ours, theirs)
            (found,) = torch.autograd.grad(ours, rows, create_graph=True)
            (expected,) = torch.autograd.grad(theirs, whole, create_graph=True)
            assert_close(found, self.size * shard(self, expected, counts))
            all_sum((found / self.size).square().sum()).backward()
            expected.square().sum().backward()
            assert_close(rows.grad, self.size * shard(self, whole.grad, counts))

    @on_ranks(2)
    def test_a_rank_whose_rows_need_no_gradient(self):
        rows = randn(4, 2).requires_grad_() if self.rank == 0 else randn(0, 2)
        all_mean(rows).sum().backward()
        if self.rank == 0:
            assert_close(rows.grad, torch.full_like(rows, self.size / 4))

    @on_ranks(1, 2)
    def test_dtypes(self):
        def full(value, dtype):
            return torch.full((3,), value, dtype=dtype, device=DEVICE)

        for value, dtype, summed in (
            (2**53 + 1, torch.int64, torch.int64),
            (200, torch.uint8, torch.int64),
            (True, torch.bool, torch.int64),
            (60000, torch.float16, torch.float32),
        ):
            self.assertTrue(torch.equal(all_sum(full(value, dtype)), full(self.size * value, summed)))
            assert_close(all_mean(full(value, dtype)), full(float(value), torch.float32)[0], tolerance=1e-6)
        assert_close(all_mean(torch.ones(301, dtype=torch.bfloat16, device=DEVICE)).item(), 1.0)

    @on_ranks(1, 2)
    def test_the_input_is_left_alone_and_any_shape_works(self):
        for tensor in (randn(3, 2).T, randn(), randn(0), randn(2, 0)):
            before = tensor.clone()
            assert_close(all_sum(tensor).add_(1), self.size * before + 1)
            assert_close(tensor, before, tolerance=0)
        self.assertTrue(all_mean(randn(0, 2)).isnan().all())

    @on_ranks(2)
    def test_only_a_tensor_of_the_result_s_size_is_sent(self):
        self.require_peers()
        with mock.patch.object(Communicator, "_run", autospec=True, side_effect=Communicator._run) as run:
            all_mean(randn(100, 5).requires_grad_()).sum().backward()
        self.assertEqual([call.args[1].numel() for call in run.call_args_list], [32, 5, 32, 5])

    @on_ranks(2)
    def test_a_rank_of_padding_adds_nothing(self):
        self.require_peers()
        rows = randn(3, 2, seed=self.rank)
        with padding_only() if self.rank else mock.MagicMock():
            assert_close([all_mean(rows), all_sum(rows)], [randn(3, 2).mean(0), randn(3, 2)])

    @on_ranks(2)
    def test_errors_name_the_rank(self):
        self.require_peers()
        for function, bad, kind, message in (
            (all_sum, randn(4, 2), errors.RankMismatchError, r"tensor shape: \(4, 2\) on rank 0"),
            (all_mean, randn(3, 5), errors.RankMismatchError, "rows width: 5 on rank 0"),
            (all_mean, randn(3, 2).float(), errors.RankMismatchError, "rows dtype"),
            (all_mean, randn(), errors.InputError, "on rank 0, rows has 0 axes"),
            (all_sum, 3, errors.InputTypeError, "on rank 0, tensor must be a tensor"),
            (all_sum, randn(3, 2) * 1j, errors.InputTypeError, "on rank 0, tensor must be real"),
        ):
            self.assertRaisesRegex(kind, message, function, bad if self.rank == 0 else randn(3, 2))
        with self.assertRaisesRegex(errors.RankMismatchError, "rank 0 in all_sum"):
            (all_mean if self.rank else all_sum)(randn(3, 2))
