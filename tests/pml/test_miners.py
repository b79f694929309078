"""Wrapped miners, and index tuples from any source."""

import copy
import itertools
import warnings

import torch
from pytorch_metric_learning import distances, losses, miners, reducers

from dml_dist import DistributedLossWrapper, DistributedMinerWrapper, errors
from tests.helpers.oracle import (
    as_lists,
    assert_same_step,
    assert_wraps,
    everyones,
    labelled,
    layouts,
    sharded,
    tiny_blocks,
    uneven,
    with_references,
)
from tests.helpers.queues import queues
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.zoo import BY_ANCHOR, BY_ROW, exported, make_loss, make_miner


def own_first(counts, rank):
    shards = [part.tolist() for part in torch.arange(sum(counts)).split(counts)]
    return [*shards.pop(rank), *itertools.chain(*shards)]


class TestMiners(RankTestCase):
    def assert_selects_the_same(self, miner, batch, counts):
        torch.manual_seed(1)
        expected = as_lists(miner(**batch))
        ref_counts = uneven(len(batch["ref_emb"]), self.size)[::-1] if "ref_emb" in batch else counts
        for efficient in (False, True):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", errors.WholeBatchWarning)
                torch.manual_seed(1 + self.rank)
                mined = DistributedMinerWrapper(miner, efficient)(**sharded(self, batch, counts))
                found = as_lists(mined, own_first(counts, self.rank), own_first(ref_counts, self.rank))
                if efficient:
                    found = [sorted(itertools.chain(*parts)) for parts in zip(*everyones(found), strict=True)]
                self.assertEqual(found, expected)

    @on_ranks(1, 2, 4)
    def test_every_exported_miner(self):
        for name, counts in itertools.product(exported(miners), layouts(18, self.size)):
            self.assert_selects_the_same(make_miner(name), labelled(), counts)
            if name != "EmbeddingsAlreadyPackagedAsTriplets":
                self.assert_selects_the_same(make_miner(name), with_references(labelled()), counts)

    @slow
    @on_ranks(3)
    def test_an_anchor_s_own_copy_is_never_a_candidate(self):
        batch = labelled()
        batch["labels"][[0, 9]] = torch.tensor([7, 8]).to(batch["labels"])  # their only match is themselves
        dot = distances.DotProductSimilarity(normalize_embeddings=False)
        kinds = [miners.BatchHardMiner(distance=dot), miners.MultiSimilarityMiner(distance=dot)]
        kinds += [miners.MultiSimilarityMiner(0.5, distance=distances.LpDistance())]
        for positive, negative in itertools.product(("easy", "semihard", "hard", "all"), repeat=2):
            if {positive, negative} not in ({"semihard"}, {"semihard", "all"}):
                kinds.append(miners.BatchEasyHardMiner(positive, negative))
        with tiny_blocks():
            for miner in kinds:
                self.assert_selects_the_same(miner, batch, layouts(18, self.size)[-1])

    @on_ranks(2)
    def test_row_wise_miners_see_own_anchors_only(self):
        for name in ("BatchEasyHardMiner", "MultiSimilarityMiner", "PairMarginMiner", "TripletMarginMiner"):
            miner, seen = make_miner(name), []
            miner.register_forward_pre_hook(lambda _, arguments, seen=seen: seen.append(len(arguments[0])))
            own = sharded(self, labelled())
            mined = DistributedMinerWrapper(miner, True)(emb=own["embeddings"], labels=own["labels"])
            self.assertEqual(sum(seen), len(own["labels"]))
            self.assertEqual(miner.num_triplets if len(mined) == 3 else miner.num_pos_pairs, len(mined[0]))

    @slow
    @on_ranks(3)
    def test_mined_losses(self):
        names = (*BY_ANCHOR, *BY_ROW, "NCALoss", "ProxyAnchorLoss", "FastAPLoss")
        for name, miner in itertools.product(names, ("MultiSimilarityMiner", "BatchHardMiner")):
            assert_wraps(
                self, make_loss(name), labelled(), layouts(18, self.size)[-1], miner=make_miner(miner)
            )
        assert_wraps(self, losses.NPairsLoss(), labelled(), miner=miners.MultiSimilarityMiner())
        with tiny_blocks():
            for name, miner in itertools.product(("NTXentLoss", "TripletMarginLoss"), exported(miners)):
                assert_wraps(self, make_loss(name), labelled(), miner=make_miner(miner))
        assert_wraps(self, losses.NTXentLoss(), with_references(labelled()), miner=miners.BatchHardMiner())

    def assert_mines_inside(self, loss, miner, batch, counts=None, **options):
        theirs = copy.deepcopy(loss).to(DEVICE, torch.float64)
        for efficient in (False, True):
            ours = DistributedLossWrapper(
                copy.deepcopy(theirs), efficient, miner=copy.deepcopy(miner), **options
            )
            call = lambda **b: theirs(b["embeddings"], b["labels"], miner(**b), *[*b.values()][2:])  # noqa: E731
            assert_same_step(self, ours, theirs, batch, counts, call_theirs=call)
        return ours

    @slow
    @on_ranks(1, 3)
    def test_a_miner_inside_the_wrapper(self):
        several = losses.MultipleLosses([losses.TripletMarginLoss(), make_loss("ArcFaceLoss")])
        for name in exported(miners):
            for loss in (losses.MultiSimilarityLoss(), losses.TripletMarginLoss(), losses.NCALoss(), several):
                miner = make_miner(name)
                ours = self.assert_mines_inside(loss, miner, labelled(), layouts(18, self.size)[-1])
                for count in ("num_triplets", "num_pos_pairs", "num_neg_pairs"):
                    self.assertEqual(
                        getattr(ours.miner, count, 0), getattr(miner, count, 0), (name, loss, count)
                    )
        for name in ("MultiSimilarityMiner", "BatchHardMiner", "TripletMarginMiner"):
            self.assert_mines_inside(
                losses.TripletMarginLoss(), make_miner(name), with_references(labelled())
            )
        with self.assertRaisesRegex(errors.InputError, "indices_tuple"):
            ours(**sharded(self, labelled()), indices_tuple=([0], [1], [2]))
        with self.assertRaisesRegex(errors.UnsupportedError, "to the queue"):
            DistributedLossWrapper(make_loss("CrossBatchMemory"), miner=miner)

    @slow
    @on_ranks(2)
    def test_the_triplet_miner_is_fused_in_all_its_modes(self):
        modes, cosine = ("all", "hard", "semihard", "easy"), {"distance": distances.CosineSimilarity()}
        settings = [(0.05, None, {}), (0.4, reducers.MeanReducer(), cosine), (0.2, reducers.SumReducer(), {})]
        for mode, (margin, reducer, options), indexed in itertools.product(modes, settings, (False, True)):
            loss = losses.TripletMarginLoss(margin, reducer=reducer, **options)
            miner = miners.TripletMarginMiner(0.2, mode, **options)
            with tiny_blocks(indexed=indexed):
                ours = self.assert_mines_inside(loss, miner, labelled(), backend="blockwise")
                self.assertEqual(ours.miner.num_triplets, miner.num_triplets)
                pair = queues(loss, miner=miner, backend="blockwise")
                for step in range(2):
                    assert_same_step(self, *pair, labelled(13, seed=step))

    @on_ranks(3)
    def test_the_two_efficient_flags_need_not_match(self):
        miner, theirs = miners.TripletMarginMiner(), losses.TripletMarginLoss()
        for efficient in (False, True):
            ours, our_miner = (
                DistributedLossWrapper(theirs, efficient),
                DistributedMinerWrapper(miner, not efficient),
            )
            assert_same_step(
                self,
                ours,
                theirs,
                labelled(),
                call_ours=lambda loss=ours, m=our_miner, **b: loss(
                    b["embeddings"], None, [t.tolist() for t in m(**b)]
                ),
                call_theirs=lambda **b: theirs(**b, indices_tuple=miner(**b)),
            )

    @on_ranks(3)
    def test_an_unwrapped_miner_s_local_indices(self):
        miner, theirs, counts = (
            miners.PairMarginMiner(0.5, 1.5),
            losses.ContrastiveLoss(),
            uneven(30, self.size),
        )

        def mined_rank_by_rank(embeddings, labels):
            shards = zip(
                embeddings.split(counts),
                labels.split(counts),
                itertools.accumulate([0, *counts]),
                strict=False,
            )
            found = [[part + start for part in miner(rows, ids)] for rows, ids, start in shards]
            return theirs(embeddings, labels, tuple(map(torch.cat, zip(*found, strict=True))))

        for efficient in (False, True):
            ours = DistributedLossWrapper(theirs, efficient)
            local = lambda loss=ours, **b: loss(**b, indices_tuple=miner(**b))  # noqa: E731
            assert_same_step(
                self, ours, theirs, labelled(30), call_ours=local, call_theirs=mined_rank_by_rank
            )
