"""What NCCL needs, on stand-ins that behave as torch's source says. Meta tensors stand for a GPU's."""

import contextlib
import threading
import types
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

import dml_dist
from dml_dist import errors
from dml_dist.comm import connections, groups
from dml_dist.comm.communicator import Communicator
from dml_dist.fused.score import COSINE
from dml_dist.fused.tiled import products
from tests.helpers.oracle import assert_close, everyones, randn, shard
from tests.helpers.ranks import RankTestCase, meet, on_ranks, slow


@contextlib.contextmanager
def with_nccl(new_group):
    """The side connection, for which meta tensors need a new group."""
    connection = Communicator("test", None, None).connection
    with mock.patch.dict(connection.backends, meta="nccl"), mock.patch.object(dist, "new_group", new_group):
        yield connection
    connection.accelerated = None


def send(timeout=None):
    Communicator("test", None, timeout).broadcast(torch.empty(3, device="meta"))


class TestNccl(RankTestCase):
    @on_ranks(2)
    def test_a_call_that_began_on_the_cpu_waits_for_the_device_before_the_group_is_made(self):
        self.require_peers()
        calls = mock.Mock()
        with (
            with_nccl(calls.new_group),
            mock.patch.object(Communicator, "wait_for_device", lambda comm: calls.wait(comm.device.type)),
        ):
            send(700)
        self.assertEqual(calls.mock_calls[0], mock.call.wait("meta"))
        self.assertEqual(calls.new_group.call_args.kwargs["timeout"], timedelta(seconds=730))

    @on_ranks(2)
    def test_the_watchdog_follows_each_call_s_timeout(self):
        self.require_peers()
        with with_nccl(mock.Mock()) as connection:
            send(5), send(7000)
            found = [
                (name, arguments[-1].total_seconds())
                for name, arguments, _ in connection.accelerated.method_calls
            ]
        self.assertEqual(
            found, [("set_timeout", 35), ("broadcast", 5), ("set_timeout", 7030), ("broadcast", 7000)]
        )

    @on_ranks(3)
    def test_the_group_s_name_after_one_that_only_some_ranks_have_made(self):
        self.require_peers()
        if self.rank > 0:  # what use_local_synchronization=True does from torch 2.14 on
            dist.distributed_c10d._world.group_count += 1
        names, real = [], dist.new_group

        def new_group(**options):
            names.append(real(timeout=timedelta(seconds=10)).group_name)
            return mock.Mock()

        with with_nccl(new_group):
            send()
        self.assertEqual(everyones(names), [names] * self.size)

    @slow
    @on_ranks(2)
    def test_an_abort_that_blocks_does_not_delay_the_error(self):
        self.require_peers()
        device_is_free = threading.Event()
        with with_nccl(mock.Mock()) as connection:
            send()
            connection.accelerated.abort = abort = mock.Mock(side_effect=device_is_free.wait)
            if self.rank == 0:
                with self.assertWarns(errors.SlowRankWarning):
                    self.assertRaisesRegex(
                        errors.RankTimeoutError,
                        "for ranks? 1",
                        dml_dist.all_gather,
                        torch.ones(1),
                        timeout=0.5,
                    )
                abort.assert_called_once()
        device_is_free.set()
        meet(self, "raised")

    @on_ranks(2)
    def test_the_default_timeout_follows_the_group_s_own(self):
        self.store.set_timeout(timedelta(seconds=1800))  # which every group's store reports
        for backend, seconds, is_given, expected in (
            ("gloo", 60, True, 540),
            ("gloo", 1800, False, 540),
            ("gloo", 7200, True, 7140),
            ("nccl", 600, True, 540),
            ("nccl", 120, True, 108),
            ("nccl", 120, False, 540),
            ("nccl", 1800, False, 1740),
        ):
            group = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
            with mock.patch.object(groups, "backends_of", return_value={"cpu": backend}):
                self.assertEqual(groups.default_timeout(group, is_given), expected, (backend, seconds))
        self.store.set_timeout(timedelta(seconds=150))

    def test_a_given_group_sends_on_its_own_device(self):
        group, cpu = mock.Mock(get_group_store=dist.HashStore), torch.device("cpu")
        with mock.patch.object(connections, "backends_of", return_value={"cuda": "nccl"}):
            for bound, expected in ((torch.device("cuda:3"), "cuda:3"), (None, "cuda")):
                group.bound_device_id = bound
                _, device = connections.GivenConnection(group, "test", 5).route(cpu, cpu)
                self.assertEqual(device, torch.device(expected))

    @on_ranks(2)
    def test_complex_rows_travel_as_real_ones(self):
        self.require_peers()
        whole = torch.view_as_complex(randn(9, 3, 2).cpu()).requires_grad_()
        own, connection = (
            shard(self, whole.detach()).requires_grad_(),
            Communicator("test", None, None).connection,
        )

        class Nccl:
            alltoall_base = connection.gloo.alltoall_base

            def reduce_scatter(_, received, parts, operation, limit):
                self.assertFalse(received.is_complex())
                dist.all_reduce(total := torch.stack(parts))
                received.copy_(total[self.rank])
                return mock.Mock()

        with mock.patch.multiple(
            connection, is_accelerated=lambda _: True, accelerated=mock.Mock(wraps=Nccl(), set_timeout=id)
        ):
            dml_dist.all_gather(own).conj().pow(3).real.sum().backward()
        whole.conj().pow(3).real.sum().backward()
        assert_close(own.grad, self.size * shard(self, whole.grad))

    def test_float16_is_multiplied_in_float32_under_fp16_accumulation(self):
        anchors = types.SimpleNamespace(is_cuda=True, dtype=torch.float32, device=None)
        matrix = types.SimpleNamespace(anchors=anchors, matmul_dtype=torch.float16, score=COSINE)
        for is_allowed, expected in ((False, torch.float16), (True, torch.float32)):
            flags = types.SimpleNamespace(allow_fp16_accumulation=is_allowed)
            with mock.patch.object(torch.backends.cuda, "matmul", flags):
                self.assertEqual(products._dtype_of_products(matrix), expected)
