"""Check and time the Triton and blockwise backends on a GPU, in bfloat16, beside their peers."""

import argparse
import importlib.util
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from pytorch_metric_learning import losses
from torch.nn.functional import normalize

import dml_dist

from . import contenders as c
from . import report
from .forms import COMPILED
from .measure import MIB, assert_agree, median_seconds

# bfloat16 peers round their logits, which at this temperature moves a gradient by a few per cent.
PEER_TOLERANCE, BACKEND_TOLERANCE = 0.1, 0.01


def our_towers(shape, backend):
    clip = dml_dist.TwoTowerLoss(losses.NTXentLoss(c.TEMPERATURE), backend=backend)
    return shape.stepper(lambda rows, _, keys: clip(rows, keys.detach().requires_grad_()), batches=2)


def inf_cl_towers(shape):
    from inf_cl import cal_flash_loss

    def loss(rows, _, keys):
        a, b = normalize(rows), normalize(keys.detach().requires_grad_())
        return sum(cal_flash_loss(x, y, scale=1 / c.TEMPERATURE).mean() for x, y in ((a, b), (b, a))) / 2

    return shape.stepper(loss, batches=2)


class Bench:
    def __init__(self, rehearsal):
        self.rehearsal = rehearsal
        self.wait = (lambda: None) if rehearsal else torch.cuda.synchronize

    def shape(self, anchors, references, width=128):
        shape = c.Shape(anchors, references, width=width, dtype=torch.bfloat16, device="cuda")
        if self.rehearsal:
            return replace(shape, anchors=8, references=64, width=16, device="cpu")
        return shape

    def seconds(self, step):
        median_seconds([step], 1 if self.rehearsal else 3, after=self.wait)
        return median_seconds([step], 1 if self.rehearsal else 11, after=self.wait)[0]

    def peak_mib(self, step):
        if self.rehearsal:
            return float("nan")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / MIB

    def peak_rate(self):
        square = self.shape(8192, 8192, 8192)
        matrix = square.draw(square.width, 0)[0]
        return 2 * square.width**3 / self.seconds(lambda: matrix @ matrix)

    def rows(self, name, shape, ours, peers, floor=None):
        """`peers` maps a name to a builder."""
        step, blockwise = ours(shape, backend="triton"), ours(shape, backend="blockwise")
        first = step()
        assert_agree(first, blockwise(), BACKEND_TOLERANCE)
        seconds = self.seconds(step)
        own = name, shape, f"{report.ms(seconds)}, {self.peak_mib(step):,.0f} MiB"
        other = self.seconds(blockwise)
        yield *own, f"blockwise, {report.ms(other)}", f"{other / seconds:.2f}x faster"
        for peer_name, build in peers.items():
            peer = build(shape)
            assert_agree(first, peer(), PEER_TOLERANCE)
            other = self.seconds(peer)
            ratio = other / seconds
            yield (
                *own,
                f"{peer_name}, {report.ms(other)}",
                f"{ratio:.2f}x faster",
            )
        if floor:
            ratio = seconds / floor
            yield (
                *own,
                f"two products at peak, {report.ms(floor)}",
                f"{ratio:.2f}x the time",
            )


def cases(bench):
    eager = c.hand_written_moco
    compiled = {} if bench.rehearsal else {"compiled": partial(eager, form=COMPILED)}
    yield from bench.rows("MoCoLoss", bench.shape(4096, 65536), c.our_moco, {"eager": eager} | compiled)
    huge = bench.shape(4096, 2**20)
    floor = 4 * huge.anchors * huge.references * huge.width / bench.peak_rate()
    yield from bench.rows("MoCoLoss", huge, c.our_moco, {}, floor)
    small = bench.shape(256, 65536)
    yield from bench.rows("MoCoLoss", small, c.our_moco, {"eager": eager})
    supcon = {"loss": losses.SupConLoss()}
    yield from bench.rows(
        "SupCon queue", small, partial(c.our_queue, **supcon), {"pml": partial(c.pml_queue, **supcon)}
    )
    inf_cl = {"Inf-CL": inf_cl_towers} if importlib.util.find_spec("inf_cl") and not bench.rehearsal else {}
    if not inf_cl:
        print("Inf-CL is left out; `pip install --no-deps inf-cl` adds it.")
    for rows in (32768, 131072):
        yield from bench.rows("TwoTowerLoss, width 512", bench.shape(rows, rows, 512), our_towers, inf_cl)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=report.DOCS)
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes on the CPU, with TRITON_INTERPRET=1"
    )
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("no CUDA device was found")
    header = "Case", "Anchors x references", "Triton", "Peer", "Ratio"
    results = report.table("Forward and backward", header, cases(Bench(args.rehearse)))
    if not args.rehearse:
        device = torch.cuda.get_device_name()
        report.write(args.out / "gpu.md", "GPU benchmarks", "python -m benchmarks.gpu", [results], device)


if __name__ == "__main__":
    main()
