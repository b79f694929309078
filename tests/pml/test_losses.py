"""Wrapped losses against pml in one process."""

import copy
import itertools
import warnings
from unittest import mock

import torch
from hypothesis import strategies as st
from pytorch_metric_learning import distances, losses, miners, reducers, regularizers
from torch.utils.flop_counter import FlopCounterMode

from dml_dist import DistributedLossWrapper, errors
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    assert_same_step,
    assert_wraps,
    everyones,
    for_all,
    labelled,
    layouts,
    leaves,
    randint,
    randn,
    shard,
    sharded,
    tiny_blocks,
    with_references,
)
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import (
    BY_ANCHOR,
    BY_ROW,
    FUSED,
    CentredContrastive,
    ScaledPairs,
    batch_for,
    exported,
    make_loss,
)


class SquaredMean(reducers.MeanReducer):
    def element_reduction(self, terms, *_):
        return terms.mean() ** 2


class TestEveryLoss(RankTestCase):
    @on_ranks(1, 2, 3, 4)
    def test_every_exported_loss(self):
        for name in exported(losses):
            for counts in layouts(18, self.size):
                value = assert_wraps(self, make_loss(name), batch_for(name), counts)
                self.assertNotEqual(value, 0, name)

    @slow
    @on_ranks(1, 3)
    def test_own_code_in_chunks(self):
        with tiny_blocks():
            for name in BY_ANCHOR:
                assert_wraps(self, make_loss(name), labelled(), backend="pml")

    @slow
    @on_ranks(1, 3)
    def test_references(self):
        others = ("NCALoss", "IntraPairVarianceLoss", "LiftedStructureLoss", "DynamicSoftMarginLoss")
        for name, backend in itertools.product((*BY_ANCHOR, *others), ("auto", "pml")):
            assert_wraps(self, make_loss(name), with_references(labelled()), backend=backend)

    @slow
    @on_ranks(2)
    def test_arguments_that_are_the_same_object_mean_what_they_mean_in_pml(self):
        variants = [
            lambda loss, embeddings, labels, ref_emb: loss(embeddings, labels, None, ref_emb, labels),
            lambda loss, embeddings, labels, ref_emb: loss(embeddings, labels, None, ref_emb),
            lambda loss, embeddings, labels, ref_emb: loss(embeddings + ref_emb, labels.clone()),
            lambda loss, embeddings, labels, ref_emb: loss(
                x := embeddings + ref_emb, labels, None, x, labels
            ),
            lambda loss, embeddings, labels, ref_emb: loss(
                x := embeddings + ref_emb, labels, None, x, labels + 0
            ),
        ]
        batch = labelled() | {"ref_emb": randn(18, WIDTH, seed=9)}
        for name, efficient, number in itertools.product(("NTXentLoss", "NCALoss"), (False, True), range(5)):
            if (name, number) == ("NCALoss", 1):
                continue  # pml raises
            theirs, call = make_loss(name), variants[number]
            ours = DistributedLossWrapper(make_loss(name), efficient)
            assert_same_step(
                self,
                ours,
                theirs,
                batch,
                call_ours=lambda call=call, loss=ours, **b: call(loss, **b),
                call_theirs=lambda call=call, loss=theirs, **b: call(loss, **b),
            )

    @slow
    @on_ranks(3)
    def test_early_exits_are_decided_by_the_global_batch(self):
        label_sets = [[0], [0, 0], [0, 1], [0, 0, 0], [0, 0, 1], [0, 1, 2, 3], [0, 1, 2, 2, 3, 3]]
        for labels, name in itertools.product(label_sets, (*BY_ANCHOR, "ProxyNCALoss")):
            batch = {"embeddings": randn(len(labels), WIDTH), "labels": torch.tensor(labels, device=DEVICE)}
            reducer = None if name == "MarginLoss" else reducers.MeanReducer()
            for backend in ("blockwise", "pml") if name in FUSED else ("auto",):
                assert_wraps(self, make_loss(name, reducer=reducer), batch, modes=[True], backend=backend)

    @on_ranks(2)
    def test_an_empty_global_batch_gives_zero(self):
        for name, efficient in itertools.product(
            ("NTXentLoss", "MarginLoss", "ArcFaceLoss", "NCALoss"), (False, True)
        ):
            rows = randn(0, WIDTH).requires_grad_()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", errors.WholeBatchWarning)
                value = DistributedLossWrapper(make_loss(name), efficient)(rows, [])
            value.backward()
            self.assertEqual((value.item(), rows.grad.shape), (0, (0, WIDTH)))

    @slow
    @on_ranks(3)
    def test_random_shards_and_labels(self):
        def check(example):
            name, backend, counts, classes, seed = example
            batch = {
                "embeddings": randn(sum(counts), WIDTH, seed=seed),
                "labels": randint(classes, sum(counts), seed),
            }
            with tiny_blocks():
                assert_wraps(self, make_loss(name), batch, counts, backend=backend)

        shards = st.lists(st.integers(0, 6), min_size=self.size, max_size=self.size).filter(any)
        names, backends = st.sampled_from(BY_ANCHOR + BY_ROW), st.sampled_from(["auto", "pml"])
        for_all(self, st.tuples(names, backends, shards, st.integers(1, 4), st.integers(0, 999)), check, 80)


