"""More than 8 ranks, where a collective takes two hops."""

import itertools
import math
import os
import signal
import time
import unittest
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses

import dml_dist
from dml_dist import errors
from dml_dist.comm import connections
from dml_dist.comm.communicator import Communicator
from dml_dist.comm.grid import Hops, grid_layout
from tests.helpers.launching import launch
from tests.helpers.oracle import assert_close, assert_wraps, labelled, randint, randn
from tests.helpers.ranks import RankTestCase, starts_ranks
from tests.helpers.shards import assert_same_head_step
from tests.helpers.zoo import heads

check = unittest.TestCase()
PRIME = 11  # rows of 3, 4 and 4 ranks


def in_two_hops():
    dist.init_process_group("gloo")
    case = RankTestCase()
    case.rank, case.size = rank, size = dist.get_rank(), dist.get_world_size()
    with mock.patch.object(dist, "ProcessGroupGloo", side_effect=dist.ProcessGroupGloo) as made:
        comm = Communicator("test", None, None)
    check.assertLessEqual(sum(call.args[2] - 1 for call in made.mock_calls), 2 * math.sqrt(size))

    rows = randn(size, 5).cpu()
    assert_close(comm.all_gather(rows[rank]), rows, tolerance=0)
    assert_close(comm.broadcast(rows[rank]), rows[0], tolerance=0)
    assert_close(comm.all_reduce(rows[rank], dist.ReduceOp.MAX), rows.amax(0), tolerance=0)
    sums = comm.all_gather(comm.all_reduce(rows[rank]))
    assert_close(sums[0], rows.sum(0))
    check.assertEqual(len(sums.unique(dim=0)), 1)
    counts = randint(3, size * size).view(size, size).cpu()  # by sender and receiver
    sent = torch.stack([torch.full((size,), rank), torch.arange(size)], 1).repeat_interleave(counts[rank], 0)
    wanted = torch.stack([torch.arange(size), torch.full((size,), rank)], 1)
    received = comm.all_to_all(sent, counts[rank].tolist(), counts[:, rank].tolist())
    assert_close(received, wanted.repeat_interleave(counts[:, rank], 0))

    assert_wraps(case, losses.SupConLoss(), labelled(40))
    assert_same_head_step(case, *heads(classes=25), labelled(40))
    with check.assertRaisesRegex(errors.RankMismatchError, "width: 2 on ranks 0, .*, but 3 on rank 10"):
        dml_dist.all_gather(randn(1, 2 + (rank == 10)))
    print("matches one process")


def with_absent_ranks():
    """First two ranks never come; then one stops between its two hops."""
    dist.init_process_group("gloo")
    rank, advance = dist.get_rank(), Hops._advance
    warnings.simplefilter("ignore", errors.SlowRankWarning)

    def stop_after_a_hop(hops, *limit):
        hops.current.wait()
        time.sleep(5)
        advance(hops, *limit)

    for absent, names in (((3, 10), "ranks 3, 10"), ((5,), "rank 5")):
        dml_dist.all_gather(torch.ones(1))
        if rank not in absent:
            with check.assertRaisesRegex(errors.RankTimeoutError, rf"waiting for {names}\."):
                dml_dist.all_gather(torch.ones(1), timeout=3)
        elif len(absent) == 1:
            with (
                mock.patch.object(Hops, "_advance", stop_after_a_hop),
                check.assertRaises(errors.DmlDistError),
            ):
                dml_dist.all_gather(torch.ones(1), timeout=3)
        dist.barrier()
        connections._side_connections[dist.group.WORLD].abandon()
    print("named them")


def with_a_killed_rank():
    dist.init_process_group("gloo")
    dml_dist.all_gather(torch.ones(1))
    dist.barrier()
    if dist.get_rank() == 6:
        signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
        signal.alarm(1), signal.pause()
    with check.assertRaisesRegex(errors.RankLostError, r"lost the connection to rank 6\."):
        dml_dist.all_gather(torch.ones(1))
    print("named it")


class TestGrid(RankTestCase):
    def test_every_column_reaches_every_row_and_both_are_short(self):
        for size in (*range(9, 70), 509, 512, 4099):
            rows, columns = grid_layout(size)
            for groups in (rows, columns):
                self.assertEqual(sorted(itertools.chain(*groups)), list(range(size)))
                self.assertLessEqual(max(map(len, groups)), math.sqrt(size) + 2)
            self.assertTrue(all(set(row) & set(column) for row in rows for column in columns))

    @starts_ranks
    def test_every_collective_and_whole_steps(self):
        self.assertEqual(launch(in_two_hops, ranks=PRIME).count("matches one process"), PRIME)

    @starts_ranks
    def test_absent_ranks_at_both_levels(self):
        self.assertEqual(launch(with_absent_ranks, ranks=PRIME).count("named them"), PRIME)

    @starts_ranks
    def test_a_killed_rank(self):
        self.assertEqual(launch(with_a_killed_rank, ranks=PRIME).count("named it"), PRIME - 1)
