"""Repeated rows count once, and no real row is dropped."""

import functools

import numpy as np
import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DistributedSampler

import dml_dist
from dml_dist import errors, evaluate_retrieval, evaluate_verification
from tests.helpers.formulas import plain_ranking
from tests.helpers.oracle import assert_close, randint, randn, shard, sharded
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.retrieval import data, expected


def hit_rate(queries, labels, references, ref_labels, k):
    nothing = torch.zeros(len(queries), len(references), dtype=torch.bool, device=queries.device)
    indices = plain_ranking(queries, references, nothing, True)[1][:, :k]
    return (ref_labels[indices] == labels[:, None]).any(1).double().mean().item()


def as_accelerate_deals(case, rows, batch_size):
    batches = BatchSampler(range(rows), batch_size, drop_last=False)
    return [index for batch in BatchSamplerShard(batches, case.size, case.rank) for index in batch]


class TestRepeats(RankTestCase):
    @on_ranks(2, 3)
    def test_a_loader_s_padding_counts_once_without_ids(self):
        queries, references = data(61, 12), data(47, 5, seed=1)
        wanted, wanted_of_both = expected(queries), expected(queries, references)
        for deal in (
            lambda rows: list(DistributedSampler(range(rows), self.size, self.rank)),
            *(functools.partial(as_accelerate_deals, self, batch_size=size) for size in (4, 10, 14, 64)),
        ):
            own = [each[deal(len(each))] for side in (queries, references) for each in side.values()]
            own[0] = own[0] + 1e-12 * randn(*own[0].shape, seed=self.rank)  # other batches round differently
            assert_close(evaluate_retrieval(*own[:2]), wanted)
            assert_close(evaluate_retrieval(*own), wanted_of_both)

    @on_ranks(2)
    def test_padding_that_half_precision_has_rounded_differently(self):
        rows, labels = randn(61, 32).float(), randint(12, 61)
        own, count = as_accelerate_deals(self, 61, 4), 61 // self.size
        rounded = torch.cat([rows[own[:count]], rows[own[count:]].bfloat16()])
        self.assertEqual(*(evaluate_retrieval(rounded, labels[own], ids=ids) for ids in (None, own)))

    @on_ranks(1, 3)
    def test_gathered_rows_and_the_queries_as_references(self):
        batch = data(61, 12)
        rows, labels = batch.values()
        own_rows, own_labels = sharded(self, batch).values()
        order = torch.randperm(61, generator=torch.Generator().manual_seed(self.rank))
        for arguments in (
            (rows, labels),
            (rows[order], labels[order]),
            (rows, labels, rows, labels),
            (own_rows, own_labels, own_rows),
            (own_rows, own_labels, own_rows, own_labels.clone()),
            (own_rows.cpu().numpy(), own_labels.cpu().numpy()),
        ):
            assert_close(evaluate_retrieval(*arguments), expected(batch))

    @on_ranks(1, 3)
    def test_true_duplicates_stay(self):
        labels = torch.arange(60, device=DEVICE) % 5
        tight = {"embeddings": randn(5, 6)[labels] + 1e-3 * randn(60, 6, seed=1), "labels": labels}
        duplicated = data(60, 12)
        for each in duplicated.values():
            each[[19, 25, 39, 59]] = each[[3, 4, 4, 30]]  # some of them at the end of a rank
        views = data(20, 20)["embeddings"].repeat(3, 1) + 0.005 * randn(60, 6, seed=2)
        for batch in (duplicated, tight, {"embeddings": views, "labels": torch.arange(60) % 20}):
            own = [each.tensor_split(self.size)[self.rank] for each in batch.values()]
            ids = dml_dist.global_arange(len(own[0]))
            self.assertEqual(evaluate_retrieval(*own), evaluate_retrieval(*own, ids=ids))

    @on_ranks(2)
    def test_ids_that_number_each_rank_s_rows_are_refused(self):
        self.require_peers()
        rows, labels = sharded(self, data(20, 7)).values()
        ids, relevance = torch.arange(len(rows)), {0: {1}}
        for options in ({"labels": labels}, {"labels": 0 * labels}, {"relevance": relevance}):
            with self.assertRaisesRegex(errors.InputError, "same id.*global_arange"):
                evaluate_retrieval(rows, ids=ids, **options)

    @on_ranks(3)
    def test_each_caption_with_its_image(self):
        for captions_per_image, images in ((self.size, 20), (5, 19)):  # ranks with the same images; padding
            labels = torch.arange(images, device=DEVICE).repeat_interleave(captions_per_image)
            pictures = randn(images, 6)[labels]
            captions = pictures + randn(len(labels), 6, seed=1)
            own = list(DistributedSampler(labels, self.size, self.rank, shuffle=False))
            for queries, references in ((captions, pictures), (pictures, captions)):
                metrics = evaluate_retrieval(queries[own], labels[own], references[own], labels[own])
                assert_close(metrics["recall_at_5"], hit_rate(queries, labels, references, labels, 5))

    @slow
    @on_ranks(2)
    def test_codes_are_kept_or_refused(self):
        self.require_peers()
        refusals = 0
        for seed in range(40):
            labels = randint(4, 12 * self.size, seed)
            codes = (randn(4, 4)[labels] + 0.3 * randn(len(labels), 4, seed=seed)).sign()
            own = [each.tensor_split(self.size)[self.rank] for each in (codes, labels)]
            with_ids = evaluate_retrieval(*own, ids=dml_dist.global_arange(12))
            try:
                self.assertEqual(evaluate_retrieval(*own), with_ids)
            except errors.InputError as error:
                self.assertIn("passing ids", str(error))
                refusals += 1
        self.assertTrue(0 < refusals < 20, refusals)

    @on_ranks(2)
    def test_ranks_with_equal_rows_that_may_be_data_are_refused(self):
        self.require_peers()
        labels, ids = torch.arange(15, device=DEVICE) % 5, dml_dist.global_arange(15)
        codes, collapsed = randn(5, 16).sign()[labels], randn(1, 16).repeat(15, 1)
        for rows in (codes, collapsed):
            for evaluate in (evaluate_retrieval, evaluate_verification):
                self.assertRaisesRegex(errors.InputError, "or data.*passing ids", evaluate, rows, labels)
        self.assertEqual(evaluate_retrieval(codes, labels, ids=ids)["precision_at_5"], 1)
        self.assertLess(evaluate_retrieval(collapsed, labels, ids=ids)["precision_at_5"], 0.3)

    @on_ranks(2)
    def test_one_side_on_every_rank(self):
        self.require_peers()
        queries, references = data(30, 5), data(21, 5, seed=1)
        wanted = expected(queries, references)
        assert_close(evaluate_retrieval(*queries.values(), *sharded(self, references).values()), wanted)
        arguments = *sharded(self, queries).values(), *references.values()
        self.assertRaisesRegex(errors.InputError, "passing ref_ids", evaluate_retrieval, *arguments)
        assert_close(evaluate_retrieval(*arguments, ref_ids=range(21)), wanted)

    @on_ranks(3)
    def test_padding_among_a_few_true_duplicates(self):
        batch = data(301, 12)
        for each in batch.values():
            each[100] = each[200]
        own = list(DistributedSampler(range(301), self.size, self.rank, shuffle=False))
        rows, labels = (each[own] for each in batch.values())
        assert_close(evaluate_retrieval(rows, labels), evaluate_retrieval(rows, labels, ids=own))


