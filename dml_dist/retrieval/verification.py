"""The true accept rate at given false accept rates (TAR at FAR), over all pairs of every rank's rows.

Each threshold is an order statistic of the impostor scores, which are too many to hold. So it is found by
radix selection: one pass over the pairs counts the scores by the first 16 bits of their sort keys, which
gives those bits of the threshold. The next pass counts only the scores with these bits by their next 16, and
so on.
"""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from tqdm import tqdm

from ..base.checks import LabelsLike
from ..base.ids import Ids
from ..base.tensors import without_autocast
from ..comm.communicator import Communicator
from ..comm.connections import CPU
from ..comm.handshake import handshake
from ..errors import InputError
from .corpus import QueryBlock, Rows, no_keys
from .exact_scores import Metric, key_bits, read_metric, score_of_key, sort_keys
from .overlap import check_overlap
from .search import plan_rounds, progress_bar
from .sets import GlobalSet, class_numbers, gather_sets, read_sets

DIGIT_BITS = 16
DIGITS = 2**DIGIT_BITS
IMPOSTOR, GENUINE = 0, 1


@torch.compiler.disable
@torch.no_grad()
def evaluate_verification(
    embeddings: Rows,
    labels: LabelsLike,
    ref_emb: Rows | None = None,
    ref_labels: LabelsLike | None = None,
    *,
    ids: Ids | None = None,
    ref_ids: Ids | None = None,
    far: float | Sequence[float] = (1e-3, 1e-4, 1e-5),
    normalize: bool = True,
    progress: bool = False,
    group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> dict[str, float]:
    """Scores every unordered pair of all ranks' rows, exactly. All ranks get the same dict.

    A pair is genuine if its labels are equal, and an impostor pair otherwise. With N impostor pairs, for each
    x of `far`, `threshold_at_far_<x>` is the highest impostor score after floor(x * N) others, and
    `tar_at_far_<x>` is the share of genuine pairs that score above it. A value that needs a kind of pair of
    which there is none is NaN, with a warning. A FAR below 1 / N gives a warning too, and the values of FAR
    0.

    Args:
        embeddings, labels: this rank's rows, (rows, width) and (rows,).
        ref_emb, ref_labels: this rank's references. If given, every row is paired with every reference.
        ids, ref_ids: as in `evaluate_retrieval`: repeated rows count once.
        far: false accept rates from 0 to 1.
        normalize: scores are cosines, or else dot products.
        progress: show a bar on the first rank.

    Collectives: two handshakes, and up to four small gathers for each side. Then two passes, or three for
    float64, each with one all-reduce, and a gather and a handshake for each round of up to 4,096 rows.
    """
    with Communicator("evaluate_verification", group, timeout, embeddings) as comm, torch.device("cpu"):
        comm.wait_for_device()
        with handshake(comm) as header:
            rates = _read_rates(far)
            header.must_match |= {"far": rates, "normalize": bool(normalize)}
            sets = read_sets(header, (embeddings, labels, ids, None), (ref_emb, ref_labels, ref_ids, None))
            metric = read_metric("dot", normalize, sets[0].rows, sets[-1].rows)
        queries, references = gather_sets(comm, header, sets)
        check_overlap(comm, queries, references, "To pair one set with itself, pass no ref_emb.")
        passes = key_bits(metric.dtype) // DIGIT_BITS
        with progress_bar(comm, passes * queries.size, progress) as bar:
            pairs = _ScoredPairs(comm, queries, references, metric, bar)
            histogram = pairs.count_first_digits()
            impostors, genuine = histogram.sum(1).tolist()
            thresholds = {rate: _Threshold(math.floor(Fraction(repr(rate)) * impostors)) for rate in rates}
            searched = [each for each in thresholds.values() if each.impostors_above < impostors]
            for threshold in searched:
                threshold.add_digit(histogram)
            for known_digits in range(1, passes):
                histograms = pairs.count_next_digits({each.prefix for each in searched}, known_digits)
                for threshold in searched:
                    threshold.add_digit(histograms[threshold.prefix])

    _warn_of_missing_pairs(rates, impostors, genuine)
    results = {}
    for rate, threshold in thresholds.items():
        score, accepted = (-math.inf, genuine) if impostors else (math.nan, math.nan)
        if threshold in searched:
            score = score_of_key(threshold.prefix - 2 ** (key_bits(metric.dtype) - 1), metric.dtype)
            accepted = threshold.genuine_above
        results[f"tar_at_far_{rate:g}"] = accepted / genuine if genuine else math.nan
        results[f"threshold_at_far_{rate:g}"] = score
    return results


@dataclass(eq=False)
class _Threshold:
    """The search for one threshold. Digits are those of the sort key, shifted so that it is not negative."""

    impostors_above: int  # how many of the impostor pairs that start with `prefix` come before it
    prefix: int = 0  # the digits found so far
    genuine_above: int = 0  # the genuine pairs that are known to score higher

    def add_digit(self, histogram: Tensor) -> None:
        """`histogram` is (2, DIGITS): the pairs that start with `prefix`, by their kind and next digit."""
        at_or_above = histogram[IMPOSTOR].flip(0).cumsum(0)
        digit = DIGITS - 1 - int(torch.searchsorted(at_or_above, self.impostors_above, right=True))
        self.impostors_above -= int(histogram[IMPOSTOR, digit + 1 :].sum())
        self.genuine_above += int(histogram[GENUINE, digit + 1 :].sum())
        self.prefix = self.prefix * DIGITS + digit


class _ScoredPairs:
    """Each rank scores all the queries against its own references."""

    def __init__(
        self, comm: Communicator, queries: GlobalSet, references: GlobalSet, metric: Metric, bar: tqdm
    ) -> None:
        self.comm = comm
        self.queries = queries
        self.is_one_set = queries is references
        self.bar = bar
        self.bits = key_bits(metric.dtype)
        self.corpus = references.corpus(no_keys(references.size, CPU), metric)
        classes = class_numbers(queries, references).to(references.rows.device, torch.int32)
        self.classes, self.ref_classes = classes[: queries.size], classes[queries.size :][references.local]

    def count_first_digits(self) -> Tensor:
        """(2, DIGITS): the number of pairs of each kind with each first digit."""

        def add(counts: Tensor, keys: Tensor, kinds: Tensor) -> None:
            digits = keys.bitwise_right_shift_(self.bits - DIGIT_BITS).add_(DIGITS // 2)
            bins = digits.add_(kinds, alpha=DIGITS).flatten()
            counts += bins.bincount(minlength=counts.numel()).view_as(counts)

        return self._count(1, add)[0]

    def count_next_digits(self, prefixes: Collection[int], known_digits: int) -> dict[int, Tensor]:
        """The same for the next digit of the pairs that start with each of `prefixes`."""
        ordered, shift = sorted(prefixes), self.bits - DIGIT_BITS * known_digits
        offset = 2 ** (DIGIT_BITS * known_digits - 1)

        def add(counts: Tensor, keys: Tensor, kinds: Tensor) -> None:
            starts = keys >> shift
            for prefix, histogram in zip(ordered, counts, strict=True):
                chosen = torch.where(starts == prefix - offset)
                digits = (keys[chosen] >> (shift - DIGIT_BITS)) & (DIGITS - 1)
                histogram.index_put_(
                    (kinds[chosen].long(), digits.long()), counts.new_ones(()), accumulate=True
                )

        return dict(zip(ordered, self._count(len(ordered), add), strict=True))

    def _count(self, histograms: int, add: Callable[[Tensor, Tensor, Tensor], None]) -> Tensor:
        """One pass. `add(counts, keys, kinds)` counts a tile, in which kinds above GENUINE are no pairs."""
        comm, device = self.comm, self.corpus.rows.device
        counts = torch.zeros(histograms, 4, DIGITS, dtype=torch.int64, device=device)
        firsts = [0, *accumulate(self.queries.counts)]
        for each in plan_rounds(comm, self.queries.counts, depth=min(histograms, 1)):
            rows = self.queries.take(each.local)
            gathered = each.gather(QueryBlock(rows, no_keys(len(rows), device)), self.corpus)
            spans = zip(firsts, each.counts, strict=False)
            indices = torch.cat([torch.arange(count) + first + each.local.start for first, count in spans])
            with handshake(comm, "(scoring)"), without_autocast(device):
                for keys, kinds in self._tiles(gathered, indices):
                    add(counts, keys, kinds)
            self.bar.update(len(indices))
        counts = counts[:, : GENUINE + 1].cpu().contiguous()
        return counts if comm.size == 1 or histograms == 0 else comm.all_reduce(counts)

    def _tiles(self, queries: QueryBlock, indices: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The sort keys and kinds of the pairs of `queries`, whose global `indices` are given.

        In one set, row i is paired with the half of the rows that follow it, wrapping around at the end. That
        counts each pair once, and gives all ranks equal work.
        """
        size, first, device = self.queries.size, self.queries.local.start, self.corpus.rows.device
        partners = (size - 1) // 2 + (indices < size // 2) * (size % 2 == 0)
        lasts = indices + partners

        def has_pairs(rows: slice, columns: slice) -> bool:
            start, stop = first + columns.start, first + columns.stop
            follows = (indices[rows] + 1 < stop) & (lasts[rows] >= start)
            return not self.is_one_set or bool((follows | (lasts[rows] - size >= start)).any())

        on_device = torch.stack([indices, lasts], 1).to(device, torch.int32)
        for rows, columns, scores in self.corpus.tiles(queries, has_pairs):
            own, last = on_device[rows].split(1, dim=1)
            kinds = (self.classes[own] == self.ref_classes[columns]).byte()
            if self.is_one_set:
                others = torch.arange(
                    first + columns.start, first + columns.stop, dtype=torch.int32, device=device
                )
                is_pair = ((others > own) & (others <= last)) | (others <= last - size)
                kinds.add_(~is_pair, alpha=2)
            yield sort_keys(scores), kinds


def _read_rates(far: Any) -> list[float]:
    rates = list(far) if isinstance(far, Iterable) else [far]
    if not rates or not all(isinstance(rate, int | float | np.number) and 0 <= rate <= 1 for rate in rates):
        raise InputError(f"far must hold one or more numbers from 0 to 1, not {far!r}")
    return [float(str(rate)) for rate in rates]  # so that a float32 0.01 means 0.01


def _warn_of_missing_pairs(rates: Sequence[float], impostors: int, genuine: int) -> None:
    messages = []
    if impostors == 0:
        messages.append("There is no impostor pair, since no two labels differ, so all values are NaN.")
    elif too_small := [rate for rate in rates if 0 < Fraction(repr(rate)) * impostors < 1]:
        messages.append(
            f"{impostors:,} impostor pairs cannot measure a FAR below {1 / impostors:.2g}. For "
            f"far={too_small}, the threshold is the highest impostor score, as for a FAR of 0."
        )
    if genuine == 0:
        messages.append("There is no genuine pair, since no two labels are equal, so each TAR is NaN.")
    for message in messages:
        warnings.warn(message, stacklevel=5)  # past the two decorators
