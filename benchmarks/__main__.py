"""Run every CPU case beside its peer, and write a table and plots."""

import argparse
from pathlib import Path

from . import across_ranks, batches, one_process, report

METHOD = """\
Forward and backward in float32, one thread a process. Before a case is timed, its value and gradient must
agree with the peer's; the contenders then take turns, and the median is shown. Hand-written peers
here run eagerly; [another page](best_peer.md) has their fastest forms. Queues are
full and of width 128, with labels from a quarter as many classes as they have rows unless a row says
otherwise; their matmul floor is the step's two matrix products alone. Memory is the growth of the
resident set's high-water mark in a fresh process."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=report.DOCS, help="the folder to write to")
    sections = {
        "batches": lambda: batches.speed(args.matching),
        "bfloat16": batches.bfloat16,
        "queues": lambda: one_process.speed(args.matching),
        "memory": one_process.memory,
        "large": batches.memory,
        "scaling": lambda: one_process.scaling(args.out / "scaling.png"),
        "ranks": across_ranks.speed,
        "enqueue": across_ranks.queue,
        "caching": one_process.gradient_caching,
    }
    parser.add_argument("--only", choices=sections, help="print one section instead of writing the report")
    parser.add_argument(
        "--matching", default="", help="with --only batches or queues: a part of a case's name"
    )
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.only:
        sections[args.only]()
    else:
        results = [section() for section in sections.values()]
        report.write(args.out / "cpu.md", "CPU benchmarks", "python -m benchmarks", [METHOD, *results])


if __name__ == "__main__":
    main()
