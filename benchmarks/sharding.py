"""A sharded queue beside a whole one, and sharded ArcFace beside a hand-written sharded head."""

import math
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses
from torch.nn.functional import normalize

import dml_dist
from dml_dist.comm.channel import Channel

from .contenders import Shape
from .measure import MIB, assert_agree, footprint, median_seconds, on_ranks, peak_mib_of
from .report import ms, table

QUEUE = Shape(128, 2**20)
CLASSES, WIDTH, ROWS = 200_000, 256, 32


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


def _head_step(ours):
    torch.manual_seed(0)
    head = dml_dist.DistributedLossWrapper(losses.ArcFaceLoss(CLASSES, WIDTH), sharded=True)
    weights, rank, ranks = head.loss.W, dist.get_rank(), dist.get_world_size()
    rows, labels = Shape(ROWS, 0, CLASSES, WIDTH).draw(ROWS, rank)

    def by_hand(own):
        everyone, targets = dml_dist.all_gather(own), dml_dist.all_gather(labels) - rank * weights.shape[1]
        (held,) = torch.where((targets >= 0) & (targets < weights.shape[1]))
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
        leaf, weights.grad = rows.detach().requires_grad_(), None
        value = head(leaf, labels) if ours else by_hand(leaf)
        value.backward()
        return value.detach(), leaf.grad * (1 if ours else ranks)

    return step


def _head_memory(ours):
    return footprint(lambda: _head_step(ours))[1]


def _head_traffic():
    step, moved, run = _head_step(True), [], Channel._run
    step()
    with mock.patch.object(Channel, "_run", lambda *arguments: moved.append(run(*arguments)) or moved[-1]):
        step()
    return sum(received.nbytes for received in moved) / MIB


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
