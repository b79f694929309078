"""Run every CPU case beside its peer, and write a table and plots."""

import argparse
from pathlib import Path

from . import across_ranks, one_process, report

METHOD = """\
Forward and backward in float32 at width 128, one thread a process, on a full queue. Labels are drawn from a
quarter as many classes as there are references, unless a row says otherwise. Before a speed case is timed,
its value and gradient must agree with the peer's; the contenders then take turns, and the median is shown.
The matmul floor is the step's two matrix products alone. Memory is the growth of the resident set's
high-water mark in a fresh process. The peers are a hand-written matmul with cross_entropy for MoCo, and pml
for the rest."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=report.DOCS, help="the folder to write to")
    sections = {
        "speed": one_process.speed,
        "memory": one_process.memory,
        "scaling": lambda: one_process.scaling(args.out / "scaling.png"),
        "ranks": across_ranks.speed,
        "caching": one_process.gradient_caching,
        "traffic": across_ranks.traffic,
    }
    parser.add_argument("--only", choices=sections, help="print one section instead of writing the report")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.only:
        sections[args.only]()
    else:
        results = [section() for section in sections.values()]
        report.write(args.out / "cpu.md", "CPU benchmarks", "python -m benchmarks", [METHOD, *results])


if __name__ == "__main__":
    main()
