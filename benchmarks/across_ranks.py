"""Steps on two ranks, and the collectives and bytes of one step."""

from collections import Counter
from unittest import mock

import torch.distributed as dist
from pytorch_metric_learning import losses
from pytorch_metric_learning.utils import distributed as pml_distributed

import dml_dist
from dml_dist.comm.communicator import Communicator

from .contenders import Shape, hand_written_enqueue_and_read, our_enqueue_and_read
from .measure import assert_agree, median_seconds, on_ranks
from .report import ms, table

HOP_SECONDS, BYTES_PER_SECOND = 50e-6, 10e9  # the projection's assumptions
MESSAGE_SECONDS = 10e-6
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


def _count_traffic():
    """For each recipe: its collectives by kind, and the bytes received for each rank of the batch."""
    moco, towers = dml_dist.MoCoLoss(128), dml_dist.TwoTowerLoss(losses.NTXentLoss())
    shard, infonce = dml_dist.MoCoLoss(128, sharded=True), dml_dist.InfoNCELoss()
    recipes = {
        "wrapper, efficient=False": dml_dist.DistributedLossWrapper(losses.SupConLoss()),
        "wrapper, efficient=True": dml_dist.DistributedLossWrapper(losses.SupConLoss(), True),
        "CrossBatchMemory": dml_dist.CrossBatchMemory(losses.SupConLoss(), 128, 4096),
        "MoCoLoss": lambda rows, _: moco(rows, rows),
        "MoCoLoss, sharded": lambda rows, _: shard(rows, rows),
        "InfoNCELoss": lambda rows, _: infonce(rows, rows.flip(1)),
        "TwoTowerLoss": lambda rows, _: towers(rows, rows.flip(1)),
    }
    counts, run, share_header = {}, Communicator._run, Communicator.share_header
    for name, recipe in recipes.items():
        step, seen = _step(recipe, ROWS), Counter()
        step()

        def counted(channel, *arguments, seen=seen):
            received = run(channel, *arguments)
            seen.update(collectives=1, bytes=received.nbytes // channel.size)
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


def traffic():
    counts, on_three, on_four = (on_ranks(ranks, _count_traffic)[0] for ranks in (2, 3, 4))
    if not counts == on_three == on_four:
        raise AssertionError("the traffic is not proportional to the global batch, so it cannot be projected")
    measured = table(
        f"Collectives of one step, forward and backward ({ROWS} float32 rows of width 128 a rank)",
        ("Module", "Handshakes", "Other collectives", "Bytes received for each rank in the batch"),
        ((name, headers, payloads, f"{size:,}") for name, (headers, payloads, size) in counts.items()),
    )

    def projected(name, ranks):
        headers, payloads, size = counts[name]
        latency = (headers + payloads) * (HOP_SECONDS + (ranks - 1) * MESSAGE_SECONDS)
        return f"{(ranks - 1) * size / 2**20:,.1f} MiB, {ms(latency + (ranks - 1) * size / BYTES_PER_SECOND)}"

    projection = table(
        "Projection, not measured: what a rank receives in a step, and the time for it",
        ("Module", "8 ranks", "64 ranks", "512 ranks"),
        ((name, *(projected(name, ranks) for ranks in (8, 64, 512))) for name in counts),
    )
    queue = table(
        "Projection, not measured: a float32 queue of 100 million x 128, of which a rank holds",
        ("Queue", "8 ranks", "64 ranks", "512 ranks"),
        (
            (name, *(f"{10**8 * (4 * 128 + 8) / 2**30 / ranks**sharded:,.2f} GiB" for ranks in (8, 64, 512)))
            for sharded, name in enumerate(("whole", "sharded"))
        ),
    )
    return (
        f"{measured}\n\nThe counts are those of 2, 3 and 4 ranks, and do not depend on a queue's size. "
        "An all-reduce counts as the size of its result, though a ring moves about twice that."
        f"\n\n{projection}\n\nIt assumes "
        f"{HOP_SECONDS * 1e6:g} us for each collective, {MESSAGE_SECONDS * 1e6:g} us more for each other "
        f"rank, and {BYTES_PER_SECOND / 1e9:g} GB/s into each rank.\n\n{queue}"
    )
