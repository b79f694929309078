"""Ranks that never come, come late, or die."""

import json
import os
import signal
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses, miners
from torch.nn.parallel import DistributedDataParallel

import dml_dist
from dml_dist import errors
from tests.helpers.oracle import WIDTH, assert_wraps, labelled, leaves, randn, sharded
from tests.helpers.ranks import DEVICE, RankTestCase, meet, on_ranks, processes, slow, starts_ranks

TIMEOUT = 2


@slow
class TestAbsence(RankTestCase):
    def assert_named(self, absent, call, title, elsewhere=lambda: None, timeout=TIMEOUT):
        self.require_peers()
        names = f"rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"
        if self.rank in absent:
            elsewhere()
            return
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with self.assertRaisesRegex(
                errors.RankTimeoutError, rf"{title}.*timeout={timeout} s.* for {names}\. .*usual causes"
            ):
                call()
        (warning,) = (w for w in caught if w.category is errors.SlowRankWarning)
        self.assertRegex(str(warning.message), rf"{title}.* has waited .* for {names} and .*usual causes")

    @on_ranks(4)
    def test_the_first_call_and_a_later_one(self):
        loss = dml_dist.DistributedLossWrapper(losses.NTXentLoss(), timeout=TIMEOUT)
        for number, absent in enumerate(([0], [1, 2][: self.size - 1], [0])):
            self.assert_named(absent, lambda: loss(**sharded(self, labelled())), "DistributedLossWrapper")
            meet(self, number)
            if number == 1:  # the ranks that were absent still hold the broken connection
                self.reconnect(absent)
            if number < 2:
                assert_wraps(self, losses.NTXentLoss(), labelled())
        dist.barrier(dist.new_group())  # the user's groups are unharmed

    def reconnect(self, absent):
        if self.rank in absent:
            with self.assertRaises((errors.RankTimeoutError, errors.RankLostError)):
                dml_dist.all_gather(randn(1), timeout=TIMEOUT)
        meet(self, "reconnected")

    @on_ranks(2)
    def test_every_entry_point(self):
        rows, labels, limit = randn(4, WIDTH), [0, 0, 1, 1], {"timeout": 0.3}
        queue = dml_dist.CrossBatchMemory(losses.NTXentLoss(), WIDTH, **limit)
        calls = {
            "all_gather": lambda: dml_dist.all_gather(rows, **limit),
            "shuffle_batch": lambda: dml_dist.shuffle_batch(rows, **limit),
            "evaluate_retrieval": lambda: dml_dist.evaluate_retrieval(rows, labels, **limit),
            "DistributedMinerWrapper": lambda: dml_dist.DistributedMinerWrapper(miners.HDCMiner(), **limit)(
                rows, labels
            ),
            "CrossBatchMemory": lambda: queue(rows, labels),
            "CrossBatchMemory.enqueue": lambda: queue.enqueue(rows, labels),
            "MoCoLoss": lambda: dml_dist.MoCoLoss(WIDTH, 64, **limit)(rows, rows),
            "TwoTowerLoss": lambda: dml_dist.TwoTowerLoss(losses.NTXentLoss(), **limit)(rows, rows),
        }
        for title, call in calls.items():
            self.assert_named(list(range(1, self.size)), call, title, **limit)
        self.assertEqual(queue.queue_idx, 0)

    @on_ranks(3)
    def test_the_others_are_in_ddp_s_backward(self):
        model = DistributedDataParallel(torch.nn.Linear(WIDTH, WIDTH).to(DEVICE, torch.float64))
        loss, own = (
            dml_dist.DistributedLossWrapper(losses.NTXentLoss(), timeout=TIMEOUT),
            sharded(self, labelled()),
        )
        loss(**own)
        rows = model(own["embeddings"])
        absent = list(range(1, self.size))
        self.assert_named(
            absent, lambda: loss(rows, own["labels"]), "DistributedLossWrapper", rows.sum().backward
        )
        if self.rank == 0:
            rows.sum().backward()

    @on_ranks(3)
    def test_a_rank_that_skipped_backward_for_a_barrier(self):
        loss = dml_dist.DistributedLossWrapper(losses.NTXentLoss(), True, timeout=TIMEOUT)
        value = loss(**leaves(sharded(self, labelled())))
        self.assert_named([1], value.backward, "DistributedLossWrapper backward")
        dist.barrier()

    @on_ranks(3)
    def test_an_explicit_group_names_global_ranks(self):
        members = list(range(self.size))[-2:]
        group = dist.new_group(members)
        if self.rank in members:
            self.assert_named(
                members[-1:],
                lambda: dml_dist.all_gather(randn(1), group=group, timeout=TIMEOUT),
                "all_gather",
            )

    @on_ranks(2)
    def test_a_slow_rank_is_no_failure(self):
        for _ in range(2):
            meet(self, _)
            time.sleep(2.5 * (self.rank == 0))
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                self.assertEqual(len(dml_dist.all_gather(randn(1), timeout=4)), self.size)
            self.assertEqual(len(caught), int(self.rank > 0))

    @on_ranks(2)
    def test_good_steps_leave_the_store_alone(self):
        loss = dml_dist.DistributedLossWrapper(losses.NTXentLoss(), True)
        loss(**leaves(sharded(self, labelled()))).backward()
        dist.barrier()
        keys = self.store.num_keys()
        for _ in range(20):
            loss(**leaves(sharded(self, labelled()))).backward()
        self.assertEqual(self.store.num_keys(), keys)
        dist.barrier()


