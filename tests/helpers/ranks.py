"""Running a test's body on real ranks: a pool of processes under pytest and unittest, or torchrun's own.

Each test gets a fresh process group, so that one test's failure cannot misalign the next one's collectives.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.helpers.cases import naming_cases

LAUNCHED = dist.is_torchelastic_launched()
DEADLINE = 150  # seconds, after which a test counts as hung
DEVICE = torch.device(os.environ.get("DML_DIST_TEST_DEVICE", "cpu"))
BACKEND = os.environ.get("DML_DIST_TEST_BACKEND", "gloo")
# `make test` runs both pytest and torchrun, and then each leaves out what the other runs alike.
IN_TWO_HALVES = os.environ.get("DML_DIST_TEST_IN_TWO_HALVES") == "1"
FRAMEWORKS = [
    "sentence_transformers",
    "transformers.trainer",
    "transformers.models.bert.modeling_bert",
    "accelerate",
    "deepspeed",  # which Accelerate imports wherever it is installed
    "lightning",
    "sklearn.datasets",
    "torch._dynamo",
    "tests.helpers.oracle",
]

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests", "dml_dist", "tests.helpers.ranks", *FRAMEWORKS])
_test_numbers = itertools.count()


class PeerFailed(BaseException):
    """Ends this rank's part of a test that has already failed on another."""


class RankTestCase(unittest.TestCase):
    """Tests marked `on_ranks` run on several ranks, with `self.rank` and `self.size`. The others run once."""

    rank, size = 0, 1

    def __init_subclass__(cls):
        for name, test in list(vars(cls).items()):
            if not name.startswith("test") or hasattr(test, "body"):
                continue
            if LAUNCHED:
                skip = unittest.skipIf(IN_TWO_HALVES, "runs under pytest")
                setattr(cls, name, skip(_on_first_rank(test)))
            else:
                setattr(cls, name, naming_cases()(test))

    def require_peers(self):
        """For what happens only between ranks, since torchrun may launch a single one."""
        if self.size == 1:
            self.skipTest("needs several ranks")


def on_ranks(*sizes):
    """Run the test once for each world size. Under torchrun it runs once, on the launcher's ranks."""

    def decorate(body):
        @functools.wraps(body)
        def test(self):
            if LAUNCHED:
                _report(self, _take_part(self, body, _launcher_store(), *_launcher_place()))
                return
            left = [size for size in sizes if size != 2 or not IN_TWO_HALVES]
            if not left:
                self.skipTest("runs under torchrun")
            if BACKEND == "nccl":  # which takes one rank a GPU
                left = sorted({min(size, torch.cuda.device_count()) for size in left})
            for size in left:
                _report(self, _pool(size).run(type(self).__module__, type(self).__name__, body.__name__))

        test.body = body
        return test

    return decorate


slow = unittest.skipIf(os.environ.get("DML_DIST_TEST_FAST") == "1", "too slow for `make test-fast`")
starts_ranks = unittest.skipIf(LAUNCHED, "starts or kills processes of its own")


def _on_first_rank(body):
    @functools.wraps(body)
    def test(self):
        mine = body if _launcher_place()[0] == 0 else lambda _: None
        _report(self, _take_part(self, mine, _launcher_store(), *_launcher_place(), grouped=False))

    return test


def _report(case, outcomes):
    failures = {}
    for rank, (kind, text) in enumerate(outcomes):
        if kind == "failed":
            failures.setdefault(text, []).append(rank)
    if failures:
        size = len(outcomes)
        case.fail("".join(f"\n--- on ranks {ranks} of {size} ---\n{t}" for t, ranks in failures.items()))
    for kind, text in outcomes:
        if kind == "skipped":
            case.skipTest(text)


