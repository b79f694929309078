"""Errors of one rank's own, in the middle of a call; and what a GPU's collectives need, on stand-ins."""

import itertools
import os
import signal
import threading
import types
import unittest
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses

import dml_dist
from dml_dist import errors
from dml_dist.comm import communicator as channels
from dml_dist.comm.communicator import Communicator
from dml_dist.fused.cross_rank import LocalReduction
from tests.helpers.launching import launch
from tests.helpers.oracle import assert_same_step, labelled, leaves, randn, sharded
from tests.helpers.queues import queues, state
from tests.helpers.ranks import RankTestCase, join_group, meet, on_ranks, slow, starts_ranks


def interrupted_in_a_wait():
    dist.init_process_group("gloo")
    dml_dist.all_gather(torch.ones(1))
    store = dist.group.WORLD.get_group_store()
    if dist.get_rank() == 1:
        store.wait(["left"], timedelta(seconds=60))
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        dml_dist.all_gather(torch.ones(1), timeout=500)
    except KeyboardInterrupt as error:
        error.__traceback__ = None
    dist.destroy_process_group()
    store.set("left", "")
    print("freed everything")


@slow
class TestInterrupts(RankTestCase):
    def failing(self, target, name, error):
        """On the last rank."""
        if self.size == 1:
            raise unittest.SkipTest("needs several ranks")
        original = getattr(target, name)
        return mock.patch.object(
            target, name, side_effect=error if self.rank == self.size - 1 else original, autospec=True
        )

    @on_ranks(3)
    def test_an_error_between_a_header_and_its_payload(self):
        ours, theirs = queues(losses.SupConLoss())
        plain, last = dml_dist.DistributedLossWrapper(losses.SupConLoss(), True), self.size - 1
        own = leaves(sharded(self, labelled(10)))
        for error, backward in ((KeyboardInterrupt(), False), (torch.OutOfMemoryError("no room"), True)):
            assert_same_step(self, ours, theirs, labelled(10))
            before, value = state(ours), plain(**own)
            target = (dml_dist.comm.gradients, "sum_to_owners") if backward else (Communicator, "all_gather")
            expected = type(error) if self.rank == last else errors.RankLostError
            with self.failing(*target, error), self.assertRaises(expected) as raised:
                value.backward() if backward else ours(**own)
            if self.rank != last:
                self.assertIn(
                    f"rank {last} left a call halfway ({type(error).__name__}", str(raised.exception)
                )
            self.assertEqual(state(ours), before)
        assert_same_step(self, ours, theirs, labelled(10, seed=1))

    @on_ranks(2)
    def test_an_error_between_the_two_all_reduces_of_a_merge(self):
        towers, rows = dml_dist.TwoTowerLoss(losses.NTXentLoss()), randn(4, 6, seed=self.rank)
        expected = MemoryError if self.rank == self.size - 1 else errors.RankLostError
        with self.failing(LocalReduction, "summands", MemoryError("no room")):
            self.assertRaisesRegex(expected, "no room", towers, rows, rows + 1)
        self.assertTrue(towers(rows, rows + 1).isfinite())

    @on_ranks(2)
    def test_a_given_group_is_not_used_again(self):
        group = dist.new_group()
        with (
            self.failing(Communicator, "all_gather", MemoryError()),
            self.assertRaises((MemoryError, errors.RankLostError)),
        ):
            dml_dist.all_gather(randn(1), group=group, timeout=8)
        with self.assertRaisesRegex(errors.RankLostError, "make a new group"):
            dml_dist.all_gather(randn(1), group=group)
        self.assertEqual(len(dml_dist.all_gather(randn(1), group=dist.new_group())), self.size)

    @on_ranks(3)
    def test_a_group_whose_name_only_some_ranks_have_used_before(self):
        earlier = dist.new_group(range(max(1, self.size - 1)))
        if self.rank < self.size - 1:
            dml_dist.all_gather(randn(1), group=earlier)
        meet(self, "used")
        dist.destroy_process_group()
        join_group(self, "second")
        with (
            self.failing(Communicator, "all_gather", MemoryError("no room")),
            self.assertRaisesRegex((MemoryError, errors.RankLostError), "no room"),
        ):
            dml_dist.all_gather(randn(1), group=dist.new_group(), timeout=8)

    @on_ranks(2)
    def test_a_local_error_in_a_collective_is_no_lost_peer(self):
        self.require_peers()
        with Communicator("test", None, 8) as channel, self.assertRaises(RuntimeError) as raised:
            channel.all_to_all(torch.ones(self.size, 1), [5] * self.size, [1] * self.size)
        self.assertNotIsInstance(raised.exception, errors.RankLostError)
        self.assertIn("plit sizes", str(raised.exception))

    @on_ranks(2)
    def test_running_out_of_memory_in_the_loss(self):
        ours = dml_dist.DistributedLossWrapper(losses.SupConLoss(), True, backend="pml")
        with self.failing(losses.SupConLoss, "compute_loss", torch.OutOfMemoryError("CUDA out of memory")):
            for kind in (torch.OutOfMemoryError, errors.RankFailedError):
                with self.assertRaisesRegex(kind, f"rank {self.size - 1}.*CUDA out of memory"):
                    ours(**sharded(self, labelled()))
        assert_same_step(self, ours, ours.loss, labelled())

    @starts_ranks
    def test_nothing_waits_after_ctrl_c(self):
        self.assertIn("freed everything", launch(interrupted_in_a_wait))

    @on_ranks(2)
    def test_ddp_s_join_ends_early_if_told_to(self):
        self.require_peers()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 6).to(randn(1)))
        loss = dml_dist.DistributedLossWrapper(losses.SupConLoss())
        with self.assertRaisesRegex(RuntimeError, "exhausted"), model.join(throw_on_early_termination=True):
            for _ in range(1 + self.rank):
                loss(model(randn(4, 6)), [0, 0, 1, 1]).backward()
        if self.rank == 0:
            with (
                self.assertWarns(errors.SlowRankWarning),
                self.assertRaisesRegex(errors.RankTimeoutError, "throw_on_early"),
            ):
                dml_dist.all_gather(randn(1), timeout=0.3)


