"""Every wait ends, and the process exits, when the host of the store has stopped."""

import os
import signal
import time
import types
import warnings
from unittest import mock

import torch
import torch.distributed as dist

import dml_dist
from dml_dist import errors
from dml_dist.comm import communicator, connections
from dml_dist.comm import store as stores
from tests.helpers.ranks import RankTestCase, processes, starts_ranks

TIMEOUT = 1.5
PLACES = ("roll call", "connecting", "collective", "first use of a group", "group", "device", "leaving")


def host(place, pipe):
    """Rank 0. It does what it must for rank 1 to reach `place`, and then only serves the store."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    join(place, store, 0)
    if place == "connecting":
        with mock.patch.object(connections, "connect", lambda *_: signal.pause()):
            dml_dist.all_gather(torch.ones(1))
    signal.pause()


def join(place, store, rank):
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    group = dist.new_group() if "group" in place else None
    if place not in ("roll call", "connecting", "first use of a group"):
        dml_dist.all_gather(torch.ones(1), group=group)
    dist.barrier()
    return group


def survivor(place, port, host_id, pipe):
    warnings.simplefilter("ignore", errors.SlowRankWarning)
    stores.PATIENCE = 1
    group, connect = join(place, dist.TCPStore("127.0.0.1", port), 1), connections.connect

    def stop_host():
        os.kill(host_id, signal.SIGSTOP)
        time.sleep(0.1)

    if place == "connecting":
        connections.connect = lambda *arguments: stop_host() or connect(*arguments)
    else:
        stop_host()
    start = time.monotonic()
    try:
        with communicator.Communicator("test", group, TIMEOUT) as comm:
            if place == "device":
                comm.device = torch.device("cuda")
                communicator._record_event = lambda _: types.SimpleNamespace(query=lambda: False)
                comm.wait_for_device()
            if place == "leaving":
                comm._is_halfway = True
                raise MemoryError("no room")
            comm.all_gather(torch.ones(1))
    except (errors.RankTimeoutError, MemoryError) as error:
        pipe.send((str(error), time.monotonic() - start))
    dist.destroy_process_group()


class TestFrozenStore(RankTestCase):
    @starts_ranks
    def test_each_place_that_uses_the_store(self):
        jobs, started = [], []
        try:
            for place in PLACES:
                ours, theirs = processes.Pipe()
                started.append(first := processes.Process(target=host, args=(place, theirs)))
                first.start()
                port = ours.recv()
                started.append(
                    second := processes.Process(target=survivor, args=(place, port, first.pid, theirs))
                )
                second.start()
                jobs.append((place, port, second, ours))
            for place, port, process, pipe in jobs:
                process.join(60)
                self.assertEqual((process.exitcode, pipe.poll()), (0, True))
                message, seconds = pipe.recv()
                self.assertIn("no room" if place == "leaving" else f"store at 127.0.0.1:{port}", message)
                self.assertLess(seconds, 20)  # the store's own timeout is 300 s, and the group's 1,800
        finally:
            for process in started:
                process.kill()
