"""Agreement, time and peak memory, each in a fresh single-threaded process. Needs Linux's /proc."""

import multiprocessing
import re
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from dml_dist.comm.cpu_groups import local_group

MIB = 2**20
RACE_SECONDS = 6  # quick steps get more rounds
MEMORY_CAP = 12 * 1024 * MIB

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["dml_dist"])


def in_fresh_process(function, *arguments):
    return on_ranks(1, function, *arguments)[0]


def on_ranks(size, function, *arguments):
    """What `function` returns on each of `size` gloo ranks."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, processes) as pool:
        futures = [
            pool.submit(_rank_main, Path(folder), rank, size, function, arguments) for rank in range(size)
        ]
        return [future.result() for future in futures]


def _rank_main(folder, rank, size, function, arguments):
    torch.set_num_threads(1)
    with local_group(folder / "store", rank, size):
        return function(*arguments)


def assert_agree(ours, theirs, tolerance=1e-3):
    for name, mine, peer in zip(("value", "gradient"), ours, theirs, strict=True):
        error = (mine.double() - peer.double()).norm() / peer.double().norm()
        if not error <= tolerance:
            raise AssertionError(f"the {name} differs from the peer's by {error:.2g}")


def median_seconds(steps, rounds, before=lambda: None, after=lambda: None):
    """The steps take turns, so that a slow spell of the machine falls on all of them."""
    times = [[] for _ in steps]
    for _ in range(rounds):
        for step, own in zip(steps, times, strict=True):
            before()
            start = time.perf_counter()
            step()
            after()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def race(ours, peer, others, rounds):
    """Check `ours` against `peer`, then time them and `others`. All are builders."""
    steps = [build() for build in (ours, peer, *others)]
    first = [step() for step in steps]
    assert_agree(first[0], first[1])
    return median_seconds(steps, max(rounds, min(1000, int(RACE_SECONDS / sum(median_seconds(steps, 1))))))


def time_alone(builders, rounds):
    steps = [build() for build in builders]
    median_seconds(steps, 1)
    return median_seconds(steps, rounds)


def best_speed_up():
    """A sentence on how much two processes slow each other down on this machine."""
    one, two = (max(on_ranks(ranks, _product_seconds)) for ranks in (1, 2))
    return f"Plain matrix products, with no communication, gained {2 * one / two:.2f}x from a second process."


def _product_seconds():
    matrix = torch.randn(2048, 2048)
    return median_seconds([lambda: matrix @ matrix], 15, before=torch.distributed.barrier)[0]


def footprint(build):
    """Seconds and peak MiB above what `build` holds, for one step; None if it needs more than the cap."""
    step = build()
    limit = _status("VmData") + MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    try:
        peak = peak_mib_of(step)
        return median_seconds([step], 1)[0], peak
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        return None


def peak_mib_of(work):
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    work()
    return (_status("VmHWM") - before) / MIB


def resident_mib():
    return _status("VmRSS") / MIB


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
