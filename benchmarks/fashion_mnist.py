"""Train the same encoder on the same Fashion-MNIST batches, with different ways of sharing the loss."""

import argparse
import gzip
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from pytorch_metric_learning.losses import SupConLoss
from pytorch_metric_learning.utils import distributed as pml_distributed
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dml_dist

from . import report
from .measure import on_ranks

BATCH_SIZE, EVERY = 64, 10
WRAPPERS = {
    "plain": lambda loss: loss,
    "ours": lambda loss: dml_dist.DistributedLossWrapper(loss, efficient=True),
    "pml": lambda loss: pml_distributed.DistributedLossWrapper(loss, efficient=True),
}
RUNS = {
    "one process": ("plain", 1),
    "dml_dist, 2 ranks": ("ours", 2),
    "dml_dist, 4 ranks": ("ours", 4),
    "pml efficient=True, 4 ranks": ("pml", 4),
    "no gathering, 4 ranks": ("plain", 4),
}
METHOD = """\
An MLP (784, 256, 64) trained with SupCon and Adam for {steps:,} steps, on global batches of {batch} images.
For each of {seeds} seeds, all the runs start from the same weights and see the same batches. The loss shown
is that of the global batch, whatever a run optimises. MAP@R is over the 10,000 test images. Four ranks share
the machine's cores, so the times show overhead and not scaling. The data is Fashion-MNIST, by Zalando
Research."""


def _read(folder, split):
    def array(name, header):
        return torch.tensor(
            np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
        )

    return array(f"{split}-images-idx3-ubyte.gz", 16).view(-1, 784), array(
        f"{split}-labels-idx1-ubyte.gz", 8
    ).long()


def _train(wrapper, folder, steps, seed):
    def share(rows):
        return rows.tensor_split(dist.get_world_size())[dist.get_rank()]

    images, labels = _read(folder, "train")
    torch.manual_seed(seed)
    encoder = DistributedDataParallel(nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 64)))
    loss_fn, optimizer = WRAPPERS[wrapper](SupConLoss()), torch.optim.Adam(encoder.parameters(), lr=1e-3)
    curve, start = [], time.perf_counter()
    for step in range(steps):
        batch = torch.randint(len(labels), (BATCH_SIZE,))
        if step % EVERY == 0:
            with torch.no_grad():
                curve.append(SupConLoss()(encoder.module(images[batch] / 255), labels[batch]).item())
        optimizer.zero_grad()
        loss_fn(encoder(images[share(batch)] / 255), labels[share(batch)]).backward()
        optimizer.step()
    seconds = (time.perf_counter() - start) / steps
    images, labels = map(share, _read(folder, "t10k"))
    with torch.no_grad():
        metrics = dml_dist.evaluate_retrieval(encoder.module(images / 255), labels)
    return curve, metrics["mean_average_precision_at_r"], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    debian = Path("/usr/share/datasets/fashion-mnist")
    parser.add_argument("--data", type=Path, default=debian, help="the folder of the four .gz files")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=report.DOCS)
    args = parser.parse_args()
    if not (args.data / "train-images-idx3-ubyte.gz").exists():
        parser.error(
            f"{args.data} has no Fashion-MNIST: install Debian's dataset-fashion-mnist, or pass --data"
        )

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()

    def rows():
        for number, (name, (wrapper, size)) in enumerate(RUNS.items()):
            runs = [
                on_ranks(size, _train, wrapper, args.data, args.steps, seed)[0] for seed in range(args.seeds)
            ]
            curves, scores, seconds = zip(*runs, strict=True)
            curve = np.convolve(np.mean(curves, axis=0), np.ones(5) / 5, "valid")
            axes.plot(
                EVERY * (2 + np.arange(len(curve))), curve, label=name, linewidth=max(4 - 1.5 * number, 1)
            )
            each = ", ".join(f"{score:.3f}" for score in scores)
            yield (
                name,
                f"{curve[-1]:.3f}",
                f"{statistics.mean(scores):.3f}",
                each,
                report.ms(statistics.median(seconds)),
            )

    results = report.table(
        "Results", ("Run", "Final loss", "Mean MAP@R", "MAP@R by seed", "Time a step"), rows()
    )
    axes.set(xlabel="step", ylabel="SupCon loss of the global batch (smoothed)")
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "fashion_mnist.png", dpi=90)
    sections = [
        METHOD.format(steps=args.steps, batch=BATCH_SIZE, seeds=args.seeds),
        results,
        "![Loss curves](fashion_mnist.png)",
    ]
    report.write(
        args.out / "fashion_mnist.md",
        "Training on Fashion-MNIST",
        "python -m benchmarks.fashion_mnist",
        sections,
    )


if __name__ == "__main__":
    main()
