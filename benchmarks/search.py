"""`search` beside faiss's flat index, and the time and memory of the metrics."""

import os
import time
from functools import partial

import faiss
import torch
import torch.distributed as dist
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from torch.nn.functional import normalize

import dml_dist

from . import report
from .measure import MIB, best_speed_up, median_seconds, on_ranks, peak_mib_of
from .report import ms, table

QUERIES, REFERENCES, WIDTH = 2000, 400_000, 128
METHOD = f"""\
{QUERIES:,} queries of width {WIDTH} in float32, with queries and references shared evenly, and one thread
a process. The peer is `IndexFlatIP` in one process. Its filling, with normalised rows, is timed apart; ours
normalises as it goes. The scores must agree before the two take turns, and the median is
shown. Memory is the growth of the resident set's high-water mark in a fresh process, less the results."""


def own_rows(count, seed):
    generator = torch.Generator().manual_seed(seed + 10 * dist.get_rank())
    return torch.randn(count // dist.get_world_size(), WIDTH, generator=generator)


def _seconds(k):
    """Ours; then the peer's filling and its search, which the first rank runs while the others wait."""
    faiss.omp_set_num_threads(1)
    queries, references = own_rows(QUERIES, 0), own_rows(REFERENCES, 1)
    all_queries, all_references = (
        normalize(dml_dist.all_gather(queries)).numpy(),
        dml_dist.all_gather(references),
    )
    index = faiss.IndexFlatIP(WIDTH)

    def fill():
        index.reset()
        index.add(normalize(all_references).numpy())

    fill()
    ours = partial(dml_dist.search, queries, references, k)
    expected = torch.from_numpy(index.search(all_queries[:50], k)[0])
    torch.testing.assert_close(dml_dist.all_gather(ours()[0])[:50], expected)
    peer = [fill, partial(index.search, all_queries, k)] if dist.get_rank() == 0 else [lambda: None] * 2
    return median_seconds([ours, *peer], 3, before=dist.barrier)


def _peak(evaluates, size, k):
    faiss.omp_set_num_threads(1)
    queries, references = own_rows(QUERIES, 0), own_rows(size, 1)
    labels, ref_labels = (torch.arange(len(rows)) % (size // 20) for rows in (queries, references))

    def call(count):
        if evaluates:
            return dml_dist.evaluate_retrieval(queries, labels, references[:count], ref_labels[:count], k=k)
        return dml_dist.search(queries, references[:count], k)

    call(200)  # connects, and loads the code
    return peak_mib_of(lambda: call(size)) - (0 if evaluates else 12 * len(queries) * k / MIB)


def speed():
    def rows():
        for k in (10, 100):
            (one, fill, peer), (two, _, peer_again) = (on_ranks(ranks, _seconds, k)[0] for ranks in (1, 2))
            ratios = peer / one, (fill + peer) / one, (peer_again / two) / (peer / one)
            yield k, ms(peer), ms(fill), ms(one), ms(two), *(f"{ratio:.2f}x" for ratio in ratios)

    header = "k", "faiss's search", "Its filling", "One rank", "Two ranks"
    header += "faiss's search over one rank", "With its filling", "Two ranks' speed-up, each beside faiss"
    return f"{table(f'Speed on {REFERENCES:,} references', header, rows())}\n\n{best_speed_up()}"


def memory():
    def rows():
        for ranks, size in ((1, REFERENCES), (2, REFERENCES), (4, REFERENCES), (2, 10 * REFERENCES)):
            peaks = (max(on_ranks(ranks, _peak, evaluates, size, 100)) for evaluates in (False, True))
            yield ranks, f"{size:,}", *(f"{peak:.0f} MiB" for peak in peaks)

    header = "Ranks", "References", "`search`", "`evaluate_retrieval`, with everybody's labels"
    return table("A rank's peak above its references, at k=100", header, rows())


def _large_classes():
    faiss.omp_set_num_threads(1)
    labels = torch.arange(12000) % 6
    rows = normalize(0.3 * own_rows(6, 0)[labels, :100] + own_rows(12000, 1)[:, :100])
    names = "precision_at_1", "r_precision", "mean_average_precision_at_r"
    calculator, results = AccuracyCalculator(names, k="max_bin_count"), []
    steps = [
        lambda function=function: results.append(function(rows, labels))
        for function in (dml_dist.evaluate_retrieval, calculator.get_accuracy)
    ]
    peaks = [peak_mib_of(step) for step in steps]
    torch.testing.assert_close({name: results[0][name] for name in names}, results[1], rtol=1e-4, atol=0)
    return median_seconds(steps, 3), peaks


def large_classes():
    (ours, theirs), peaks = on_ranks(1, _large_classes)[0]
    header = "Ours", "pml's `AccuracyCalculator`", "pml's time over ours", "Our peak", "pml's peak"
    row = ms(ours), ms(theirs), f"{theirs / ours:.2f}x", *(f"{peak:,.0f} MiB" for peak in peaks)
    return table("`evaluate_retrieval` of 12,000 x 100 in 6 classes, on one rank", header, [row])


def _verification(far):
    rows = own_rows(30000, 0)
    labels, start = dml_dist.global_arange(len(rows)) // 10, time.perf_counter()
    peak = peak_mib_of(lambda: dml_dist.evaluate_verification(rows, labels, far=far))
    return time.perf_counter() - start, peak


def verification():
    def rows():
        for ranks, far in ((1, (1e-3, 1e-4, 1e-5)), (2, (1e-3, 1e-4, 1e-5)), (2, (0.5,))):
            seconds, peak = map(max, zip(*on_ranks(ranks, _verification, far), strict=True))
            yield ranks, ", ".join(f"{rate:g}" for rate in far), f"{seconds:.1f} s", f"{peak:.0f} MiB"

    header = "Ranks", "`far`", "Time of one run", "A rank's peak"
    return table("`evaluate_verification` of 30,000 rows, or 450 million pairs", header, rows())


if __name__ == "__main__":
    kernels = os.environ.get("OPENBLAS_CORETYPE")
    command = f"OPENBLAS_CORETYPE={kernels} " * bool(kernels) + "python -m benchmarks.search"
    report.write(
        report.DOCS / "search.md",
        "Search and metrics",
        command,
        [METHOD, speed(), memory(), large_classes(), verification()],
    )