class TestOptions(RankTestCase):
    @slow
    @on_ranks(3)
    def test_distances(self):
        kinds = [
            distances.CosineSimilarity(),
            distances.CosineSimilarity(p=1),
            distances.DotProductSimilarity(normalize_embeddings=False),
            distances.LpDistance(p=1),
            distances.LpDistance(power=2, normalize_embeddings=False),
            distances.SNRDistance(),
        ]
        for distance, name in itertools.product(kinds, ("ContrastiveLoss", "NTXentLoss", "MarginLoss")):
            assert_wraps(self, make_loss(name, distance=distance), labelled())

    @slow
    @on_ranks(3)
    def test_reducers(self):
        kinds = [
            reducers.MeanReducer(),
            reducers.SumReducer(),
            reducers.AvgNonZeroReducer(),
            reducers.ThresholdReducer(low=0.1, high=2.5),
            reducers.ClassWeightedReducer(torch.tensor([0.5, 1.0, 3.0, 2.0])),
            reducers.PerAnchorReducer(),
            reducers.PerAnchorReducer(reducers.SumReducer()),
            reducers.PerAnchorReducer(aggregation_func=sum_of_row),
            SquaredMean(),
        ]
        names = (
            "ContrastiveLoss",
            "NTXentLoss",
            "SupConLoss",
            "MultiSimilarityLoss",
            "TripletMarginLoss",
            "ArcFaceLoss",
        )
        batch = labelled()
        batch["labels"][0] = 3  # an anchor without positives
        for reducer, name in itertools.product(kinds, names):
            if not (name == "TripletMarginLoss" and isinstance(reducer, reducers.PerAnchorReducer)):
                with tiny_blocks():
                    assert_wraps(self, make_loss(name, reducer=reducer), batch)
        each = reducers.MultipleReducers({"pos_loss": reducers.SumReducer()}, reducers.AvgNonZeroReducer())
        assert_wraps(self, losses.ContrastiveLoss(reducer=each), batch)
        repeats = miners.TripletMarginMiner()
        assert_wraps(self, losses.NTXentLoss(reducer=reducers.PerAnchorReducer()), batch, miner=repeats)

    @on_ranks(2)
    def test_do_nothing_reducer_returns_the_global_terms(self):
        loss, batch = losses.NTXentLoss(reducer=reducers.DoNothingReducer()), labelled()
        terms = DistributedLossWrapper(loss)(**sharded(self, batch))
        assert_close(terms["loss"]["losses"], loss(**batch)["loss"]["losses"])

    @slow
    @on_ranks(3)
    def test_regularizers(self):
        for name in (
            "LpRegularizer",
            "ZeroMeanRegularizer",
            "CenterInvariantRegularizer",
            "RegularFaceRegularizer",
        ):
            regularizer = getattr(regularizers, name)()
            for loss in ("SupConLoss", "MarginLoss", "ArcFaceLoss"):
                options = {"embedding_regularizer": regularizer, "embedding_reg_weight": 0.3}
                assert_wraps(self, make_loss(loss, **options), labelled(), layouts(18, self.size)[-1])
            options = {"weight_regularizer": regularizer, "reducer": reducers.SumReducer()}
            assert_wraps(self, make_loss("CosFaceLoss", **options), labelled(), layouts(18, self.size)[-1])
        sparse = regularizers.SparseCentersRegularizer(4, 10)
        assert_wraps(self, make_loss("SoftTripleLoss", weight_regularizer=sparse), labelled())

    @slow
    @on_ranks(3)
    def test_triplet_and_margin_options(self):
        options = [
            losses.TripletMarginLoss(swap=True),
            losses.TripletMarginLoss(smooth_loss=True),
            losses.TripletMarginLoss(triplets_per_anchor=3),
            losses.MarginLoss(triplets_per_anchor=2),
            losses.MarginLoss(learn_beta=True, nu=0.2),
            losses.MarginLoss(learn_beta=True, nu=0.2, num_classes=3),
        ]
        for loss, counts in itertools.product(options, layouts(18, self.size)):
            assert_wraps(self, loss, labelled(), counts)
            with tiny_blocks():
                assert_wraps(self, loss, labelled(), counts)

    @on_ranks(1, 3)
    def test_self_supervised(self):
        for name, symmetric in itertools.product(
            ("NTXentLoss", "TupletMarginLoss", "NCALoss"), (True, False)
        ):
            loss = losses.SelfSupervisedLoss(make_loss(name), symmetric)
            assert_wraps(self, loss, batch_for("SelfSupervisedLoss"), layouts(18, self.size)[-1])

    @on_ranks(2)
    def test_self_supervised_takes_its_second_view_by_position(self):
        theirs = make_loss("SelfSupervisedLoss")
        ours = DistributedLossWrapper(copy.deepcopy(theirs), True)
        by_position = lambda embeddings, ref_emb: ours(embeddings, ref_emb)  # noqa: E731
        assert_same_step(self, ours, theirs, batch_for("SelfSupervisedLoss"), call_ours=by_position)
        self.assertRaisesRegex(errors.InputError, "no labels", ours, **sharded(self, labelled()))

    @on_ranks(2)
    def test_tuples_do_not_stand_in_for_a_classifier_s_labels(self):
        for options in ({}, {"efficient": True}, {"sharded": True}):
            ours = DistributedLossWrapper(make_loss("ArcFaceLoss"), **options)
            with self.assertRaisesRegex(ValueError, "labels"):
                ours(randn(3, WIDTH), None, ([0], [1], [2]))

    @on_ranks(1, 3)
    def test_multiple_losses(self):
        names = (
            "MultiSimilarityLoss",
            "TripletMarginLoss",
            "ArcFaceLoss",
            "ContrastiveLoss",
            "NCALoss",
            "CircleLoss",
        )
        parts = [make_loss(name) for name in names]
        mined = [
            miners.MultiSimilarityMiner(),
            miners.BatchHardMiner(),
            miners.BatchEasyHardMiner(),
            miners.HDCMiner(),
        ]
        mined += [miners.DistanceWeightedMiner(), None]
        assert_wraps(self, losses.MultipleLosses(parts, mined, [1, 0.5, 2, 1, 0.1, 0.01]), labelled())
        inner = losses.MultipleLosses(parts[:2], weights=[2, 3])
        named = losses.MultipleLosses({"a": inner, "b": parts[3]}, {"b": mined[0]}, {"a": 0.5, "b": 2})
        assert_wraps(self, named, labelled())
        assert_wraps(self, losses.MultipleLosses(parts * 2), labelled())  # more totals than one header holds

    @on_ranks(3)
    def test_manifold_classes_are_gathered_like_labels(self):
        batch = batch_for("ManifoldLoss") | {"indices_tuple": randint(3, 18)}
        assert_wraps(self, make_loss("ManifoldLoss"), batch)

    @on_ranks(2)
    def test_a_loss_with_a_histogram_trains_for_more_than_one_step(self):
        ours, theirs = DistributedLossWrapper(losses.DynamicSoftMarginLoss()), losses.DynamicSoftMarginLoss()
        for seed in range(3):
            assert_same_step(self, ours, theirs, labelled(seed=seed))
            theirs.hist_ = theirs.hist_.detach()

    def test_statistics_are_recorded_when_asked_for(self):
        loss = losses.TripletMarginLoss(reducer=reducers.AvgNonZeroReducer(collect_stats=True))
        alone = copy.deepcopy(loss)
        DistributedLossWrapper(loss)(**labelled(80))
        alone(**labelled(80))
        self.assertEqual(loss.reducer.num_past_filter, alone.reducer.num_past_filter)