def _take_part(case, body, store, rank, size, grouped=True):
    """Run this rank's part of one test, and return every rank's outcome."""
    store = dist.PrefixStore(f"test {next(_test_numbers)}", store)
    outcome = ["passed", ""]
    try:
        with _interrupted_when_a_peer_fails(store.clone()):
            if grouped:
                case.rank, case.size, case.store = rank, size, store
                join_group(case, "first")
            torch.manual_seed(0)
            with naming_cases():
                body(case)
    except PeerFailed:
        outcome = ["interrupted", ""]
    except unittest.SkipTest as skip:
        outcome = ["skipped", str(skip)]
    except Exception:
        outcome = ["failed", traceback.format_exc()]
        store.set("failed", "")
    store.set(f"outcome {rank}", json.dumps(outcome))
    keys = [f"outcome {other}" for other in range(size)]
    if outcome[0] == "passed":  # a rank that failed leaves at once, which wakes those that wait for it
        with contextlib.suppress(PeerFailed), _interrupted_when_a_peer_fails(store.clone()):
            while not store.check(keys):
                threading.Event().wait(0.01)
    if dist.is_initialized():
        dist.destroy_process_group()
    if store.check(["failed"]):
        gc.collect()
    return [json.loads(store.get(key)) for key in keys]


def meet(case, name):
    """A barrier that is no collective."""
    case.store.set(f"{name} {case.rank}", "")
    case.store.wait([f"{name} {rank}" for rank in range(case.size)])


def join_group(case, name):
    if DEVICE.type == "cuda":
        torch.cuda.set_device(case.rank % torch.cuda.device_count())
    store = dist.PrefixStore(name, case.store)
    dist.init_process_group(
        BACKEND, store=store, rank=case.rank, world_size=case.size, timeout=timedelta(seconds=60)
    )
    meet(case, f"joined {name}")  # or a quick rank may destroy the group while another is still connecting


@contextlib.contextmanager
def _interrupted_when_a_peer_fails(store):
    done = threading.Event()

    def watch():
        while not done.wait(1):
            if store.check(["failed"]) and not done.wait(1):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def interrupt(*_):
        if not done.is_set():
            raise PeerFailed

    signal.signal(signal.SIGUSR1, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _launcher_place():
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@functools.cache
def _launcher_store():
    store, rank, size = next(dist.rendezvous("env://"))
    store.set_timeout(timedelta(seconds=DEADLINE))

    @atexit.register
    def leave_together():  # torchrun ends all the ranks once one exits, so the report must be out by then
        sys.stderr.flush()
        store.set(f"done {rank}", "")
        store.wait([f"done {other}" for other in range(size)])

    return store


if LAUNCHED and _launcher_place()[0] > 0:
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115  rank 0 reports for all


class _Pool:
    def __init__(self, size):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.workers = [], []
        for rank in range(size):
            ours, theirs = processes.Pipe()
            worker = processes.Process(
                target=_serve, args=(theirs, self.folder.name, rank, size), daemon=True
            )
            worker.start()
            theirs.close()
            self.pipes.append(ours)
            self.workers.append(worker)

    def run(self, *test):
        try:
            for pipe in self.pipes:
                pipe.send(test)
            if not all(pipe.poll(DEADLINE) for pipe in self.pipes):
                raise TimeoutError(f"the ranks did not finish within {DEADLINE} s")
            return [pipe.recv() for pipe in self.pipes][-1]
        except BaseException:
            _pools.pop(len(self.pipes)).close()
            raise

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.join()
        self.folder.cleanup()


_pools = {}
atexit.register(lambda: [pool.close() for pool in _pools.values()])


def _pool(size):
    if size not in _pools:
        _pools[size] = _Pool(size)
    return _pools[size]


def _serve(pipe, folder, rank, size):
    torch.set_num_threads(1)
    gc.freeze()  # or each full collection would walk through the preloaded frameworks, and copy their pages
    while True:
        module, class_name, name = pipe.recv()
        case_class = getattr(importlib.import_module(module), class_name)
        # A FileStore is read from its start by every clone, so each test gets its own.
        store = dist.FileStore(os.path.join(folder, f"store {next(_test_numbers)}"), -1)
        store.set_timeout(timedelta(seconds=DEADLINE))
        pipe.send(_take_part(case_class(name), getattr(case_class, name).body, store, rank, size))
