"""The queue against pml's CrossBatchMemory on the global batch, and the corrections made to it."""

import copy
import itertools

import torch
from hypothesis import strategies as st
from pytorch_metric_learning import distances, losses, miners, reducers
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch.nn.parallel import DistributedDataParallel

from dml_dist import CrossBatchMemory, DistributedLossWrapper, errors
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    assert_same_step,
    for_all,
    labelled,
    layouts,
    leaves,
    randint,
    randn,
    shard,
    sharded,
    tiny_blocks,
    uneven,
)
from tests.helpers.queues import compared_without_own_copy, queues, state
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import BY_ANCHOR, FUSED, make_loss, make_miner


class NearestPositive(miners.BatchEasyHardMiner):
    pass


class Nearest(miners.BaseMiner):
    """Each anchor's nearest positive, with all its negatives."""

    def __init__(self, masks):
        super().__init__()
        self.masks, self.calls = masks, 0

    def mine(self, embeddings, labels, ref_emb, ref_labels):
        self.calls += 1
        positive, negative = self.masks(labels, ref_labels)
        nearest = self.distance(embeddings, ref_emb).masked_fill(~positive.bool(), torch.inf).min(1)
        (anchors,) = torch.where(nearest.values.isfinite())
        return anchors, nearest.indices[anchors], *torch.where(negative)


class BeyondTheMeanPositive(miners.BaseMiner):
    """The own copy would shift its limit without being selected."""

    def __init__(self, blank):
        super().__init__(distance=distances.CosineSimilarity())
        self.blank, self.calls = blank, 0

    def mine(self, embeddings, labels, ref_emb, ref_labels):
        self.calls += 1
        scores, same = self.distance(embeddings, ref_emb), labels[:, None] == ref_labels
        limit = self.blank(scores, ~same, 0).sum(1, keepdim=True) / same.sum(1, keepdim=True).clamp(min=1)
        return *torch.where(same), *torch.where(self.blank(scores, same, -torch.inf) > limit)