class TestOwnRows(RankTestCase):
    @on_ranks(1, 2)
    def test_queries_among_the_references_need_ids(self):
        gallery = data(60, 7)
        queries, numbers = {name: each[10:40] for name, each in gallery.items()}, torch.arange(60)
        arguments = *sharded(self, queries).values(), *sharded(self, gallery).values()
        for options in ({}, {"normalize": False}):
            with self.assertRaisesRegex(errors.InputError, "ids, ref_ids and skip_own_id"):
                evaluate_retrieval(*arguments, **options)
        self.assertRaisesRegex(errors.InputError, "no ref_emb", evaluate_verification, *arguments)
        ids = {"ids": shard(self, numbers[10:40]), "ref_ids": shard(self, numbers)}
        own_copies = (numbers[10:40, None] == numbers).to(DEVICE)
        nearest = plain_ranking(queries["embeddings"], gallery["embeddings"], own_copies, True)[1][:, 0]
        wanted = (gallery["labels"][nearest] == queries["labels"]).double().mean().item()
        assert_close(evaluate_retrieval(*arguments, **ids, skip_own_id=True)["precision_at_1"], wanted)

    @on_ranks(1, 2)
    def test_a_student_that_is_its_teacher_s_copy(self):
        rows, labels = shard(self, randn(20, 6)), shard(self, torch.arange(20))
        arguments = rows, labels, rows.clone(), labels
        self.assertRaisesRegex(errors.InputError, "only equal in value", evaluate_retrieval, *arguments)
        self.assertEqual(evaluate_retrieval(*arguments, ids=labels, ref_ids=labels + 20)["recall_at_1"], 1)

    @on_ranks(1, 3)
    def test_with_ids_equal_scores_go_to_the_lower_id(self):
        queries, references = randn(40, 3).sign(), randn(50, 3, seed=1).sign()
        labels, ref_labels = randint(9, 40), randint(9, 50, seed=1)
        dealt = torch.randperm(50, generator=torch.Generator().manual_seed(0))[self.rank :: self.size]
        for ids in (np.arange(50) - 7, np.array([f"d{n}" for n in range(50)])):
            order = ids.argsort().tolist()
            metrics = evaluate_retrieval(
                shard(self, queries),
                shard(self, labels),
                references[dealt],
                ref_labels[dealt],
                ids=shard(self, torch.arange(100, 140)),
                ref_ids=ids[dealt.numpy()],
                full_ranking=True,
            )
            in_order = [shard(self, each[order]) for each in (references, ref_labels)]
            by_position = evaluate_retrieval(
                shard(self, queries),
                shard(self, labels),
                *in_order,
                ids=shard(self, torch.arange(100, 140)),
                ref_ids=shard(self, torch.arange(50)),
                full_ranking=True,
            )
            assert_close(metrics, by_position)
            wanted = hit_rate(queries, labels, references[order], ref_labels[order], 5)
            assert_close(metrics["recall_at_5"], wanted)

    @on_ranks(1, 3)
    def test_labels_may_be_strings(self):
        batch = data(30, 5)
        rows, labels = sharded(self, batch, [0] * (self.size - 1) + [30]).values()
        names = [f"class {label}" for label in labels.tolist()]
        for given in (names, np.array(names)):
            assert_close(evaluate_retrieval(rows, given), expected(batch))
        self.assertEqual(*(evaluate_verification(rows, each, far=0.1) for each in (names, labels)))
