"""The losses with a chunked formula, against pml in one process."""

import copy
import itertools
import warnings

import torch
from hypothesis import strategies as st
from pytorch_metric_learning import distances, losses, miners, reducers, regularizers
from torch import nn

from dml_dist import CrossBatchMemory, DistributedLossWrapper, TwoTowerLoss, errors
from tests.helpers.allocations import Allocations, counting_products
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    assert_same_step,
    assert_wraps,
    clustered,
    for_all,
    labelled,
    layouts,
    leaves,
    randint,
    randn,
    sharded,
    tiny_blocks,
    with_references,
)
from tests.helpers.queues import queues, state
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import CHUNKED, Scattered, make_loss

TAKE_REFERENCES = ("IntraPairVarianceLoss", "LiftedStructureLoss", "NCALoss")
TAKE_TUPLES = tuple(name for name in CHUNKED if name not in ("PNPLoss", "RankedListLoss"))
IGNORE_THEIR_REDUCER = ("HistogramLoss", "PNPLoss", "ThresholdConsistentMarginLoss")
NEW_TO_THE_QUEUE = (*IGNORE_THEIR_REDUCER, "FastAPLoss", "RankedListLoss")


def with_a_class_of_one():
    batch = labelled()
    batch["labels"][0] = 3
    return batch


def assert_mines_inside(case, loss, miner, batch):
    theirs = copy.deepcopy(loss).to(DEVICE, torch.float64)
    for efficient in (False, True):
        ours = DistributedLossWrapper(copy.deepcopy(theirs), efficient, miner=copy.deepcopy(miner))
        call = lambda **b: theirs(**b, indices_tuple=miner(**b))  # noqa: E731
        assert_same_step(case, ours, theirs, batch, call_theirs=call)


