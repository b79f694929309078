"""all_gather and shuffle_batch."""

import torch
import torch.distributed as dist

from dml_dist import all_gather, errors, shuffle_batch
from dml_dist.comm.communicator import Communicator
from dml_dist.comm.connections import given_connection, side_connection
from tests.helpers.oracle import assert_close, everyones, layouts, randn, shard
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks


class TestAllGather(RankTestCase):
    @on_ranks(1, 2, 4)
    def test_any_shape_and_dtype(self):
        for dtype in (torch.float64, torch.bfloat16, torch.int16, torch.bool, torch.complex64):
            for shape in ((7,), (7, 3), (7, 2, 5), (7, 0)):
                whole = (3 * randn(*shape)).round().to(dtype)
                for counts in layouts(7, self.size):
                    self.assertTrue(torch.equal(all_gather(shard(self, whole, counts)), whole))
        self.assertEqual(all_gather(torch.tensor(self.rank, device=DEVICE)).tolist(), list(range(self.size)))
        self.assertEqual(all_gather(randn(0, 3)).shape, (0, 3))
        self.assertTrue(torch.equal(all_gather(shard(self, randn(4, 7).T)), randn(4, 7).T))

    @on_ranks(1, 3)
    def test_a_whole_loss_and_a_mean_over_equal_shares(self):
        whole = randn(3 * self.size, 2, 2).requires_grad_()

        def terms(rows):
            return (rows.flatten(1) @ rows.flatten(1).T).logsumexp(1)

        terms(whole).mean().backward()
        for counts in layouts(len(whole), self.size):
            for part in (slice(None), slice(3 * self.rank, 3 * self.rank + 3)):
                own = shard(self, whole.detach(), counts).clone()
                terms(all_gather(own.requires_grad_(len(own) > 0)))[part].mean().backward()
                if len(own):
                    assert_close(own.grad, self.size * shard(self, whole.grad, counts))

    @on_ranks(3)
    def test_a_scalar_s_gradient(self):
        own = torch.tensor(self.rank + 1.0, device=DEVICE, requires_grad=True)
        all_gather(own).square().sum().backward()
        self.assertEqual(own.grad, self.size * 2 * (self.rank + 1))

    def test_without_a_process_group(self):
        rows = randn(3, 2)
        self.assertIs(all_gather(rows), rows)


class TestTransport(RankTestCase):
    @on_ranks(1, 2)
    def test_each_collective_on_each_kind_of_link(self):
        """The library issues none with one rank, so this is all that one GPU can show of our use of NCCL."""
        rows = torch.full((self.size, 3), self.rank + 1.0, device=DEVICE)
        ranks = torch.arange(1.0, self.size + 1, device=DEVICE)[:, None].expand(-1, 3)
        for connect in (side_connection, given_connection):
            channel = Communicator("test", None, 60, rows)
            channel.connection = connect(dist.group.WORLD, "test", 60)
            self.assertEqual(channel.share_header([self.rank]), [[rank] for rank in range(self.size)])
            assert_close(channel.all_gather(rows[0]), ranks)
            assert_close(channel.all_to_all(rows, [1] * self.size, [1] * self.size), ranks)
            assert_close(channel.all_reduce(rows[0]), ranks.sum(0))
            assert_close(channel.broadcast(rows[0]), ranks[0])


class TestShuffle(RankTestCase):
    @on_ranks(1, 3)
    def test_rows_are_mixed_and_come_back(self):
        whole = torch.arange(40.0, device=DEVICE)[:, None, None].repeat(1, 2, 3)
        for counts in layouts(40, self.size):
            torch.manual_seed(self.rank)
            own = shard(self, whole, counts)
            shuffled, unshuffle = shuffle_batch(own)
            dealt = everyones(shuffled[:, 0, 0].tolist())
            self.assertEqual([len(rows) for rows in dealt], counts)
            order = [row for rows in dealt for row in rows]
            self.assertEqual(sorted(order), list(range(40)))
            if 1 < len(own) < 39:
                self.assertNotEqual(sorted(dealt[self.rank]), own[:, 0, 0].tolist())
            self.assertNotEqual(order, list(range(40)))
            self.assertTrue(torch.equal(unshuffle(shuffled.sum(2)), own.sum(2)))
            with self.assertRaisesRegex(errors.InputError, "41 rows"):
                unshuffle(torch.zeros(41, device=DEVICE))
