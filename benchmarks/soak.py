"""A long seeded run on 4 ranks with random shards, empty ranks, wrap-around and bad batches."""

import argparse
import os
import random
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses

import dml_dist

from . import report
from .measure import on_ranks, resident_mib

RANKS, WIDTH, MEMORY_SIZE = 4, 16, 61
FAULTS = ("non-finite row", "width", "dtype", "label count", "too many rows")
ALLOWED_GROWTH_MIB = 8


def _spoiled(fault, rows, labels):
    return {
        "non-finite row": (torch.cat([rows, rows.new_full((1, WIDTH), torch.nan)]), [*labels, 0]),
        "width": (rows[:, 1:], labels),
        "dtype": (rows.float(), labels),
        "label count": (rows, [*labels, 0]),
        "too many rows": (rows.new_ones(MEMORY_SIZE + 1, WIDTH), [0] * (MEMORY_SIZE + 1)),
    }[fault]


def _is_refused(queue, fault, rows, labels):
    try:
        return bool(queue(rows, labels).isnan()) and fault == "non-finite row"
    except (dml_dist.errors.InputError, dml_dist.errors.RankMismatchError):
        return fault != "non-finite row"


def _same_step(ours, oracle, rows, labels, counts):
    rank = dist.get_rank()
    whole, own = rows.clone().requires_grad_(), rows.split(counts)[rank].clone().requires_grad_()
    actual, expected = ours(own, labels.split(counts)[rank]), oracle(whole, labels)
    (actual + expected).backward()
    wanted = expected.detach(), RANKS * whole.grad.split(counts)[rank]
    torch.testing.assert_close((actual.detach(), own.grad), wanted, rtol=1e-9, atol=1e-9)


def _soak(steps):
    rank, script, events, samples = dist.get_rank(), random.Random(0), Counter(), []
    torch.manual_seed(0)
    queue = dml_dist.CrossBatchMemory(losses.SupConLoss(), WIDTH, MEMORY_SIZE).double()
    oracle = losses.CrossBatchMemory(losses.SupConLoss(), WIDTH, MEMORY_SIZE).double()
    for step in range(1, steps + 1):
        counts = [0] * RANKS
        while sum(counts) < 2:  # pml's queue compares a single row with itself
            counts = [script.choice((0, 1, script.randint(2, 12))) for _ in range(RANKS)]
        rows, labels = torch.randn(sum(counts), WIDTH, dtype=torch.float64), torch.randint(6, (sum(counts),))
        if script.random() < 0.05:
            fault, culprit = script.choice(FAULTS), script.randrange(RANKS)
            own = rows.split(counts)[rank], labels.split(counts)[rank].tolist()
            if not _is_refused(queue, fault, *(_spoiled(fault, *own) if rank == culprit else own)):
                raise AssertionError(f"step {step}: a bad batch ({fault}) was not refused")
            events["bad batches"] += 1
        else:
            events["wrap-arounds"] += oracle.queue_idx + sum(counts) >= MEMORY_SIZE
            events["steps with an empty rank"] += 0 in counts
            _same_step(queue, oracle, rows, labels, counts)
        if step % 5 == 0:
            loss = losses.NTXentLoss()
            _same_step(dml_dist.DistributedLossWrapper(loss, True), loss, rows, labels, counts)
            dml_dist.MoCoLoss(WIDTH, 4096).enqueue(rows[:2])
            events["modules made and dropped"] += 2
        for name in ("embedding_memory", "label_memory", "queue_idx", "has_been_filled"):
            torch.testing.assert_close(getattr(queue, name), getattr(oracle, name), rtol=0, atol=0)
        if step % (steps // 5) == 0:
            samples.append(
                (step, resident_mib(), *(len(os.listdir(f"/proc/self/{d}")) for d in ("task", "fd")))
            )
            dist.barrier()  # a rank that finished would close sockets that the others are still counting
    return events, samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--out", type=Path, default=report.DOCS)
    args = parser.parse_args()
    results = on_ranks(RANKS, _soak, args.steps)
    rows = [
        (samples[0][0], *(f"{max(column):.0f}" for column in list(zip(*samples, strict=True))[1:]))
        for samples in zip(*(samples for _, samples in results), strict=True)
    ]
    usage = report.table(
        "Largest use on any rank", ("After step", "Resident MiB", "Threads", "File descriptors"), rows
    )
    for _, (first, *_, last) in results:
        if last[1] - first[1] > ALLOWED_GROWTH_MIB or last[2:] != first[2:]:
            raise SystemExit(f"resource use grew from {first} to {last}")
    summary = (
        f"{args.steps:,} steps on {RANKS} ranks. After each, every rank's queue was bit-identical to "
        "pml's on the global batch, and each good step's value and gradients agreed to 1e-9. The run had "
        + ", ".join(f"{count:,} {event}" for event, count in sorted(results[0][0].items()))
        + "."
    )
    report.write(args.out / "soak.md", "Soak", "python -m benchmarks.soak", [summary, usage])


if __name__ == "__main__":
    main()
