"""Time and memory of a step in one process."""

from functools import partial

import torch
from matplotlib.figure import Figure
from pytorch_metric_learning import losses, miners
from torch import nn

import dml_dist

from . import contenders as c
from .contenders import Shape
from .measure import MEMORY_CAP, MIB, footprint, in_fresh_process, race, time_alone
from .report import ms, table

MOCO, QUEUE, SMALL = Shape(256, 65536), Shape(256, 16384), Shape(64, 4096)
OVER_CAP = f"over {MEMORY_CAP // 1024 // MIB} GiB"
FUSED = [
    *(
        (kind(), QUEUE)
        for kind in (losses.ContrastiveLoss, losses.SupConLoss, losses.MultiSimilarityLoss, losses.CircleLoss)
    ),
    *((kind(), SMALL) for kind in (losses.NTXentLoss, losses.TripletMarginLoss)),
]


def _name(*modules):
    return " + ".join(type(module).__name__.removesuffix("Loss") for module in modules if module is not None)


def speed(matching=""):
    def against_pml(loss, shape, miner=None):
        builders = (partial(build, shape, loss, miner) for build in (c.our_queue, c.pml_queue))
        return _name(loss, miner), shape, *builders

    cases = [
        *(against_pml(*case) for case in FUSED),
        against_pml(losses.ContrastiveLoss(), QUEUE, miners.PairMarginMiner(1.3, 1.3)),
        against_pml(losses.TripletMarginLoss(0.2), SMALL, miners.TripletMarginMiner(0.2, "semihard")),
    ]
    for classes in (2, 10):
        for loss, shape in FUSED:
            size = (256, 16384) if shape is QUEUE else (16, 1024)  # pml's cost is cubic in the other two
            cases.append(against_pml(loss, Shape(*size, classes)))

    def rows():
        for name, shape, ours, peer in cases:
            if matching in f"{name}, {shape}":
                mine, theirs, floor = in_fresh_process(race, ours, peer, [partial(c.matmul_floor, shape)], 5)
                yield name, shape, ms(mine), ms(floor), ms(theirs), f"{theirs / mine:.2f}x"

    header = "Case", "Anchors x queue", "Ours", "Matmul floor", "pml", "pml's time over ours"
    return table("Beside pml, with a queue", header, rows())


def memory():
    huge, batch = Shape(256, 2**20), Shape(16384, 16384)
    recipes = [
        (losses.TripletMarginLoss(), None, MOCO),
        (losses.TripletMarginLoss(), None, Shape(256, 65536, 2)),
        (losses.NTXentLoss(), None, Shape(256, 65536, 2)),
        (losses.MultiSimilarityLoss(), miners.MultiSimilarityMiner(), Shape(256, 262144)),
        (losses.ContrastiveLoss(), miners.PairMarginMiner(), Shape(256, 262144)),
        (losses.TripletMarginLoss(), miners.BatchHardMiner(), Shape(256, 262144)),
        (losses.GeneralizedLiftedStructureLoss(), None, MOCO),
    ]
    cases = [
        ("MoCoLoss", huge, partial(c.our_moco, huge), partial(c.hand_written_moco, huge)),
        (
            "NTXent + enqueue_mask",
            huge,
            partial(c.our_masked_moco, huge),
            partial(c.hand_written_moco, huge, True),
        ),
        (
            "NTXent, in-batch",
            batch,
            partial(c.our_batch, batch, losses.NTXentLoss()),
            partial(_pml_batch, batch),
        ),
    ]
    for loss, miner, shape in recipes:
        cases.append(
            (_name(loss, miner), shape, *(partial(b, shape, loss, miner) for b in (c.our_queue, c.pml_queue)))
        )

    def rows():
        for name, shape, *builders in cases:
            (seconds, peak), peer = (in_fresh_process(footprint, build) for build in builders)
            theirs = OVER_CAP if peer is None else f"{peer[1]:,.0f} MiB, {ms(peer[0])}"
            yield name, shape, f"{peak:.0f} MiB, {ms(seconds)}", theirs

    return table(
        "Peak memory above the inputs and the queue",
        ("Case", "Anchors x references", "Ours", "Peer"),
        rows(),
    )


def _pml_batch(shape):
    return shape.stepper(lambda rows, labels, _: losses.NTXentLoss()(rows, labels), batches=2)


def scaling(plot):
    supcon = losses.SupConLoss()
    lines = {
        "MoCoLoss": c.our_moco,
        "hand-written MoCo": c.hand_written_moco,
        "SupCon queue": partial(c.our_queue, loss=supcon),
        "pml's SupCon queue": partial(c.pml_queue, loss=supcon),
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2)
    for number, (label, build) in enumerate(lines.items()):
        points = {
            size: in_fresh_process(footprint, partial(build, Shape(256, size)))
            for size in (4**n for n in range(6, 11))
        }
        points = {size: point for size, point in points.items() if point is not None}
        style = {
            "label": label,
            "color": f"C{number // 2}",
            "linestyle": "--" if number % 2 else "-",
            "marker": "o",
        }
        time_axes.loglog(list(points), [1000 * seconds for seconds, _ in points.values()], **style)
        memory_axes.loglog(list(points), [max(peak, 1) for _, peak in points.values()], **style)
    time_axes.set(xlabel="queue rows", ylabel="ms a step", title="Time, 256 anchors")
    memory_axes.set(xlabel="queue rows", ylabel="MiB above inputs and queue", title="Peak memory")
    time_axes.legend()
    figure.savefig(plot, dpi=90)

    def rows():
        for label in ("MoCoLoss", "SupCon queue"):
            builders = [partial(lines[label], Shape(256, size)) for size in (65536, 655360)]
            small, large = in_fresh_process(time_alone, builders, 5)
            yield (
                label,
                ms(small),
                ms(large),
                f"{large / small:.1f}x",
            )

    text = table("Ten times the queue", ("Case", "65,536 rows", "655,360 rows", "Ratio"), rows())
    return f"{text}\n\n![Time and memory against queue size]({plot.name})"


def _encoder_step(chunk_size):
    torch.manual_seed(0)
    blocks = [layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.LayerNorm(512), nn.GELU())]
    encoder, rows, labels = (
        nn.Sequential(*blocks, nn.Linear(512, 128)),
        torch.randn(4096, 512),
        torch.arange(4096) // 4,
    )
    wrapper = dml_dist.DistributedLossWrapper(losses.SupConLoss())

    def step():
        encoder.zero_grad()
        if chunk_size:
            value = dml_dist.cached_backward(
                lambda x: wrapper(x, labels), encoder, rows, chunk_size=chunk_size
            )
        else:
            value = wrapper(encoder(rows), labels)
            value.backward()
        return value.detach(), encoder[0].weight.grad

    return step


def gradient_caching():
    builders = partial(_encoder_step, 256), partial(_encoder_step, None)
    cached, plain = in_fresh_process(race, *builders, [], 7)
    peaks = [f"{in_fresh_process(footprint, build)[1]:.0f} MiB" for build in builders]
    row = (
        f"{ms(cached)}, {peaks[0]}",
        f"{ms(plain)}, {peaks[1]}",
        f"{cached / plain:.2f}x",
    )
    title = "cached_backward: 4,096 rows in chunks of 256, an 8-layer MLP of width 512"
    return table(title, ("Cached", "One large batch", "Time ratio"), [row])