class TestAgainstPml(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_every_supported_loss(self):
        names = (*BY_ANCHOR, "NCALoss", "IntraPairVarianceLoss")
        for name, efficient in itertools.product(names, (False, True)):
            for backend in ("auto", "pml") if name in FUSED else ("auto",):
                ours, theirs = queues(make_loss(name), efficient=efficient, backend=backend)
                with tiny_blocks(200):
                    for step, counts in enumerate((layouts(10, self.size) * 3)[:3]):
                        assert_same_step(self, ours, theirs, labelled(10, seed=step), counts)
                        self.assertEqual(state(ours), state(theirs))

    @on_ranks(1, 2, 4)
    def test_a_wrapped_pml_queue(self):
        for efficient in (False, True):
            _, theirs = queues(losses.MarginLoss(learn_beta=True, nu=0.1))
            ours = DistributedLossWrapper(copy.deepcopy(theirs), efficient)
            for step in range(4):
                batch = labelled(10, seed=step) | (
                    {"enqueue_mask": randint(3, 10, step) > 0} if step % 2 else {}
                )
                assert_same_step(self, ours, theirs, batch)
                self.assertEqual(state(ours.loss), state(theirs))

    @on_ranks(2)
    def test_queues_inside_other_wrappers(self):
        inner, pml_queue = queues(losses.SupConLoss())
        theirs = losses.MultipleLosses([pml_queue, losses.ContrastiveLoss()], weights=[0.5, 2])
        for first in (inner, copy.deepcopy(pml_queue)):
            pml_queue.reset_queue()
            ours = DistributedLossWrapper(
                losses.MultipleLosses([first, losses.ContrastiveLoss()], weights=[0.5, 2]), True
            )
            for step in range(3):
                assert_same_step(self, ours, theirs, labelled(10, seed=step))
        inner, pml_queue = queues(losses.SupConLoss())
        assert_same_step(self, DistributedLossWrapper(inner), pml_queue, labelled())

    @slow
    @on_ranks(3)
    def test_random_shards_masks_and_sizes(self):
        def check(example):
            name, efficient, spare, steps = example
            ours, theirs = queues(
                make_loss(name), max(sum(counts) for counts, _, _ in steps) + spare, efficient=efficient
            )
            for counts, masked, seed in steps:
                batch = {
                    "embeddings": randn(sum(counts), WIDTH, seed=seed),
                    "labels": randint(3, sum(counts), seed),
                }
                if masked:
                    batch["enqueue_mask"] = randint(2, sum(counts), seed + 1).bool()
                    batch["enqueue_mask"][0] = True  # pml mishandles a mask that enqueues nothing
                with tiny_blocks():
                    assert_same_step(self, ours, theirs, batch, counts)
                self.assertEqual(state(ours), state(theirs))

        shards = st.lists(st.integers(0, 5), min_size=self.size, max_size=self.size).filter(
            lambda c: sum(c) > 1
        )
        steps = st.lists(
            st.tuples(shards, st.booleans(), st.integers(0, 10**6)),
            min_size=1,
            max_size=4,
            unique_by=lambda s: s[2],
        )
        for_all(self, st.tuples(st.sampled_from(FUSED), st.booleans(), st.integers(0, 9), steps), check, 40)

    @slow
    @on_ranks(2)
    def test_miners_that_judge_each_tuple_alone(self):
        for name, miner in itertools.product(
            ("ContrastiveLoss", "MarginLoss", "NCALoss"),
            ("PairMarginMiner", "TripletMarginMiner", "AngularMiner"),
        ):
            ours, theirs = queues(make_loss(name), miner=make_miner(miner))
            for step in range(3):
                assert_same_step(self, ours, theirs, labelled(10, seed=step))

    @on_ranks(3)
    def test_given_indices_are_queue_slots_added_to_the_mined_ones(self):
        batch, counts = labelled(10), uneven(10, self.size)
        triplets = tuple(part[::7] for part in lmu.get_all_triplets_indices(batch["labels"]))
        start = sum(counts[: self.rank])
        own = (triplets[0] >= start) & (triplets[0] < start + counts[self.rank])
        local = triplets[0][own] - start, triplets[1][own], triplets[2][own]
        for name, efficient in itertools.product(
            ("NTXentLoss", "TripletMarginLoss", "NCALoss"), (False, True)
        ):
            ours, theirs = queues(make_loss(name), efficient=efficient)
            assert_same_step(
                self,
                ours,
                theirs,
                batch,
                call_ours=lambda queue=ours, **b: queue(**b, indices_tuple=local),
                call_theirs=lambda queue=theirs, **b: queue(**b, indices_tuple=triplets),
            )


class TestCorrections(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_a_miner_never_sees_the_own_copy(self):
        dot = distances.DotProductSimilarity(normalize_embeddings=False)
        kinds = [make_miner(name) for name in ("MultiSimilarityMiner", "PairMarginMiner", "BatchHardMiner")]
        kinds += [miners.MultiSimilarityMiner(distance=dot), miners.BatchHardMiner(distance=dot)]
        pairings = list(itertools.product(FUSED, kinds, ("blockwise",)))
        pairings += itertools.product(
            ["MultiSimilarityLoss", "NCALoss"],
            [*kinds, miners.BatchEasyHardMiner(), NearestPositive()],
            ["pml"],
        )
        for name, miner, backend in pairings:
            ours, theirs = queues(make_loss(name), 17, miner, backend=backend)
            for step in range(2):
                with tiny_blocks():
                    batch = labelled(10, classes=7 - 4 * step, seed=step)
                    assert_same_step(self, ours, theirs, batch, call_theirs=compared_without_own_copy(theirs))

    @slow
    @on_ranks(2)
    def test_a_user_s_miner_is_called_once_if_its_masks_can_hide_the_own_copy(self):
        for masks, once in (
            (lmu.get_matches_and_diffs, True),
            (lambda y, z: (same := y[:, None] == z[None, :], ~same), True),
            (lambda y, z: (y.unsqueeze(1) == z.unsqueeze(0), y[:, None] != z), True),
            (lambda y, z: (same := y.view(-1, 1).eq(z.view(1, -1)), 1 - same.float()), True),
            (lambda y, z: (same := torch.eq(y[:, None], z), same.logical_not()), True),
            (lambda y, z: (same := y[:, None] == z, (same * 1.0 - 1).abs()), False),
            (lambda y, z: (same := (y[:, None] - z) == 0, ~same), False),
        ):
            ours, theirs = queues(losses.ContrastiveLoss(), miner=Nearest(masks))
            theirs.miner = Nearest(masks)
            for step in range(3):
                batch = labelled(10, classes=7, seed=step)
                assert_same_step(self, ours, theirs, batch, call_theirs=compared_without_own_copy(theirs))
            self.assertEqual(ours.miner.calls == 3, once)

    @on_ranks(2)
    def test_a_mask_that_blanks_out_cells_blanks_the_own_copy_too(self):
        def assigned(scores, mask, value):
            scores = scores.clone()
            scores[mask] = value
            return scores

        blanks = [torch.masked_fill, assigned, lambda scores, mask, value: torch.where(mask, value, scores)]
        blanks.append(lambda scores, mask, value: torch.where(~mask, scores, value))
        for blank in blanks:
            ours, theirs = queues(losses.ContrastiveLoss(), miner=BeyondTheMeanPositive(blank))
            theirs.miner = BeyondTheMeanPositive(blank)
            for step in range(3):
                batch = labelled(10, classes=4, seed=step)
                assert_same_step(self, ours, theirs, batch, call_theirs=compared_without_own_copy(theirs))
            self.assertEqual(ours.miner.calls, 3)

    @on_ranks(2)
    def test_miners_over_the_whole_batch_never_see_the_own_copy(self):
        # In an empty queue the first batch sits in its own order, so pml's in-batch miner is the oracle.
        for name, efficient in itertools.product(("HDCMiner", "UniformHistogramMiner"), (False, True)):
            miner, loss = make_miner(name), losses.ContrastiveLoss()

            def in_batch(embeddings, labels, miner=miner, loss=loss):
                return loss(embeddings, labels, miner(embeddings, labels), embeddings.detach(), labels)

            ours, _ = queues(loss, miner=miner, efficient=efficient)
            assert_same_step(self, ours, loss, labelled(), call_theirs=in_batch)

    @on_ranks(2)
    def test_one_row_batches(self):
        for name in ("ContrastiveLoss", "NTXentLoss", "TupletMarginLoss"):
            ours, theirs = queues(make_loss(name, reducer=reducers.MeanReducer()), 4)
            for step in range(6):
                batch = {
                    "embeddings": randn(1, WIDTH, seed=step),
                    "labels": torch.tensor([step % 2], device=DEVICE),
                }
                assert_same_step(self, ours, theirs, batch, call_theirs=compared_without_own_copy(theirs))

    @on_ranks(2)
    def test_only_the_mode_decides_whether_a_call_writes(self):
        ours, theirs = queues(losses.SupConLoss(), 14)
        assert_same_step(self, ours, theirs, labelled(10))
        before = state(ours)
        assert_same_step(self, ours.eval(), copy.deepcopy(theirs), labelled(10, seed=1))
        self.assertEqual(state(ours), before)

        ours.enqueue(**sharded(self, labelled(3, seed=2)))
        theirs(**labelled(3, seed=2))
        with torch.no_grad():
            ours.train()(**sharded(self, labelled(5, seed=3)))
            theirs(**labelled(5, seed=3))
        self.assertEqual(state(ours), state(theirs))
        ours.reset_queue()
        self.assertEqual(state(ours), state(queues(losses.SupConLoss(), 14)[0]))
        self.assertEqual(ours.embedding_memory.dtype, torch.float64)

    @on_ranks(2)
    def test_a_mask_that_enqueues_nothing(self):
        for name in ("ContrastiveLoss", "MarginLoss", "NCALoss"):
            ours, theirs = queues(make_loss(name))
            batch = labelled(8) | {"enqueue_mask": torch.zeros(8, dtype=torch.bool, device=DEVICE)}
            self.assertEqual(ours(**sharded(self, batch)).item(), 0)
            assert_same_step(self, ours, theirs, labelled(10, seed=1))
            references = {"ref_emb": theirs.embedding_memory[:10], "ref_labels": theirs.label_memory[:10]}
            plain = lambda embeddings, labels, f=theirs.loss, r=references, **_: f(embeddings, labels, **r)  # noqa: E731
            assert_same_step(self, ours, theirs, batch, call_theirs=plain)
            self.assertEqual(state(ours), state(theirs))

    @on_ranks(3)
    def test_a_non_finite_row_spoils_the_step_everywhere_and_is_not_enqueued(self):
        for name, efficient, bad in itertools.product(
            ("ContrastiveLoss", "MarginLoss"), (False, True), (torch.nan, torch.inf)
        ):
            ours, _ = queues(make_loss(name), miner=miners.BatchHardMiner(), efficient=efficient)
            ours(**sharded(self, labelled(10)))
            before, batch = state(ours), labelled(10, seed=1)
            batch["embeddings"][-1, 0] = bad
            own = leaves(sharded(self, batch))
            value = ours(**own)
            value.backward()
            self.assertTrue(value.isnan() and own["embeddings"].grad.isnan().all())
            self.assertEqual(state(ours), before)

    def test_a_row_that_overflows_the_storage_is_not_enqueued(self):
        ours = CrossBatchMemory(losses.NTXentLoss(), WIDTH, 20).half()
        self.assertTrue(ours(1e6 * randn(4, WIDTH), [0, 0, 1, 1]).isnan())
        with self.assertWarnsRegex(UserWarning, "wrote nothing"):
            ours.enqueue(1e6 * randn(4, WIDTH), [0, 0, 1, 1])
        self.assertEqual(ours.queue_idx, 0)

    @on_ranks(2)
    def test_several_forwards_then_one_backward(self):
        dot = {"distance": distances.DotProductSimilarity(normalize_embeddings=False)}
        kinds = [
            losses.NTXentLoss(1.0, **dot),
            losses.AngularLoss(),
            losses.NCALoss(**dot),
            losses.TripletMarginLoss(**dot),
        ]
        for loss, backend in itertools.product(kinds, ("auto", "pml")):
            ours, theirs = queues(loss, 12, backend=backend, efficient=not isinstance(loss, losses.NCALoss))
            wholes = [leaves(labelled(10, seed=step)) for step in range(3)]
            owns = [leaves(sharded(self, batch)) for batch in wholes]
            sum(ours(**own) for own in owns).backward()
            for whole, own in zip(wholes, owns, strict=True):
                theirs(**whole).backward()
                assert_close(own["embeddings"].grad, self.size * shard(self, whole["embeddings"].grad))

    @on_ranks(2)
    def test_per_anchor_reducer_gives_the_mean_of_each_anchor_s_mean(self):
        ours, theirs = queues(losses.NTXentLoss(reducer=reducers.PerAnchorReducer()))
        theirs.loss.reducer = reducers.DoNothingReducer()

        def by_hand(**batch):
            entry = theirs(**batch)["loss"]
            return sum(entry["losses"][entry["indices"][0] == row].mean() for row in range(10)) / 10

        for step in range(3):
            assert_same_step(self, ours, theirs, labelled(10, seed=step), call_theirs=by_hand)

    def test_losses_that_a_queue_gets_wrong_are_refused(self):
        custom = reducers.PerAnchorReducer(aggregation_func=lambda terms, count: terms.sum(1))
        for loss, reason in (
            (losses.TripletMarginLoss(swap=True), "swap=True"),
            (losses.LiftedStructureLoss(), "queue slot"),
            (losses.NTXentLoss(reducer=custom), "PerAnchorReducer"),
        ):
            with self.assertRaisesRegex(errors.UnsupportedError, reason):
                CrossBatchMemory(loss, WIDTH)
            with self.assertRaisesRegex(errors.UnsupportedError, reason):
                DistributedLossWrapper(losses.CrossBatchMemory(loss, WIDTH))
        with self.assertRaisesRegex(errors.UnsupportedError, "references"):
            CrossBatchMemory(make_loss("ProxyNCALoss"), WIDTH)

    def test_storage_keeps_the_module_s_dtype(self):
        for wrapped in (False, True):
            ours = (losses.CrossBatchMemory if wrapped else CrossBatchMemory)(losses.NTXentLoss(), WIDTH, 20)
            for dtype in (torch.bfloat16, torch.float64):
                (DistributedLossWrapper(ours) if wrapped else ours)(
                    randn(4, WIDTH, dtype=dtype), [0.0, 0.0, 1.0, 1.0]
                )
                self.assertEqual(
                    (ours.embedding_memory.dtype, ours.label_memory.dtype), (torch.float32, torch.int64)
                )

    def test_a_wrapped_queue_s_own_mode_counts(self):
        for queue in queues(losses.SupConLoss()):
            DistributedLossWrapper(queue.eval())(**labelled())
            self.assertEqual(queue.queue_idx, 0)

    def test_large_labels_stay_distinct(self):
        batch = labelled()
        small, large = (
            queues(losses.SupConLoss())[0](batch["embeddings"], batch["labels"] + k) for k in (0, 2**62)
        )
        self.assertEqual(small, large)

    @on_ranks(2)
    def test_ddp_does_not_broadcast_the_queue(self):
        model = torch.nn.ModuleList([torch.nn.Linear(2, 2), CrossBatchMemory(losses.NTXentLoss(), WIDTH)]).to(
            DEVICE
        )
        model[1].embedding_memory.fill_(self.rank)
        self.assertEqual(list(DistributedDataParallel(model).buffers()), [])
        self.assertEqual(model[1].embedding_memory.unique().item(), self.rank)
