"""Steps on two ranks."""

import torch.distributed as dist
from pytorch_metric_learning import losses
from pytorch_metric_learning.utils import distributed as pml_distributed

import dml_dist

from .contenders import Shape, hand_written_enqueue_and_read, our_enqueue_and_read
from .measure import assert_agree, median_seconds, on_ranks
from .report import ms, table

ROWS = 256


def _step(wrapper, rows, scale=1):
    embeddings, labels = Shape(rows, rows * dist.get_world_size()).draw(rows, dist.get_rank())

    def step():
        leaf = embeddings.detach().requires_grad_()
        value = wrapper(leaf, labels)
        value.backward()
        return value.detach() / scale, leaf.grad

    return step


def _race(loss, rows, rounds, streak):
    steps = [_step(dml_dist.DistributedLossWrapper(loss, efficient), rows) for efficient in (False, True)]
    steps.append(_step(pml_distributed.DistributedLossWrapper(loss), rows, scale=dist.get_world_size()))
    *ours, theirs = (step() for step in steps)
    for result in ours:
        assert_agree(result, theirs)
    streaks = [lambda step=step: [step() for _ in range(streak)] for step in steps]
    return [seconds / streak for seconds in median_seconds(streaks, rounds, before=dist.barrier)]


def speed():
    def rows():
        _, efficient, pml = on_ranks(2, _race, losses.SupConLoss(), 2048, 5, 1)[0]
        yield "SupCon, 2,048 rows each", True, ms(efficient), ms(pml), f"{pml / efficient:.2f}x"
        *ours, pml = on_ranks(2, _race, losses.ContrastiveLoss(), 32, 31, 40)[0]
        for flag, seconds in zip((False, True), ours, strict=True):
            yield "Contrastive, 32 rows each", flag, ms(seconds), ms(pml), f"{pml / seconds:.2f}x"

    return table("Two ranks", ("Case", "efficient", "Ours", "pml's wrapper", "Peer's time over ours"), rows())


def _race_queues(shape):
    steps = [build(shape) for build in (our_enqueue_and_read, hand_written_enqueue_and_read)]
    oldest_first, by_slot = (step() for step in steps)
    if not oldest_first.roll(shape.anchors * dist.get_world_size(), 0).equal(by_slot):
        raise AssertionError("the queue differs from the peer's")
    return median_seconds(steps, 101, before=dist.barrier)


def queue():
    def rows():
        for ranks in (1, 2):
            ours, theirs = on_ranks(ranks, _race_queues, Shape(ROWS, 65536))[0]
            yield ranks, ms(ours), ms(theirs), f"{theirs / ours:.2f}x"

    header = "Ranks", "`Queue`", "Hand-written gather, write and `clone`", "Peer's time over ours"
    return table(f"Enqueueing {ROWS} rows a rank, and reading all 65,536 x 128", header, rows())
