"""What a step costs a rank as the ranks grow: its collectives, its CPU time, and a projection from those."""

import statistics
import time
from collections import Counter
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from pytorch_metric_learning import losses
from torch.nn.functional import cross_entropy, normalize

import dml_dist
from dml_dist.comm import communicator
from dml_dist.comm.communicator import Communicator
from dml_dist.comm.grid import MOST_RANKS_IN_ONE_HOP, grid_layout

from . import report
from .measure import assert_agree, on_ranks
from .report import ms, table

RANKS, PROJECTED_RANKS = (2, 4, 8, 16, 32), (8, 64, 512)
ROWS, TEMPERATURE, BYTES_PER_SECOND = 256, 0.1, 10e9
METHOD = """\
All ranks share this machine's cores, over gloo on loopback. So the times are a rank's CPU time, on all its
threads and without our spinning, averaged over the ranks. The hand-written losses gather with `all_gather`,
and all-reduce the gradient. With NCCL their collectives and our payloads would cost the CPU less, while our
handshakes would stay as they are here."""


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(_, rows):
        dist.all_gather(parts := [torch.empty_like(rows) for _ in range(dist.get_world_size())], rows)
        return torch.cat(parts)

    @staticmethod
    def backward(_, gradient):
        dist.all_reduce(total := gradient.contiguous())
        return total.chunk(dist.get_world_size())[dist.get_rank()]


def _infonce_by_hand(a, b):
    logits = normalize(a) @ _Gathered.apply(normalize(b)).T / TEMPERATURE
    return cross_entropy(logits, torch.arange(len(a)) + len(a) * dist.get_rank())


def _step(loss, rows):
    a, b = torch.randn(2, rows, 128, generator=torch.Generator().manual_seed(dist.get_rank()))

    def step():
        first, second = a.detach().requires_grad_(), b.detach().requires_grad_()
        value = loss(first, second)
        value.backward()
        return value.detach(), first.grad

    return step


def _cpu_seconds():
    communicator.SPIN_SECONDS = 0
    steps = [
        _step(dml_dist.InfoNCELoss(TEMPERATURE), 2),
        _step(_infonce_by_hand, 2),
        _step(dml_dist.TwoTowerLoss(losses.NTXentLoss(TEMPERATURE)), 2),
        _step(lambda a, b: (_infonce_by_hand(a, b) + _infonce_by_hand(b, a)) / 2, 2),
    ]
    for ours, by_hand in (steps[:2], steps[2:]):
        value, gradient = by_hand()
        assert_agree(ours(), (dml_dist.all_mean(value[None]), gradient))
    comm = Communicator("benchmark", None, None)
    steps.append(lambda: comm.share_header([0] * 32))
    times = [[] for _ in steps]
    for _ in range(5):
        for step, own in zip(steps, times, strict=True):
            dist.barrier()
            start = time.process_time()
            for _ in range(5):
                step()
            own.append((time.process_time() - start) / 5)
    return [statistics.median(own) for own in times]


def _messages(ranks):
    """The most that a rank sends in a handshake."""
    if ranks <= MOST_RANKS_IN_ONE_HOP:
        return ranks - 1
    return sum(max(map(len, groups)) - 1 for groups in grid_layout(ranks))


def _count_traffic():
    """For each recipe: its handshakes, its other collectives, and the bytes received for each rank."""
    labels = torch.randint(64, (ROWS,), generator=torch.Generator().manual_seed(dist.get_rank()))

    def on_labels(loss):
        return lambda rows, _: loss(rows, labels)

    recipes = {
        "wrapper, efficient=False": on_labels(dml_dist.DistributedLossWrapper(losses.SupConLoss())),
        "wrapper, efficient=True": on_labels(dml_dist.DistributedLossWrapper(losses.SupConLoss(), True)),
        "CrossBatchMemory": on_labels(dml_dist.CrossBatchMemory(losses.SupConLoss(), 128, 4096)),
        "MoCoLoss": dml_dist.MoCoLoss(128),
        "MoCoLoss, sharded": dml_dist.MoCoLoss(128, sharded=True),
        "InfoNCELoss": dml_dist.InfoNCELoss(),
        "InfoNCELoss, symmetric": dml_dist.InfoNCELoss(symmetric=True),
        "TwoTowerLoss": dml_dist.TwoTowerLoss(losses.NTXentLoss()),
    }
    counts, run, share_header = {}, Communicator._run, Communicator.share_header
    for name, recipe in recipes.items():
        step, seen = _step(recipe, ROWS), Counter()
        step()

        def counted(comm, *arguments, seen=seen):
            received = run(comm, *arguments)
            seen.update(collectives=1, bytes=received.nbytes // comm.size)
            return received

        with (
            mock.patch.object(Communicator, "_run", counted),
            mock.patch.object(
                Communicator, "share_header", autospec=True, side_effect=share_header
            ) as headers,
        ):
            step()
        counts[name] = headers.call_count, seen["collectives"] - headers.call_count, seen["bytes"]
    return counts


def main():
    seconds = {ranks: np.mean(on_ranks(ranks, _cpu_seconds), 0) for ranks in RANKS}
    measured = table(
        "CPU time of a step of two rows a rank",
        ("Ranks", "`InfoNCELoss`", "By hand", "`TwoTowerLoss`", "By hand", "One handshake", "Its messages"),
        ((ranks, *map(ms, times), _messages(ranks)) for ranks, times in seconds.items()),
    )
    counts, *on_more_ranks = (on_ranks(ranks, _count_traffic)[0] for ranks in (2, 3, 4))
    if any(other != counts for other in on_more_ranks):
        raise AssertionError("the traffic is not proportional to the global batch, so it cannot be projected")
    traffic = table(
        f"Collectives of one step, forward and backward ({ROWS} float32 rows of width 128 a rank)",
        ("Module", "Handshakes", "Other collectives", "Bytes received for each rank in the batch"),
        ((name, headers, payloads, f"{size:,}") for name, (headers, payloads, size) in counts.items()),
    )
    per_message, fixed = np.polyfit(list(map(_messages, RANKS)), [each[-1] for each in seconds.values()], 1)

    def projected(name, ranks):
        handshakes, _, size = counts[name]
        of_handshakes = handshakes * (fixed + per_message * _messages(ranks))
        return f"{ms(of_handshakes)} + {ms((ranks - 1) * size / BYTES_PER_SECOND)}"

    projection = table(
        "Projection, not measured: the time of a step's handshakes + that of its bytes",
        ("Module", *(f"{ranks} ranks" for ranks in PROJECTED_RANKS)),
        ((name, *(projected(name, ranks) for ranks in PROJECTED_RANKS)) for name in counts),
    )
    sections = [
        METHOD,
        measured,
        traffic,
        "The counts are those of 2, 3 and 4 ranks, and do not depend on a queue's size. An all-reduce counts "
        "as\nthe size of its result, though a ring moves about twice that. A learned temperature adds one "
        "all-reduce,\nand on a GPU the loss's sums add another.",
        projection,
        f"A line through the measured handshakes gives {fixed * 1e6:.0f} us, and {per_message * 1e6:.0f} "
        f"us for each message. The projection\nassumes {BYTES_PER_SECOND / 1e9:g} GB/s into each rank, and "
        "leaves out the network's latency.",
    ]
    report.write(report.DOCS / "many_ranks.md", "Many ranks", "python -m benchmarks.many_ranks", sections)


if __name__ == "__main__":
    main()