@slow
class TestConnections(RankTestCase):
    @on_ranks(2)
    def test_a_destroyed_group(self):
        group = dist.new_group()
        dist.barrier()
        dist.destroy_process_group(group)
        self.assertRaisesRegex(errors.InputError, "destroyed", dml_dist.all_gather, randn(1), group=group)

    @on_ranks(3)
    def test_a_rank_whose_gloo_cannot_connect(self):
        self.require_peers()
        last = self.size - 1
        with (
            mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "missing0"} if self.rank == last else {}),
            self.assertRaisesRegex(
                errors.RankLostError, rf"connect rank {last} .*GLOO_SOCKET_IFNAME.*group="
            ),
        ):
            dml_dist.all_gather(randn(1))
        meet(self, "failed to connect")
        self.assertEqual(len(dml_dist.all_gather(randn(1))), self.size)

    @on_ranks(2)
    def test_a_read_behind_a_stuck_collective_names_the_rank_that_skipped_it(self):
        self.require_peers()
        channel = Communicator("test", None, 1)
        channel.device, done = (
            torch.device("cuda"),
            itertools.chain([self.rank == 1], itertools.repeat(False)),
        )

        def event(_):
            return types.SimpleNamespace(query=lambda answer=next(done): answer)  # noqa: B008

        with mock.patch.object(channels, "_record_event", event), self.assertWarns(errors.SlowRankWarning):
            channel.mark_device()
            self.assertRaisesRegex(
                errors.RankTimeoutError, "on the device.* for rank 1", channel.wait_for_device
            )