class TestBatches(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_in_chunks_and_without_a_warning(self):
        for name in CHUNKED:
            for counts in layouts(18, self.size):
                with tiny_blocks():
                    self.assertNotEqual(assert_wraps(self, make_loss(name), with_a_class_of_one(), counts), 0)
            with warnings.catch_warnings():
                warnings.simplefilter("error", errors.WholeBatchWarning)
                DistributedLossWrapper(make_loss(name).to(DEVICE), True)(**sharded(self, labelled()))

    @slow
    @on_ranks(3)
    def test_random_shards_and_labels(self):
        def check(example):
            name, counts, classes, seed = example
            rows = sum(counts)
            batch = {"embeddings": randn(rows, WIDTH, seed=seed), "labels": randint(classes, rows, seed)}
            with tiny_blocks():
                assert_wraps(self, make_loss(name), batch, counts, modes=[True])

        shards = st.lists(st.integers(0, 6), min_size=self.size, max_size=self.size)
        # More rows than classes, since NCA is NaN without a positive pair.
        shards = shards.filter(lambda counts: sum(counts) > 4)
        for_all(
            self,
            st.tuples(st.sampled_from(CHUNKED), shards, st.integers(1, 4), st.integers(0, 999)),
            check,
            60,
        )

    @slow
    @on_ranks(3)
    def test_batches_with_few_pairs(self):
        label_sets = [[0], [0, 0], [0, 1], [0, 0, 0], [0, 0, 1], [0, 1, 2, 3]]
        for labels, name in itertools.product(label_sets, CHUNKED):
            batch = {"embeddings": randn(len(labels), WIDTH), "labels": torch.tensor(labels, device=DEVICE)}
            if name == "NCALoss" and len(set(labels)) == len(labels) > 1:
                ours = DistributedLossWrapper(losses.NCALoss(), True)
                self.assertTrue(losses.NCALoss()(**batch).isnan() and ours(**sharded(self, batch)).isnan())
            else:
                assert_wraps(self, make_loss(name), batch, modes=[True])

    @slow
    @on_ranks(2)
    def test_each_loss_s_own_options(self):
        lp, cosine = distances.LpDistance, distances.CosineSimilarity
        variants = [
            *(
                losses.PNPLoss(b=3, alpha=2, anneal=0.1, variant=each)
                for each in ("O", "Ds", "Dq", "Iu", "Ib")
            ),
            losses.FastAPLoss(num_bins=3),
            losses.FastAPLoss(distance=lp(power=1)),
            losses.HistogramLoss(n_bins=7),
            losses.HistogramLoss(delta=0.25),
            losses.NCALoss(softmax_scale=9, distance=cosine()),
            losses.NCALoss(distance=lp(p=1, normalize_embeddings=False)),
            losses.RankedListLoss(0.3, 4.0, imbalance=0.2, alpha=1.1, Tp=2.0),
            losses.ThresholdConsistentMarginLoss(0.5, 2.0, 0.7, 0.1),
            losses.LiftedStructureLoss(0.4, 0.6, distance=cosine()),
            losses.LiftedStructureLoss(distance=distances.SNRDistance()),
            losses.IntraPairVarianceLoss(0.1, 0.3, distance=lp()),
            losses.IntraPairVarianceLoss(distance=distances.DotProductSimilarity(normalize_embeddings=False)),
            make_loss("ProxyAnchorLoss", num_classes=11, margin=0.3, alpha=5),
            make_loss("ProxyAnchorLoss", distance=lp()),
            make_loss("ProxyAnchorLoss", weight_regularizer=regularizers.RegularFaceRegularizer()),
            *(make_loss(name, embedding_regularizer=regularizers.LpRegularizer()) for name in CHUNKED),
        ]
        for _number, loss in enumerate(variants):
            with tiny_blocks():
                self.assertIn("chunked", repr(DistributedLossWrapper(loss, True)))
                assert_wraps(self, loss, clustered(18, 3, 0.8))

    @slow
    @on_ranks(2)
    def test_learned_margins(self):
        for name, attribute in (
            ("IntraPairVarianceLoss", "neg_eps"),
            ("LiftedStructureLoss", "neg_margin"),
            ("NCALoss", "softmax_scale"),
            ("PNPLoss", "anneal"),
            ("ProxyAnchorLoss", "alpha"),
            ("RankedListLoss", "margin"),
            ("ThresholdConsistentMarginLoss", "margin_minus"),
        ):
            loss = make_loss(name)
            setattr(loss, attribute, nn.Parameter(torch.tensor(0.3)))
            with tiny_blocks():
                assert_wraps(self, loss, labelled())

    @on_ranks(2)
    def test_a_margin_that_moves_before_backward(self):
        for name, attribute in (("LiftedStructureLoss", "neg_margin"), ("ProxyAnchorLoss", "margin")):
            theirs = make_loss(name).to(DEVICE, torch.float64)
            ours = DistributedLossWrapper(copy.deepcopy(theirs), True)

            def call(ours=ours, attribute=attribute, **batch):
                value = ours(**batch)
                setattr(ours.loss, attribute, 5.0)
                return value

            with tiny_blocks():
                assert_same_step(self, ours, theirs, labelled(), call_ours=call)

    @slow
    @on_ranks(3)
    def test_reducers(self):
        kinds = [
            reducers.SumReducer(),
            reducers.AvgNonZeroReducer(),
            reducers.ThresholdReducer(low=0.1, high=2.5),
            reducers.ClassWeightedReducer(torch.tensor([0.5, 1.0, 3.0, 2.0])),
            reducers.PerAnchorReducer(),
        ]
        for reducer, name in itertools.product(kinds, CHUNKED):
            if name != "LiftedStructureLoss" or not isinstance(reducer, reducers.PerAnchorReducer):
                with tiny_blocks():
                    assert_wraps(self, make_loss(name, reducer=reducer), with_a_class_of_one(), modes=[True])

    @on_ranks(2)
    def test_a_divisor_reducer_needs_a_divisor(self):
        for name in ("NCALoss", "SupConLoss", "ArcFaceLoss"):
            loss = make_loss(name, reducer=reducers.DivisorReducer()).to(DEVICE, torch.float64)
            self.assertRaises(KeyError, loss, **labelled())
            with self.assertRaisesRegex(errors.UnsupportedError, "no divisor", msg=name):
                DistributedLossWrapper(loss, True)(**sharded(self, labelled()))

    @slow
    @on_ranks(3)
    def test_miners(self):
        kinds = miners.MultiSimilarityMiner(), miners.TripletMarginMiner(0.1), miners.BatchHardMiner()
        kinds += Scattered(40), Scattered(30, 50)
        for name, miner in itertools.product(TAKE_TUPLES, kinds):
            if name == "HistogramLoss" and isinstance(miner, Scattered):
                continue  # pml raises at a cosine of 1, which a row has with itself
            with tiny_blocks():
                assert_wraps(self, make_loss(name), with_a_class_of_one(), miner=miner, modes=[True])
                assert_mines_inside(self, make_loss(name), miner, with_a_class_of_one())
        for name in TAKE_TUPLES:
            assert_mines_inside(
                self, make_loss(name), miners.PairMarginMiner(9, -9), labelled()
            )  # finds none
            assert_mines_inside(self, make_loss(name), miners.DistanceWeightedMiner(), labelled())

    @on_ranks(2)
    def test_tuples_are_refused_where_pml_refuses_them(self):
        batch = labelled()
        for name in {*CHUNKED} - {*TAKE_TUPLES}:
            self.assertRaises(
                ValueError, make_loss(name), **batch, indices_tuple=miners.BatchHardMiner()(**batch)
            )
            with self.assertRaisesRegex(errors.InputError, "takes no miner"):
                DistributedLossWrapper(make_loss(name), miner=miners.BatchHardMiner())

    @slow
    @on_ranks(3)
    def test_references_and_two_views(self):
        views = {"embeddings": randn(12, WIDTH), "ref_emb": randn(12, WIDTH, seed=5)}
        for name in TAKE_REFERENCES:
            with tiny_blocks():
                assert_wraps(self, make_loss(name), with_references(labelled()))
                assert_wraps(
                    self, make_loss(name), with_references(labelled()), miner=miners.BatchHardMiner()
                )
                for symmetric in (False, True):
                    assert_wraps(self, losses.SelfSupervisedLoss(make_loss(name), symmetric), views)
            loss, ours, ids = make_loss(name), TwoTowerLoss(make_loss(name)), torch.arange(12, device=DEVICE)

            def both_ways(embeddings, ref_emb, loss=loss, ids=ids):
                pairs = (embeddings, ref_emb), (ref_emb, embeddings)
                return sum(loss(a, ids, None, b, ids.clone()) for a, b in pairs) / 2

            call = lambda embeddings, ref_emb, ours=ours: ours(embeddings, ref_emb)  # noqa: E731
            assert_same_step(self, ours, loss, views, call_ours=call, call_theirs=both_ways)

    def test_backend_pml_keeps_second_derivatives(self):
        for name in ("NCALoss", "ProxyAnchorLoss", "ArcFaceLoss"):
            loss, found = make_loss(name, distance=distances.CosineSimilarity()).to(DEVICE, torch.float64), []
            for call in (DistributedLossWrapper(loss, backend="pml"), loss):
                batch = leaves(labelled())
                with tiny_blocks():
                    (slope,) = torch.autograd.grad(call(**batch), batch["embeddings"], create_graph=True)
                found.append(torch.autograd.grad(slope.square().sum(), batch["embeddings"]))
            assert_close(*found, name)

    @slow
    @on_ranks(2)
    def test_half_precision_and_autocast(self):
        batch = labelled(24)
        batch["embeddings"] = batch["embeddings"].bfloat16().double()
        for name, autocast in itertools.product(CHUNKED, (False, True)):
            loss, whole = make_loss(name).to(DEVICE), leaves(batch)
            expected = copy.deepcopy(loss).double()(**whole)
            expected.backward()
            own = leaves(sharded(self, batch | {"embeddings": batch["embeddings"].bfloat16()}))
            with tiny_blocks(200), torch.autocast(DEVICE.type, torch.bfloat16, autocast):
                value = DistributedLossWrapper(loss, True)(**own)
            value.backward()
            assert_close(value.detach(), expected.detach(), (name, autocast), 1e-4)
            gradient = self.size * sharded(self, {"embeddings": whole["embeddings"].grad})["embeddings"]
            assert_close(own["embeddings"].grad, gradient, (name, autocast), 1e-2)  # it is stored in bfloat16

    def test_a_histogram_takes_a_cosine_of_one(self):
        rows = torch.eye(WIDTH, device=DEVICE, dtype=torch.float64)[:3].repeat(2, 1)
        wrapper = DistributedLossWrapper(losses.HistogramLoss())
        assert_close(wrapper(rows, [0, 1, 2, 0, 1, 2]).item(), 0.0, tolerance=1e-5)
        assert_close(wrapper(rows, [0, 1, 2, 1, 2, 0]).item(), 1.0, tolerance=1e-5)

    def test_smooth_ap_groups_rows_by_position(self):
        rows, order = randn(9, WIDTH), torch.arange(9, device=DEVICE)
        assert_close(losses.SmoothAPLoss()(rows, order // 3), losses.SmoothAPLoss()(rows, order % 3))


class TestCost(RankTestCase):
    @on_ranks(2)
    def test_a_rank_does_its_share_of_the_products(self):
        self.require_peers()
        for name in CHUNKED:
            flops, loss = {}, make_loss(name).to(DEVICE)
            for efficient in (False, True):
                with counting_products() as counter:
                    DistributedLossWrapper(loss, efficient)(
                        **sharded(self, labelled(48), [24, 24] + [0] * (self.size - 2))
                    )
                flops[efficient] = counter.get_total_flops()
            self.assertGreater(flops[False], 0, name)
            self.assertLessEqual(flops[True], flops[False] / 2, name)

    @slow
    def test_memory_is_linear_in_the_batch(self):
        for name, classes in itertools.product(CHUNKED, (2, 32)):
            peaks = []
            for rows in (64, 256) if (name, classes) != ("PNPLoss", 2) else (32, 128):
                loss = make_loss(name, **({"num_classes": rows} if name == "ProxyAnchorLoss" else {}))
                batch, wrapper = leaves(labelled(rows, classes)), DistributedLossWrapper(loss.to(DEVICE))
                with tiny_blocks(2048), Allocations() as allocations:
                    wrapper(**batch).backward()
                peaks.append(allocations.peak)
            self.assertLess(peaks[1], 4 * peaks[0], (name, classes))


def plain_queue_loss(loss, anchors, labels, refs, ref_labels, own_slots):
    """From pml's own code, on a batch of the queue's rows in which the anchors replace their copies."""
    rows, count = refs.index_put((own_slots,), anchors), len(refs)
    scores = loss.distance(rows, refs)
    loss = copy.deepcopy(loss)
    if isinstance(loss, losses.ThresholdConsistentMarginLoss):
        same = labels[:, None] == ref_labels
        positive, negative = (
            scores[own_slots][same.scatter(1, own_slots[:, None], False)],
            scores[own_slots][~same],
        )
        pull, push = loss.margin_plus - positive, negative - loss.margin_minus
        return pull[pull >= 0].mean() + push[push >= 0].mean()
    loss.distance.forward = lambda *_: scores
    loss.reducer = reducers.DoNothingReducer()
    terms = loss(rows, ref_labels)["loss"]
    indices = torch.arange(count, device=DEVICE) if terms["indices"] is None else terms["indices"]
    return terms["losses"][torch.isin(indices, own_slots)].mean()


class TestQueues(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_a_queue_that_holds_only_the_batch_gives_the_batch_s_value(self):
        for name, efficient in itertools.product(NEW_TO_THE_QUEUE, (False, True)):
            for size, counts in zip((18, 30, 18), layouts(18, self.size) * 3, strict=False):
                ours = CrossBatchMemory(make_loss(name), WIDTH, size, efficient=efficient).to(
                    DEVICE, torch.float64
                )
                if size == 18:  # the batch then wraps around
                    ours(**sharded(self, labelled(7, seed=4)))
                with tiny_blocks():
                    value = ours(**sharded(self, with_a_class_of_one(), counts))
                    assert_close(value.detach(), make_loss(name)(**with_a_class_of_one()))

    @slow
    @on_ranks(1, 3)
    def test_the_gradient_is_the_anchors_with_the_queue_held_constant(self):
        batch, direction = labelled(10, seed=2), randn(10, WIDTH, seed=8)
        for name in (*NEW_TO_THE_QUEUE, "IntraPairVarianceLoss", "NCALoss"):
            ours = CrossBatchMemory(make_loss(name), WIDTH, 23).to(DEVICE, torch.float64)
            # The references are all enqueued by the mask, so that the anchors can move without them.
            refs = labelled(20, seed=1)
            mask = torch.arange(30, device=DEVICE) >= 10

            def value(anchors, ours=ours, refs=refs, mask=mask):
                ours.reset_queue()
                whole = {"embeddings": torch.cat([anchors, refs["embeddings"]]), "enqueue_mask": mask}
                whole["labels"] = torch.cat([batch["labels"], refs["labels"]])
                with tiny_blocks():
                    return ours(**sharded(self, whole))

            anchors = batch["embeddings"].clone().requires_grad_()
            result = value(anchors)
            ours(**sharded(self, labelled(20, seed=3)))  # overwrites the queue before backward
            result.backward()
            torch.distributed.all_reduce(anchors.grad)
            above, below = (value(batch["embeddings"] + step * direction).detach() for step in (1e-6, -1e-6))
            self.assertNotEqual(above, below, name)
            assert_close((anchors.grad * direction).sum() / self.size, (above - below) / 2e-6, name, 1e-6)

    @on_ranks(2)
    def test_earlier_rows_are_references(self):
        for name in ("FastAPLoss", "RankedListLoss", "ThresholdConsistentMarginLoss"):
            loss = make_loss(name)
            ours = CrossBatchMemory(copy.deepcopy(loss), WIDTH, 23).to(DEVICE, torch.float64)
            _, plain = queues(losses.SupConLoss())

            def call(embeddings, labels, loss=loss, plain=plain):
                plain.add_to_memory(embeddings, labels, len(labels))
                filled = 23 if plain.has_been_filled else plain.queue_idx
                refs, ref_labels = plain.embedding_memory[:filled].clone(), plain.label_memory[:filled]
                return plain_queue_loss(loss, embeddings, labels, refs, ref_labels, plain.curr_batch_idx)

            for step in range(3):
                with tiny_blocks():
                    assert_same_step(self, ours, loss, clustered(10, 3, 1.0, step), call_theirs=call)
                    self.assertEqual(state(ours), state(plain))

    @on_ranks(2)
    def test_pml_s_queue_with_a_miner_or_a_mask(self):
        for name, miner in itertools.product(
            ("NCALoss", "IntraPairVarianceLoss"), (None, miners.BatchHardMiner())
        ):
            ours, theirs = queues(make_loss(name), miner=miner)
            for step in range(3):
                batch = labelled(14, seed=step) | {"enqueue_mask": torch.arange(14, device=DEVICE) % 2 == 0}
                with tiny_blocks():
                    assert_same_step(self, ours, theirs, batch)

    def test_what_a_queue_refuses(self):
        for name, backend, reason in (
            ("ProxyAnchorLoss", "auto", "labelled references"),
            ("LiftedStructureLoss", "auto", "queue slot"),
            ("PNPLoss", "pml", "takes no references"),
        ):
            with self.assertRaisesRegex(errors.UnsupportedError, reason, msg=name):
                CrossBatchMemory(make_loss(name), WIDTH, backend=backend)
