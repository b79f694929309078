"""The walk and the Triton kernels against the dense backend, and that against plain PyTorch."""

import importlib.util
import itertools
import unittest
from dataclasses import dataclass

import torch
from torch.nn.functional import normalize, softplus

from dml_dist.fused import backends
from dml_dist.fused.masks import AllNegative, PairType, Partners, Relation, SameLabel
from dml_dist.fused.pairs import Pairs
from dml_dist.fused.reductions import Hinge, Largest, LogSumExp, Reduction, SelfWeighted, Softplus, Sum
from dml_dist.fused.score import COSINE, DOT, Score
from dml_dist.fused.score_matrix import Layout, ScoreFilter, ScoreMatrix
from tests.helpers.oracle import assert_close, grad, randint, randn, tiny_blocks
from tests.helpers.ranks import DEVICE, RankTestCase, slow

ROWS, COLUMNS = 9, 13
SCORES = COSINE, DOT, Score(True, 1), Score(False, 1), Score(False, 2)


@dataclass
class Squares(Reduction):
    """Nothing but a definition."""

    def of(self, logits):
        return logits.relu().square().sum(1)


class Near(Relation):
    """Known to no backend: rows one or two places apart are positives, and those farther apart negatives."""

    def excluded(self, pair_type, rows, columns, like):
        numbers = torch.arange(1000, device=like.device)
        apart = (numbers[rows, None] - numbers[columns]).abs()
        is_on_side = (apart > 0) & (apart < 3) if pair_type is PairType.POSITIVES else apart >= 3
        return (~is_on_side).to(like.dtype)


def relations(rows=ROWS, columns=COLUMNS):
    """Each with a layout that suits it."""
    labels, reference_labels, ids = randint(4, rows), randint(5, columns, 1), randint(5, columns, 2)
    with_self_pairs = torch.cat([labels, reference_labels])[:columns]
    for relation in (AllNegative(), Near(), SameLabel(labels, reference_labels), Partners(2)):
        yield from ((relation, layout) for layout in (Layout.ROWS, Layout.BOTH))
    yield Partners(2, SameLabel(ids[2 : 2 + rows], ids)), Layout.BOTH
    yield SameLabel(labels, with_self_pairs, torch.arange(rows, device=DEVICE)), Layout.ROWS
    yield SameLabel(labels, labels, 0), Layout.SYMMETRIC


def every_reduction(scale, bias):
    for pair_type in PairType:
        yield from (
            kind(pair_type, scale, bias) for kind in (Sum, Hinge, LogSumExp, Softplus, Largest, Squares)
        )
        yield Softplus(pair_type, 4.0, 22.0, cap=25)
        yield SelfWeighted(pair_type, -3.0, 0.5, gap=0.3)


def results(backend, relation, layout, score=COSINE, *, trained=True, banded=False, kinds=None, sizes=None):
    """The values and counts of all the reductions in one call, and the gradients of their weighted sum."""
    rows, columns, dtype = sizes or (ROWS, COLUMNS, torch.float64)
    anchors = randn(rows, 4, dtype=dtype).requires_grad_()
    references = randn(columns, 4, seed=1, dtype=dtype).requires_grad_(trained)
    matrix = ScoreMatrix(
        anchors, anchors if layout is Layout.SYMMETRIC else references, score, relation, layout
    )
    factor, scale = (anchors.new_tensor(value).requires_grad_() for value in (1.5, -0.7))
    bias = randn(matrix.size, seed=2, dtype=dtype).requires_grad_()
    pairs = Pairs(matrix, backend)
    if banded:
        limits = randn(matrix.size, seed=3, dtype=dtype) / 4 - (1 if score.euclidean else 0)
        pairs = pairs.within(ScoreFilter(limits + 0.3, limits - 0.5, limits + 0.5))
    reductions = [each for each in every_reduction(scale, bias) if kinds is None or type(each) in kinds]
    found, total = [], 0
    for number, result in enumerate(pairs.times(factor).reduce(*reductions)):
        value = result.value.where(result.num_pairs > 0, 0)
        found += [value, result.value < -1e29, result.num_pairs.long(), result.counts]
        total = total + (value * randn(matrix.size, seed=number, dtype=dtype)).sum()
    if not trained and layout is Layout.ROWS:
        references.add_(1)  # as a queue changes before backward
    total.backward()
    return [each for each in found if each is not None] + [
        *map(grad, (anchors, references, factor, scale, bias))
    ]


