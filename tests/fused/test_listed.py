"""A call with an indices_tuple, for the losses that could be fused."""

import copy
import itertools
from unittest import mock

import torch
from pytorch_metric_learning import distances, losses, miners, reducers

from dml_dist import DistributedLossWrapper, DistributedMinerWrapper
from dml_dist.fused import listed
from dml_dist.pml.routing import catalog, description
from tests.helpers.allocations import Allocations, counting_products
from tests.helpers.oracle import (
    assert_close,
    assert_wraps,
    clustered,
    labelled,
    layouts,
    leaves,
    shard,
    sharded,
    tiny_blocks,
    with_references,
)
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import FUSED, Scattered, make_loss

COSINE = distances.CosineSimilarity()
METRICS = [
    COSINE,
    distances.DotProductSimilarity(normalize_embeddings=False),
    distances.LpDistance(),
    distances.LpDistance(normalize_embeddings=False),
    distances.LpDistance(power=2),
]


def lookups(dense):
    return mock.patch.object(listed, "LOOKUP_COST", 10**6 if dense else 0)


def kinds(**options):
    for name, distance in itertools.product(FUSED, METRICS):
        if name != "CircleLoss" or distance is COSINE:
            yield make_loss(name, distance=distance, **options)


class TestListed(RankTestCase):
    @slow
    @on_ranks(2)
    def test_every_loss_metric_and_form(self):
        forms = itertools.cycle([(Scattered(60), True), (Scattered(40, 50), False), (Scattered(60), False)])
        for loss, batch in itertools.product(kinds(), (labelled(), with_references(labelled()))):
            for (miner, dense), chunked in zip(forms, (False, True), strict=False):
                with lookups(dense), tiny_blocks(20 if chunked else 10**6):
                    assert_wraps(self, loss, batch, miner=miner)
            assert_wraps(self, loss, batch, miner=Scattered(40, 50), modes=[False])

    @slow
    @on_ranks(1, 3)
    def test_few_tuples_few_rows_and_each_reducer(self):
        sizes = [(0,), (1,), (0, 0), (1, 1), (0, 3), (3, 0), (1, 2)]
        settings = itertools.cycle(
            itertools.product(layouts(18, self.size), (None, reducers.MeanReducer(), reducers.SumReducer()))
        )
        for (name, size), (counts, reducer) in zip(itertools.product(FUSED, sizes), settings, strict=False):
            loss = make_loss(name, reducer=reducer)
            assert_wraps(self, loss, labelled(), counts, miner=Scattered(*size))

    @slow
    @on_ranks(1, 2)
    def test_what_the_loss_learns(self):
        def learned(value):
            return torch.nn.Parameter(torch.tensor(value))

        for loss, dense, size in itertools.product(
            (
                losses.ContrastiveLoss(learned(0.2), learned(1.3)),
                losses.NTXentLoss(learned(0.2)),
                losses.TripletMarginLoss(learned(0.3)),
                losses.SupConLoss(learned(0.2)),
                losses.MultiSimilarityLoss(learned(2.0), learned(20.0), learned(0.4)),
            ),
            (False, True),
            (0, 60),
        ):
            with lookups(dense):
                assert_wraps(self, loss, labelled(), miner=Scattered(size))

    @slow
    @on_ranks(1, 2)
    def test_second_derivatives(self):
        def penalised(value, rows):
            (gradient,) = torch.autograd.grad(value, rows, create_graph=True)
            return torch.autograd.grad(gradient.square().sum(), rows)[0]

        batch, miner = (
            labelled(30),
            miners.TripletMarginMiner(0.05, "semihard"),
        )  # cdist has them from 26 rows on
        batch["embeddings"] /= 3  # or pml's NTXent of dot products underflows, and has NaN for them
        for loss, dense, derived in itertools.product(kinds(), (False, True), (False, True)):
            whole, own = leaves(batch), leaves(sharded(self, batch))
            for each in (whole, own) if derived else ():
                each |= {"ref_emb": each["embeddings"].flip(1), "ref_labels": each["labels"].clone()}
            expected = penalised(loss(**whole, indices_tuple=miner(**whole)), whole["embeddings"])
            with lookups(dense):
                tuples = DistributedMinerWrapper(miner)(**own)
                value = DistributedLossWrapper(loss)(**own, indices_tuple=tuples)
                actual = penalised(value, own["embeddings"])
                assert_close(actual, self.size**2 * shard(self, expected))

    def test_second_derivatives_at_distance_zero(self):
        rows, found = labelled()["embeddings"], []
        for dense, pairs in ((False, ([0, 2], [1, 2])), (True, ([0, 2], [1, 2])), (False, ([0], [1]))):
            leaf = rows.clone().requires_grad_()
            with lookups(dense):
                value = DistributedLossWrapper(losses.ContrastiveLoss())(leaf, None, (*pairs, [4, 5], [6, 7]))
            (slope,) = torch.autograd.grad(value.square(), leaf, create_graph=True)
            found.append(torch.autograd.grad(slope.square().sum(), leaf))
        assert_close(found[:2], found[2:] * 2)

    def test_a_low_temperature_in_float32_and_half_rows(self):
        miner = Scattered(60)
        for loss, dtype, dense in itertools.product(
            (
                losses.NTXentLoss(0.005),
                losses.SupConLoss(0.01),
                losses.CircleLoss(),
                losses.ContrastiveLoss(),
            ),
            (torch.float32, torch.bfloat16),
            (False, True),
        ):
            batch = leaves(labelled() | {"embeddings": labelled()["embeddings"].to(dtype)})
            whole = leaves(batch | {"embeddings": batch["embeddings"].double()})
            with lookups(dense), torch.autocast(DEVICE.type, torch.bfloat16):
                actual = DistributedLossWrapper(loss)(**batch, indices_tuple=miner(**whole))
                actual.backward()
            expected = loss(**whole, indices_tuple=miner(**whole))
            expected.backward()
            assert_close(actual, expected, loss, 1e-5)
            found, wanted = batch["embeddings"].grad, whole["embeddings"].grad
            self.assertLessEqual((found - wanted).norm(), max(1e-4, torch.finfo(dtype).eps) * wanted.norm())

    @on_ranks(1, 2)
    def test_a_non_finite_row_that_no_tuple_uses(self):
        for name, efficient, dense in itertools.product(FUSED, (False, True), (False, True)):
            own = sharded(self, labelled())
            own["embeddings"][-1] = torch.nan if self.rank == self.size - 1 else 1
            own = leaves(own)
            with lookups(dense):
                value = DistributedLossWrapper(make_loss(name), efficient)(
                    **own, indices_tuple=([0, 1], [1, 0], [2, 3])
                )
            value.backward()
            self.assertTrue(value.isnan() and own["embeddings"].grad.isnan().all(), name)

    def test_supcon_counts_the_terms_that_pml_counts(self):
        loss, miner, dropping = losses.SupConLoss(0.01), miners.BatchHardMiner(), 0
        for seed, references in itertools.product(range(20), (False, True)):
            batch = clustered(24, 12, 0.15, seed)
            more = clustered(36, 12, 0.15, seed + 100)
            batch |= {"ref_emb": more["embeddings"], "ref_labels": more["labels"]} if references else {}
            batch["indices_tuple"] = miner(**batch)
            assert_close(DistributedLossWrapper(loss)(**batch), loss(**batch), seed)
            dropping += loss(**batch) > 1.01 * losses.SupConLoss(0.01, reducer=reducers.MeanReducer())(
                **batch
            )
        self.assertGreaterEqual(dropping, 25)

    def test_a_zero_row_and_references_that_alone_learn(self):
        batch, miner = with_references(labelled()), Scattered(60)
        batch["embeddings"][0] = 0
        for loss, dense in itertools.product(kinds(), (False, True)):
            refs = [batch["ref_emb"].clone().requires_grad_() for _ in range(2)]
            for call, rows in zip((DistributedLossWrapper(loss), loss), refs, strict=True):
                with lookups(dense):
                    call(**batch | {"ref_emb": rows}, indices_tuple=miner(**batch)).backward()
            assert_close(refs[0].grad, refs[1].grad, loss)

    def test_multiples_of_a_row_are_at_distance_zero(self):
        rows, first = labelled(40)["embeddings"], torch.arange(40, device=DEVICE)
        loss, none = losses.ContrastiveLoss(), first[:0]
        expected = loss(rows, None, (first[:2], first[2:4], none, none))
        pairs = torch.cat([first[:2], first]), torch.cat([first[2:4], first + 40]), none, none
        for dense in (False, True):
            with lookups(dense):
                assert_close(DistributedLossWrapper(loss)(torch.cat([rows, 3 * rows]), None, pairs), expected)

    def test_a_scale_that_overflows_shows_in_the_gradient(self):
        for loss, dense in itertools.product(kinds(), (False, True)):
            batch = leaves(labelled())
            with lookups(dense):
                value = DistributedLossWrapper(loss)(**batch, indices_tuple=Scattered(60)(**batch))
            (value * torch.inf).backward()
            self.assertFalse(batch["embeddings"].grad.isfinite().all(), loss)

    def test_a_pair_on_both_sides_is_refused_as_in_pml(self):
        with self.assertRaisesRegex(AssertionError, "both positive and negative"):
            DistributedLossWrapper(losses.SupConLoss())(**labelled(), indices_tuple=([0, 1], [1, 0], [1, 3]))

    @on_ranks(2)
    def test_a_formula_that_says_nothing_of_tuples_counts_their_repeats(self):
        loss = losses.ContrastiveLoss(reducer=reducers.SumReducer())
        info = catalog.LOSSES[losses.ContrastiveLoss]
        bare = info._replace(formula=catalog.Formula(info.formula.function, info.formula.arguments))
        with (
            mock.patch.dict(catalog.LOSSES, {losses.ContrastiveLoss: bare}),
            mock.patch.dict(description._cache, clear=True),
        ):
            assert_wraps(self, loss, labelled(), miner=miners.TripletMarginMiner())

    def test_the_work_follows_the_tuples(self):
        batch = leaves(labelled(1024, 256))
        for miner, products in ((miners.BatchHardMiner(), 0), (miners.PairMarginMiner(), 2)):
            tuples = miner(**batch)
            for loss in (losses.ContrastiveLoss(), losses.NTXentLoss()):
                with Allocations() as used, counting_products() as counter:
                    DistributedLossWrapper(copy.deepcopy(loss))(**batch, indices_tuple=tuples).backward()
                self.assertEqual(counter.get_total_flops(), products * 2 * 1024 * 1024 * 6)
                self.assertLessEqual(used.largest, 1024 * 1024 * 8 if products else 2**17)

    def test_tuples_that_pml_gives_up_on_cost_no_product(self):
        cases = [(name, (0, 0)) for name in FUSED] + [("SupConLoss", (60, 0)), ("NTXentLoss", (0, 60))]
        for name, sizes in cases:
            batch = leaves(labelled())
            tuples = Scattered(*sizes)(**batch)
            with lookups(dense=True), counting_products() as counter:
                value = DistributedLossWrapper(make_loss(name))(**batch, indices_tuple=tuples)
                value.backward()
            found = counter.get_total_flops(), value.item(), batch["embeddings"].grad.count_nonzero().item()
            self.assertEqual(found, (0, 0, 0), name)