def run_until_a_rank_goes(rank, folder, port, victim, how):
    """Rank 0 hosts the store, as it does without torchrun."""
    torch.set_num_threads(1)
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for _ in range(2):
            port.put(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", port.get())
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3, timeout=timedelta(minutes=30))
    loss = dml_dist.CrossBatchMemory(losses.NTXentLoss(), WIDTH, timeout=TIMEOUT if how == "hang" else 500)
    try:
        for step in range(4):
            if step == 3 and rank == victim:
                os.kill(os.getpid(), signal.SIGKILL if how == "kill" else signal.SIGSTOP)
            time.sleep(
                2 * (step == 3 and how == "kill" and (rank, victim) == (2, 1))
            )  # busy, but not to blame
            loss(randn(4, WIDTH, seed=rank).cpu(), [0, 0, 1, 1])
    except errors.DmlDistError as error:
        Path(folder, str(rank)).write_text(json.dumps([type(error).__name__, str(error), loss.queue_idx]))
        time.sleep(2 * (rank == 0))  # keep the store up for the other survivor
    dist.destroy_process_group()


class TestLostProcesses(RankTestCase):
    def survivors(self, victim, how):
        port = processes.Queue()
        with tempfile.TemporaryDirectory() as folder:
            ranks = [
                processes.Process(target=run_until_a_rank_goes, args=(r, folder, port, victim, how))
                for r in range(3)
            ]
            try:
                for process in ranks:
                    process.start()
                for rank in {0, 1, 2} - {victim}:
                    ranks[rank].join(120)  # far below either group's timeout
                    self.assertEqual(ranks[rank].exitcode, 0)
                return [json.loads(Path(folder, str(rank)).read_text()) for rank in {0, 1, 2} - {victim}]
            finally:
                for process in ranks:
                    process.kill()

    @starts_ranks
    def test_a_killed_rank_is_named(self):
        for kind, message, position in self.survivors(1, "kill"):
            self.assertEqual((kind, position), ("RankLostError", 36))
            self.assertIn("lost the connection to rank 1.", message)

    @starts_ranks
    def test_a_killed_rank_0_takes_the_store_with_it(self):
        for kind, message, _ in self.survivors(0, "kill"):
            self.assertEqual(kind, "RankLostError")
            self.assertIn("rank 0", message)

    @starts_ranks
    def test_the_others_exit_after_a_timeout(self):
        for kind, message, position in self.survivors(2, "hang"):
            self.assertEqual((kind, position), ("RankTimeoutError", 36))
            self.assertIn("waiting for rank 2.", message)
