"""pml's chunked losses and fused heads beside pml's own code, on one rank and on two."""

import argparse
from functools import partial

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses
from pytorch_metric_learning.utils import distributed as pml_distributed

import dml_dist

from . import report
from .measure import assert_agree, best_speed_up, footprint, in_fresh_process, median_seconds, on_ranks
from .report import ms

WIDTH = 128
LARGE_BATCH = 4096
METHOD = f"""\
Forward and backward in float32, on one thread a process, with rows of width {WIDTH} and four rows a class.
The rows are those of the global batch. Ours is `DistributedLossWrapper(loss, efficient=True)`. On one rank
the peer is the plain loss, and on two it is pml's wrapper with `efficient=False`, its exact mode. Values and
gradients must agree; the two then take turns, and the median is shown. A peak is the growth of the resident
set in a fresh process on one rank, gradients included."""

PAIR_LOSSES = (
    (losses.PNPLoss, 320),
    (losses.HistogramLoss, 448),
    (losses.ThresholdConsistentMarginLoss, 640),
    (losses.LiftedStructureLoss, 256),
    (losses.FastAPLoss, 1024),
    (losses.NCALoss, 1024),
    (losses.NCALoss, 2048),
    (losses.NCALoss, 4096),
    (partial(losses.RankedListLoss, 0.4, 1.0), 1024),
    (losses.IntraPairVarianceLoss, 1024),
    (losses.IntraPairVarianceLoss, 2048),
    (losses.IntraPairVarianceLoss, 4096),
)
HEADS = (
    (partial(losses.ProxyAnchorLoss, 11_000, WIDTH), 384),
    (partial(losses.ArcFaceLoss, 30_000, WIDTH), 256),
    (partial(losses.CosFaceLoss, 30_000, WIDTH), 256),
    (partial(losses.NormalizedSoftmaxLoss, 30_000, WIDTH), 256),
    (partial(losses.SubCenterArcFaceLoss, num_classes=30_000, embedding_size=WIDTH), 256),
)


def build_step(make_loss, rows, ours):
    torch.manual_seed(0)
    loss, scale = make_loss(), 1
    rank, size = dist.get_rank(), dist.get_world_size()
    embeddings, labels = (
        part.chunk(size)[rank] for part in (torch.randn(rows, WIDTH), torch.arange(rows) // 4)
    )
    if ours:
        loss = dml_dist.DistributedLossWrapper(loss, efficient=True)
    elif size > 1:
        loss, scale = pml_distributed.DistributedLossWrapper(loss), size

    def step():
        loss.zero_grad()
        leaf = embeddings.detach().requires_grad_()
        value = loss(leaf, labels)
        value.backward()
        return value.detach() / scale, leaf.grad

    return step


def race(make_loss, rows):
    steps = [build_step(make_loss, rows, ours) for ours in (True, False)]
    assert_agree(*(step() for step in steps))
    seconds = torch.tensor(sum(median_seconds(steps, 1)))
    dist.broadcast(seconds, 0)
    return median_seconds(steps, max(3, min(31, int(5 / seconds))), before=dist.barrier)


def peak(make_loss, rows, ours):
    measured = in_fresh_process(footprint, partial(build_step, make_loss, rows, ours))
    return "over 12 GiB" if measured is None else f"{measured[1]:,.0f} MiB"


def row(make_loss, rows):
    loss = make_loss()
    weights = getattr(loss, "W", None)
    classes = getattr(loss, "num_classes", None if weights is None else weights.shape[1])
    cells = [f"{type(loss).__name__}, {rows:,} rows" + (f", {classes:,} classes" if classes else "")]
    for ranks in (1, 2):
        ours, theirs = on_ranks(ranks, race, make_loss, rows)[0]
        cells += ms(ours), f"{theirs / ours:.{0 if theirs > 10 * ours else 2}f}x"
    return (
        *cells,
        peak(make_loss, rows, True),
        peak(make_loss, rows, False),
        peak(make_loss, LARGE_BATCH, True),
    )


def section(title, cases, matching):
    header = "Case", "Ours, 1 rank", "pml's time over ours", "Ours, 2 ranks", "pml's time over ours"
    header += "Our peak", "pml's", f"Ours at {LARGE_BATCH:,} rows"
    rows = (row(*case) for case in cases if matching in type(case[0]()).__name__)
    return report.table(title, header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matching", default="", help="print only the losses with this in their name")
    matching = parser.parse_args().matching
    sections = [section("Pair losses", PAIR_LOSSES, matching), section("Class weights", HEADS, matching)]
    if not matching:
        title, command = "Ranking losses and class weights beside pml", "python -m benchmarks.pml_losses"
        report.write(report.DOCS / "pml_losses.md", title, command, [METHOD, *sections, best_speed_up()])