class TestSplitting(RankTestCase):
    @slow
    @on_ranks(2)
    def test_efficient_does_a_rank_s_share_of_the_work(self):
        self.require_peers()
        batch = labelled(64, 4)
        counts = [8, *[0] * (self.size - 2), 56]
        cosine = {"distance": distances.CosineSimilarity()}
        for name in (*BY_ANCHOR, *BY_ROW):
            loss = (
                make_loss(name, **cosine)
                if name in ("ContrastiveLoss", "TripletMarginLoss")
                else make_loss(name)
            )
            compute = type(loss).compute_loss
            with mock.patch.object(type(loss), "compute_loss", autospec=True, side_effect=compute) as spy:
                DistributedLossWrapper(loss, True, backend="pml")(**sharded(self, batch, counts))
            self.assertEqual(sum(len(call.args[1]) for call in spy.mock_calls), counts[self.rank], name)
            if name in FUSED:
                flops = {}
                for efficient in (False, True):
                    with FlopCounterMode(display=False) as counter:
                        DistributedLossWrapper(loss, efficient, backend="blockwise")(
                            **sharded(self, batch, counts)
                        )
                    flops[efficient] = counter.get_total_flops()
                self.assertGreater(flops[False], 0)
                self.assertLessEqual(flops[True], flops[False] * counts[self.rank] / 64, name)

    @on_ranks(2)
    def test_a_subclass_is_evaluated_whole_with_one_warning(self):
        self.require_peers()
        assert_wraps(self, CentredContrastive(), labelled())
        wrapper = DistributedLossWrapper(CentredContrastive(), efficient=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                wrapper(**sharded(self, labelled()))
        self.assertEqual([warning.category for warning in caught], [errors.WholeBatchWarning])
        self.assertIn("splits_by_anchor", str(caught[0].message))

    @on_ranks(3)
    def test_a_subclass_can_opt_in(self):
        self.assertIn("ScaledPairs: by rows", repr(DistributedLossWrapper(ScaledPairs(), True)))
        for counts in layouts(18, self.size):
            assert_wraps(self, ScaledPairs(), labelled(), counts)

    def test_one_process_is_silent(self):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for name in ("NCALoss", "NTXentLoss", "ArcFaceLoss"):
                assert_wraps(self, make_loss(name), labelled())
                DistributedLossWrapper(make_loss(name), True)(**labelled())

    def test_a_backend_that_cannot_serve_says_why(self):
        refusals = [
            (losses.AngularLoss(), "blockwise", "only NTXentLoss"),
            (CentredContrastive(), "blockwise", "no subclass"),
            (losses.NTXentLoss(distance=distances.SNRDistance()), "blockwise", "distance"),
            (losses.NTXentLoss(reducer=reducers.PerAnchorReducer()), "blockwise", "PerAnchorReducer"),
            (losses.TripletMarginLoss(), "triton", "no Triton kernel"),
            (losses.NTXentLoss(), "fastest", "must be one of"),
        ]
        for loss, backend, reason in refusals:
            with self.assertRaisesRegex(ValueError, reason):
                DistributedLossWrapper(loss, backend=backend)
        with self.assertRaisesRegex(errors.UnsupportedError, "indices_tuple"):
            DistributedLossWrapper(losses.NTXentLoss(), backend="blockwise")(
                **labelled(), indices_tuple=([0], [1], [2])
            )
        with self.assertRaises(TypeError):
            DistributedLossWrapper(torch.nn.MSELoss())


class TestParameters(RankTestCase):
    @on_ranks(3)
    def test_parameters_start_as_rank_0s(self):
        torch.manual_seed(self.rank)
        loss = losses.ArcFaceLoss(4, WIDTH)
        first = everyones(loss.W.detach().clone())[0]
        DistributedLossWrapper(loss, True)(**sharded(self, labelled()))
        self.assertTrue(torch.equal(loss.W, first))

    @slow
    @on_ranks(3)
    def test_learned_temperatures_and_margins(self):
        learned = {
            "NTXentLoss": "temperature",
            "SupConLoss": "temperature",
            "ContrastiveLoss": "neg_margin",
            "MultiSimilarityLoss": "beta",
            "TripletMarginLoss": "margin",
        }
        for (name, attribute), backend in itertools.product(learned.items(), ("blockwise", "pml")):
            for distance in (distances.CosineSimilarity(), distances.LpDistance()):
                loss = make_loss(
                    name, distance=distance, **{attribute: torch.nn.Parameter(torch.tensor(1.25))}
                )
                with tiny_blocks():
                    assert_wraps(self, loss, labelled(), layouts(18, self.size)[-1], backend=backend)

    @on_ranks(2)
    def test_a_temperature_computed_from_a_weight(self):
        gradients = []
        for wrap, batch in (
            (lambda loss: loss, labelled()),
            (lambda loss: DistributedLossWrapper(loss, True), None),
        ):
            log_temperature = torch.tensor(-1.0, dtype=torch.float64, requires_grad=True)
            wrap(losses.SupConLoss(log_temperature.exp()))(**batch or sharded(self, labelled())).backward()
            gradients.append(log_temperature.grad)
        assert_close(*gradients)

    @on_ranks(3)
    def test_second_derivatives_of_the_loss_s_own_code(self):
        def penalty_gradient(loss, batch, scale):
            batch = leaves(batch)
            (slope,) = torch.autograd.grad(loss(**batch), batch["embeddings"], create_graph=True)
            return torch.autograd.grad((slope / scale).square().sum(), batch["embeddings"])[0]

        expected = penalty_gradient(losses.SupConLoss(), labelled(), 1)
        for efficient in (False, True):
            ours = DistributedLossWrapper(losses.SupConLoss(), efficient, backend="pml")
            # The penalties are summed over the ranks, not averaged, so no factor of W remains.
            assert_close(penalty_gradient(ours, sharded(self, labelled()), self.size), shard(self, expected))

    def test_fused_losses_refuse_second_derivatives(self):
        for name in FUSED:
            batch = leaves(labelled())
            value = DistributedLossWrapper(make_loss(name), backend="blockwise")(**batch)
            with self.assertRaisesRegex(errors.UnsupportedError, "create_graph"):
                torch.autograd.grad(value, batch["embeddings"], create_graph=True)


def sum_of_row(terms, count):
    return terms.sum(1)
