"""evaluate_verification against a full sort of all the pairs."""

import contextlib
import io
import itertools
import math
from fractions import Fraction
from unittest import mock

import torch
from torch.nn.functional import normalize
from torch.utils.data import DistributedSampler

from dml_dist import errors, evaluate_verification
from dml_dist.retrieval import search as searching
from tests.helpers.allocations import Allocations
from tests.helpers.oracle import assert_close, layouts, randint, randn, shard, tiny_blocks
from tests.helpers.ranks import RankTestCase, on_ranks, slow

RATES = (0, 0.01, 0.29, 0.5, 0.9, 1)
KINDS = {
    "random": lambda rows, seed: randn(rows, 6, seed=seed),
    "binary": lambda rows, seed: randn(rows, 6, seed=seed).sign(),
    "duplicates": lambda rows, seed: randn(7, 6)[randint(7, rows, seed + 5)],
}


def by_a_full_sort(rows, labels, references=None, ref_labels=None, cosine=True, rates=RATES):
    is_one_set = references is None
    references, ref_labels = (rows, labels) if is_one_set else (references, ref_labels)
    left, right = (normalize(each.double()) if cosine else each.double() for each in (rows, references))
    scores, is_genuine = (left @ right.T).round(decimals=12), labels[:, None] == ref_labels
    is_pair = torch.ones_like(is_genuine).triu(1) if is_one_set else torch.ones_like(is_genuine)
    impostors = [*scores[is_pair & ~is_genuine].sort(descending=True).values.tolist(), -math.inf]
    metrics = {}
    for rate in rates:
        threshold = impostors[math.floor(Fraction(str(rate)) * (len(impostors) - 1))]
        metrics[f"tar_at_far_{rate:g}"] = (scores[is_pair & is_genuine] > threshold).double().mean().item()
        metrics[f"threshold_at_far_{rate:g}"] = threshold
    return metrics


class TestVerification(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_against_a_full_sort_with_ties(self):
        shares = itertools.count()
        for (_kind, make), dtype, cosine, count in itertools.product(
            KINDS.items(), (torch.float64, torch.float32, torch.bfloat16), (True, False), (30, 31)
        ):
            sets = [make(count, 0).to(dtype), randint(4, count)]
            counts = [layouts(count, self.size)[next(shares) % len(layouts(count, self.size))]] * 2
            if count == 31 and cosine:
                sets, counts = (
                    [*sets, make(12, 1).to(dtype), randint(5, 12, 1).double()],
                    [*counts, None, None],
                )
            local = [shard(self, each, sizes) for each, sizes in zip(sets, counts, strict=True)]
            ids = {"ids": shard(self, torch.arange(count), counts[0])}  # equal rows are no repeats
            ids |= {"ref_ids": shard(self, torch.arange(12))} if len(sets) > 2 else {}
            with tiny_blocks(900), mock.patch.object(searching, "MAX_QUERIES", 12):
                found = evaluate_verification(*local, far=RATES, normalize=cosine, **ids)
                wanted = by_a_full_sort(*sets, cosine=cosine)
                assert_close(found, wanted, tolerance=1e-9 if dtype == torch.float64 else 1e-7)

    @on_ranks(3)
    def test_repeats_count_once(self):
        rows, labels = randn(31, 6), randint(4, 31)
        chosen = list(DistributedSampler(range(31), self.size, self.rank, shuffle=False))
        wanted = by_a_full_sort(rows, labels)
        local = rows[chosen], labels[chosen]
        for arguments, ids in (
            (local, None),
            (local, chosen),
            ((rows, labels), None),
            ((*local, *local), None),
        ):
            assert_close(evaluate_verification(*arguments, ids=ids, far=RATES), wanted)
        assert_close(evaluate_verification(local[0].cpu().numpy(), local[1].tolist(), far=RATES), wanted)

    @on_ranks(2)
    def test_too_few_pairs(self):
        rows, numbers = randn(12, 6), torch.arange(12)

        def evaluate(labels, far, message):
            with self.assertWarnsRegex(UserWarning, message):
                local = shard(self, rows[: len(labels)]), shard(self, labels)
                return list(evaluate_verification(*local, far=far).values())

        at_zero = list(by_a_full_sort(rows, (numbers % 2).to(rows.device), rates=[0]).values())
        assert_close(
            evaluate(numbers % 2, 1e-3, "36 impostor pairs cannot measure a FAR below 0.028"), at_zero
        )
        tar, threshold = evaluate(numbers, 0.5, "no genuine pair")
        self.assertTrue(math.isnan(tar) and math.isfinite(threshold))
        for labels in (numbers * 0, numbers[:1], numbers[:0]):
            self.assertTrue(all(map(math.isnan, evaluate(labels, 0.5, "no impostor pair"))))

    @on_ranks(2)
    def test_bad_input_on_one_rank(self):
        self.require_peers()
        good = {"embeddings": randn(9, 4, seed=self.rank), "labels": randint(2, 9), "far": [0.1]}
        for error, words, bad in (
            (errors.InputError, "rank 0, far must hold", {"far": [2]}),
            (errors.InputError, "rank 0, far must hold", {"far": []}),
            (errors.InputError, "rank 0, labels is None", {"labels": None}),
            (errors.InputError, "rank 0, ref_labels was given without", {"ref_labels": [1]}),
            (errors.InputError, "rank 0, embeddings has a non-finite", {"embeddings": randn(9, 4) / 0}),
            (errors.RankMismatchError, r"far: \[0.2\] on rank 0", {"far": 0.2}),
        ):
            self.assertRaisesRegex(
                error, words, evaluate_verification, **good | (bad if self.rank == 0 else {})
            )
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            evaluate_verification(**good, progress=True)
        self.assertEqual("100%" in shown.getvalue(), self.rank == 0)

    @slow
    def test_memory_grows_with_neither_the_pairs_nor_the_far(self):
        peaks = []
        for count, far in ((1500, 1e-3), (3000, 0.5)):
            rows, labels = randn(count, 4).float(), randint(50, count)
            with Allocations() as used:
                evaluate_verification(rows, labels, far=far)
            peaks.append(used.peak)
        self.assertLess(peaks[1], 1.1 * peaks[0])
