"""Sharded queues and heads beside whole and hand-written ones."""

import math
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses
from torch.nn.functional import normalize

import dml_dist
from dml_dist.comm.communicator import Communicator

from . import report
from .contenders import Shape
from .measure import MIB, assert_agree, footprint, median_seconds, on_ranks, peak_mib_of
from .report import ms, table

QUEUE = Shape(128, 2**20)
CLASSES = 200_000
WIDE, SAMPLED = Shape(32, 0, CLASSES, 256), Shape(128, 0, CLASSES, 128)
METHOD = """\
Forward and backward in float32, one thread a process. Value and gradient must agree with the peer's; the
contenders then take turns, and the median is shown. Memory is the growth of the resident set's high-water
mark in a fresh process."""


def _queue_step(sharded, size=QUEUE.references):
    queue, rows = dml_dist.MoCoLoss(QUEUE.width, size, sharded=sharded), 4096 // dist.get_world_size()
    for block in range(size // 4096):
        queue.enqueue(QUEUE.draw(rows, block * dist.get_world_size() + dist.get_rank())[0])
    return QUEUE.stepper(lambda rows, _, keys: queue(rows + dist.get_rank(), keys), batches=2)


def _queue_memory(sharded):
    _queue_step(sharded, 4096)()  # connects, and loads the code
    return peak_mib_of(lambda: _queue_step(sharded)())


def _race(build):
    steps = [build(True), build(False)]
    assert_agree(steps[0](), steps[1]())
    return median_seconds(steps, 3, before=dist.barrier)


class _Summed(torch.autograd.Function):
    """Over the ranks, which all go on to compute the same."""

    @staticmethod
    def forward(_, values):
        dist.all_reduce(total := values.clone())
        return total

    @staticmethod
    def backward(_, gradient):
        return gradient


def _head_step(ours, shape=WIDE, rate=1.0, steps_weights=False):
    torch.manual_seed(0)
    head = dml_dist.DistributedLossWrapper(
        losses.ArcFaceLoss(CLASSES, shape.width), sharded=True, sample_rate=rate
    )
    shard, rank, ranks = head.loss.W, dist.get_rank(), dist.get_world_size()
    rows, labels = shape.draw(shape.anchors, rank)
    optimizer = torch.optim.SGD(head.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)

    def by_hand(own):
        everyone, targets = dml_dist.all_gather(own), dml_dist.all_gather(labels) - rank * shard.shape[1]
        (held,) = torch.where((targets >= 0) & (targets < shard.shape[1]))
        weights = shard
        if rate < 1:
            priorities = torch.rand(shard.shape[1]).index_fill_(0, targets[held], 2)
            drawn = priorities.topk(math.ceil(rate * shard.shape[1]), sorted=False).indices.sort().values
            weights, targets = (
                shard.gather(1, drawn.expand(len(shard), -1)),
                torch.searchsorted(drawn, targets),
            )
        logits = (64 * normalize(everyone)) @ weights / torch.linalg.vector_norm(weights, dim=0)
        right = 64 * ((logits[held, targets[held]] / 64).acos() + math.radians(28.6)).cos()
        logits[held, targets[held]] = right
        dist.all_reduce(peak := logits.detach().amax(1), dist.ReduceOp.MAX)
        sums = torch.stack(
            [(logits - peak[:, None]).exp().sum(1), torch.zeros_like(peak).index_put((held,), right)]
        )
        total, right = _Summed.apply(sums)
        return (total.log() + peak - right).mean()

    def step():
        torch.manual_seed(1)  # both draw the same classes
        leaf, shard.grad = rows.detach().requires_grad_(), None
        value = head(leaf, labels) if ours else by_hand(leaf)
        value.backward()
        if steps_weights:
            optimizer.step()
        return value.detach(), leaf.grad * (1 if ours else ranks)

    return step


def _head_memory(ours):
    return footprint(lambda: _head_step(ours))[1]


def _head_traffic():
    step, moved, run = _head_step(True), [], Communicator._run
    step()
    with mock.patch.object(
        Communicator, "_run", lambda *arguments: moved.append(run(*arguments)) or moved[-1]
    ):
        step()
    return sum(received.nbytes for received in moved) / MIB


def _sampling_race(steps_weights):
    build = partial(_head_step, shape=SAMPLED, steps_weights=steps_weights)
    steps = [build(ours, rate=rate) for rate in (1.0, 0.1) for ours in (True, False)]
    for ours, peer in (steps[:2], steps[2:]):
        assert_agree(ours(), peer())
    return median_seconds(steps, 7, before=dist.barrier)


def sampling():
    def rows():
        for steps_weights, name in enumerate(("Forward and backward", "With a step of SGD with momentum")):
            whole, whole_peer, sampled, peer = on_ranks(2, _sampling_race, steps_weights)[0]
            yield name, 1.0, ms(whole), ms(whole_peer), f"{whole_peer / whole:.2f}x", ""
            yield name, 0.1, ms(sampled), ms(peer), f"{peer / sampled:.2f}x", f"{whole / sampled:.1f}x"

    header = "Step", "sample_rate", "Ours", "Hand-written", "Peer's time over ours", "Speed-up over 1.0"
    return table("Sampled ArcFace, 200,000 classes x 128, on 2 ranks of 128 rows", header, rows())


def _building_peak(is_whole):
    def build(classes):
        if is_whole:
            return dml_dist.DistributedLossWrapper(losses.ArcFaceLoss(classes, 256), sharded=True)
        return dml_dist.DistributedLossWrapper(losses.ArcFaceLoss(1, 256), sharded=True, num_classes=classes)

    build(8)  # connects, and loads the code
    return peak_mib_of(lambda: build(400_000))


def building():
    ways = (True, "pml's constructor"), (False, "`num_classes=`")
    rows = ((name, f"{max(on_ranks(2, _building_peak, is_whole)):.0f} MiB") for is_whole, name in ways)
    return table(
        "Building 400,000 classes x 256 on 2 ranks, of which each keeps 195 MiB", ("Way", "Peak"), rows
    )


def compare():
    def queue_rows():
        times = on_ranks(2, _race, _queue_step)[0]
        for ranks, sharded in ((2, False), (2, True), (4, True)):
            peak = max(on_ranks(ranks, _queue_memory, sharded))
            yield ranks, sharded, f"{peak:.0f} MiB", ms(times[not sharded]) if ranks == 2 else ""

    def head_rows():
        times, moved = on_ranks(2, _race, _head_step)[0], f"{on_ranks(2, _head_traffic)[0]:.2f} MiB"
        for ours, name in ((True, "`sharded=True`"), (False, "hand-written")):
            yield name, ms(times[not ours]), f"{max(on_ranks(2, _head_memory, ours)):.0f} MiB", moved * ours

    queue = table(
        "A sharded `MoCoLoss` of 1,048,576 x 128 (520 MiB with its labels), 128 anchors a rank",
        ("Ranks", "sharded", "A rank's peak memory, with the queue", "Step"),
        queue_rows(),
    )
    head = table(
        "Sharded ArcFace, 200,000 classes x 256, on 2 ranks of 32 rows",
        ("Head", "Step", "Peak memory above the weights", "Received by a rank"),
        head_rows(),
    )
    return f"{queue}\n\n{head}"


if __name__ == "__main__":
    sections = [METHOD, compare(), sampling(), building()]
    report.write(report.DOCS / "sharding.md", "Sharding", "python -m benchmarks.sharding", sections)