class TestBackends(RankTestCase):
    def test_the_dense_backend_is_plain_pytorch(self):
        a, b, labels, reference_labels = (
            randn(ROWS, 4),
            randn(COLUMNS, 4, seed=1),
            randint(3, ROWS),
            randint(3, COLUMNS, 1),
        )
        same = labels[:, None] == reference_labels
        matrices = normalize(a) @ normalize(b).T, a @ b.T, -torch.cdist(normalize(a), normalize(b))
        matrices += -torch.cdist(a, b), -torch.cdist(a, b).square()
        for (score, matrix), pair_type in itertools.product(zip(SCORES, matrices, strict=True), PairType):
            counted = same if pair_type is PairType.POSITIVES else ~same
            logits = (2 * matrix + 0.5).masked_fill(~counted, -torch.inf)
            expected = {
                Sum: logits.where(counted, 0).sum(1),
                Hinge: logits.relu().sum(1),
                Softplus: softplus(logits).sum(1),
                LogSumExp: logits.logsumexp(1),
                Largest: logits.amax(1),
            }
            pairs = Pairs(ScoreMatrix(a, b, score, SameLabel(labels, reference_labels)), backends.dense)
            for kind, value in expected.items():
                (found,) = pairs.reduce(kind(pair_type, 2.0, 0.5))
                assert_close(
                    [found.value, found.num_pairs], [value, counted.sum(1)], (score, pair_type, kind)
                )

    @slow
    def test_the_walk_for_every_relation_reduction_and_score(self):
        variants = itertools.cycle(itertools.product((0, 10**6), (False, True), (False, True)))
        for (relation, layout), score, indexed in itertools.product(relations(), SCORES, (False, True)):
            if layout is Layout.SYMMETRIC and indexed:
                next(variants)  # so that each case meets other variants under each score
            kept, trained, banded = next(variants)
            options = {"trained": trained, "banded": banded}
            expected = results(backends.dense, relation, layout, score, **options)
            with tiny_blocks(kept_cells=kept, indexed=indexed):
                assert_close(results(backends.in_pytorch, relation, layout, score, **options), expected)

    @slow
    def test_each_reduction_alone_at_the_real_tile_size(self):
        sizes = 256, 260, torch.float64
        for (relation, layout), kind in itertools.product(relations(256, 260), (Sum, LogSumExp, Squares)):
            found, expected = (
                results(backend, relation, layout, kinds=[kind], sizes=sizes)
                for backend in (backends.in_pytorch, backends.dense)
            )
            assert_close(found, expected)

    @slow
    @unittest.skipUnless(importlib.util.find_spec("triton"), "needs Triton")
    def test_triton_with_a_kernel_and_without(self):
        with_kernels = Sum, Hinge, LogSumExp, Softplus, SelfWeighted
        variants = itertools.cycle(itertools.product(SCORES, (True, False)))
        for (relation, layout), (score, trained) in zip(relations(), variants, strict=False):
            for kinds, banded in ((with_kernels, False), (with_kernels, True), (None, False)):
                options = {"trained": trained, "kinds": kinds, "banded": banded}
                options["sizes"] = ROWS, COLUMNS, torch.float32
                found, expected = (
                    results(backend, relation, layout, score, **options)
                    for backend in (backends.in_triton, backends.dense)
                )
                assert_close(found, expected, tolerance=1e-4)
