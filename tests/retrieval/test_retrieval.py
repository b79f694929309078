"""evaluate_retrieval against pml's AccuracyCalculator."""

import contextlib
import io
import itertools
import math
import warnings
from unittest import mock

import pytrec_eval
import torch
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from torch.nn.functional import normalize
from torch.utils.data import DistributedSampler

import dml_dist
from dml_dist import errors, evaluate_retrieval
from dml_dist.retrieval import search as searching
from tests.helpers.allocations import Allocations
from tests.helpers.formulas import plain_ranking
from tests.helpers.oracle import assert_close, everyones, layouts, randint, randn, shard, sharded, tiny_blocks
from tests.helpers.ranks import RankTestCase, on_ranks, slow
from tests.helpers.retrieval import by_trec_eval, data, expected


def by_a_plain_sort(queries, references, grades, left_out, cosine, cutoffs):
    """trec_eval is given places for scores, since it breaks ties in its own way."""
    indices = plain_ranking(queries, references, left_out, cosine)[1].tolist()
    run = {str(q): {str(r): -float(n) for n, r in enumerate(row) if r >= 0} for q, row in enumerate(indices)}
    judged = {
        str(q): {str(r): g for r, g in enumerate(row) if g}
        for q, row in enumerate(grades.tolist())
        if any(row)
    }
    names = {"mean_average_precision": "map", "r_precision": "Rprec", "precision_at_1": "P_1"}
    for k in cutoffs:
        names |= {f"ndcg_at_{k}": f"ndcg_cut_{k}", f"trec_recall_at_{k}": f"recall_{k}"}
        names |= {f"precision_at_{k}": f"P_{k}", f"map_at_{k}": f"map_cut_{k}"}
    found = pytrec_eval.RelevanceEvaluator(judged, set(names.values())).evaluate(run).values()
    return {ours: sum(query[theirs] for query in found) / len(found) for ours, theirs in names.items()}


class TestProtocols(RankTestCase):
    @on_ranks(3)
    def test_euclidean_distances_give_what_pml_s_calculator_does(self):
        batch = data(60, 7)
        batch["embeddings"] = (batch["embeddings"] * (1 + randint(3, 60, 4)[:, None])).float()
        names = ("precision_at_1", "r_precision", "mean_average_precision_at_r", "mean_average_precision")
        calculator = AccuracyCalculator(names, device=torch.device("cpu"))
        wanted = calculator.get_accuracy(batch["embeddings"].cpu(), batch["labels"].cpu())
        options = {"normalize": False, "full_ranking": True}
        for progress in (False, True):
            with contextlib.redirect_stderr(io.StringIO()) as shown:
                metrics = evaluate_retrieval(
                    **sharded(self, batch), metric="euclidean", progress=progress, **options
                )
            assert_close({name: metrics[name] for name in names}, wanted)
            self.assertEqual("60/60" in shown.getvalue(), progress and self.rank == 0)
        by_dot_products = evaluate_retrieval(**sharded(self, batch), **options)
        self.assertNotEqual(by_dot_products["r_precision"], metrics["r_precision"])

    @slow
    @on_ranks(1, 3)
    def test_ties_own_ids_cameras_and_the_full_ranking(self):
        places = itertools.cycle(layouts(60, self.size))
        for binary, cosine, protocol in itertools.product(
            (True, False), (True, False), ("ids", "cameras", "both", "self")
        ):
            (references, labels), cameras, counts = data(60, 7).values(), randint(3, 60, 5), next(places)
            references = references.sign() if binary else references
            ids, rows = torch.arange(60), slice(None) if protocol == "self" else slice(10, 33)
            matches, left_out = labels[rows, None] == labels, (ids[rows, None] == ids).to(labels.device)
            own = {"embeddings": references, "labels": labels, "ids": ids, "cameras": cameras}
            own = {
                name: shard(self, each[rows], counts if protocol == "self" else None)
                for name, each in own.items()
            }
            if protocol != "self":
                given = {"ref_emb": references, "ref_labels": labels, "ref_ids": ids, "ref_cameras": cameras}
                repeated = {
                    name: torch.cat([shard(self, each, counts), each[:1]]) for name, each in given.items()
                }
                own |= (
                    repeated if self.rank == self.size - 1 else {n: each[:-1] for n, each in repeated.items()}
                )
            if protocol == "ids":
                own |= {"cameras": None, "ref_cameras": None}
            else:
                left_out = matches & (cameras[rows, None] == cameras)
            wanted = by_a_plain_sort(
                references[rows], references, (matches & ~left_out).long(), left_out, cosine, (1, 3)
            )
            options = {"normalize": cosine, "skip_own_id": protocol != "cameras", "full_ranking": True}
            for k in ((1, 3), (3, 1, 10**12)):
                with tiny_blocks(2000), mock.patch.object(searching, "MAX_QUERIES", 12):
                    metrics = evaluate_retrieval(**own, **options, k=k)
                assert_close({name: metrics[name] for name in wanted}, wanted, (binary, cosine, protocol, k))

    @on_ranks(2)
    def test_the_full_ranking_of_graded_references_some_of_which_are_not_searched(self):
        rows, grades = randn(30, 4).sign(), randint(9, 12 * 34).view(12, 34).sub(6).clamp(min=0)
        left_out = torch.eye(12, 30, dtype=torch.bool, device=rows.device)
        wanted = by_a_plain_sort(rows[:12], rows, grades, left_out, True, (5,))
        relevance = {q: dict(enumerate(row)) for q, row in enumerate(grades.tolist())}
        ids, ref_ids = (shard(self, torch.arange(count)) for count in (12, 30))
        metrics = evaluate_retrieval(
            rows[ids],
            None,
            rows[ref_ids],
            ids=ids,
            ref_ids=ref_ids,
            relevance=relevance,
            skip_own_id=True,
            full_ranking=True,
        )
        assert_close({name: metrics[name] for name in wanted}, wanted)

    @on_ranks(2)
    def test_queries_that_find_themselves_get_one_warning(self):
        (rows, labels), ids = (
            (shard(self, each) for each in data(20, 4).values()),
            shard(self, torch.arange(20)),
        )
        for warned, references, options in (
            (0, rows, {}),  # the references are the queries, and so each searches the others
            (1, rows.clone(), {}),
            (1, rows[1:], {"ref_ids": ids[1:]}),
            (1, rows[1:], {"ref_ids": ids[1:], "normalize": False}),
            (0, rows[1:], {"ref_ids": ids[1:], "skip_own_id": True}),
            (0, rows, {"ref_ids": ids + 20}),
            (0, rows + 0.3 * rows.flip(1), {}),
        ):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                evaluate_retrieval(
                    rows,
                    labels,
                    references,
                    labels[-len(references) :],
                    **{"ids": ids, "ref_ids": ids} | options,
                )
            self.assertEqual(sum("skip_own_id" in str(each.message) for each in caught), warned, options)

    def test_options_that_lack_their_arguments(self):
        rows, labels = data(9, 2).values()
        for bad in (
            {"ref_emb": rows, "ref_labels": labels, "skip_own_id": True},
            {"ref_emb": rows, "ref_labels": labels, "cameras": labels},
            {"ref_cameras": labels},
            {"cameras": labels[:3]},
        ):
            self.assertRaises(errors.InputError, evaluate_retrieval, rows, labels, **bad)
        self.assertTrue(
            math.isnan(evaluate_retrieval(rows, labels, rows[:0], [], full_ranking=True)["ndcg_at_1"])
        )


class TestRetrieval(RankTestCase):
    @on_ranks(1, 3)
    def test_graded_relevance_with_string_ids(self):
        queries, references = randn(23, 6), randn(40, 6, seed=1)
        table = randint(12, 23 * 44).view(23, 44).sub(8).clamp(min=0)  # the last four are not searched
        table[5] = 0
        grades = {
            str(q): {str(r): grade for r, grade in enumerate(row)} for q, row in enumerate(table.tolist())
        }
        wanted = by_trec_eval((normalize(queries) @ normalize(references).T).cpu(), grades)
        for counts in layouts(23, self.size):
            own = sharded(self, {"embeddings": queries, "ids": torch.arange(23)}, counts)
            own |= sharded(
                self, {"ref_emb": references, "ref_ids": torch.arange(40)} | {"embeddings": queries}, counts
            )
            own |= {name: list(map(str, own[name].tolist())) for name in ("ids", "ref_ids")}
            metrics = evaluate_retrieval(**own, relevance={query: grades[query] for query in own["ids"]})
            assert_close({name: metrics[name] for name in wanted}, wanted)
        for bad in ({"ids": None}, {"labels": [0] * len(own["ids"])}, {"relevance": {"0": {"1": "high"}}}):
            self.assertRaises(errors.InputError, evaluate_retrieval, **own | {"relevance": grades} | bad)

    @on_ranks(2)
    def test_ids_that_cannot_be_meant_are_refused(self):
        rows, ids = randn(2, 6, seed=self.rank), [2 * self.rank, 2 * self.rank + 1]
        for side, relevance in (("query", {"0": {1: 1}}), ("reference", {0: {"1": 1}})):
            with self.assertRaisesRegex(errors.InputError, f"no {side} in relevance"):
                evaluate_retrieval(rows, ids=ids, relevance=relevance)
        self.assertRaisesRegex(errors.InputError, "None", evaluate_retrieval, rows, [0, 0], ids=[None, None])
        first_rank_s = {0: {1: 1, 99: 1}} if self.rank == 0 else {}
        self.assertEqual(evaluate_retrieval(rows, ids=ids, relevance=first_rank_s, k=99)["recall_at_99"], 1)

    def test_one_large_class_deepens_only_its_own_searches(self):
        labels = torch.cat([torch.zeros(200), 1 + torch.arange(1800) // 2]).long()
        with mock.patch.object(searching, "nearest_local", side_effect=searching.nearest_local) as search:
            evaluate_retrieval(randn(2000, 6), labels)
        self.assertEqual(
            sum(len(call.args[0].rows) * call.args[2] for call in search.mock_calls), 200 * 200 + 1800 * 10
        )

    def test_under_another_default_device(self):
        batch = data(30, 5)
        wanted = evaluate_retrieval(**batch)
        with torch.device("meta"):
            self.assertEqual(evaluate_retrieval(**batch), wanted)

    @slow
    @on_ranks(1, 3)
    def test_with_and_without_references(self):
        queries, references = data(61, 25), data(47, 20, seed=1)  # some queries have no match
        both = queries | {"ref_emb": references["embeddings"], "ref_labels": references["labels"]}
        with mock.patch.object(searching, "NEIGHBOUR_BUDGET", 70):
            for counts in layouts(61, self.size):
                metrics = evaluate_retrieval(**sharded(self, queries, counts))
                assert_close(metrics, expected(queries))
                self.assertEqual(everyones(metrics), [metrics] * self.size)
                assert_close(evaluate_retrieval(**sharded(self, both, counts)), expected(queries, references))

    @on_ranks(3)
    def test_ids_remove_a_sampler_s_padding(self):
        queries, references = data(61, 5), data(47, 5, seed=1)
        ids, ref_ids = (list(DistributedSampler(range(rows), self.size, self.rank)) for rows in (61, 47))
        own, self_indices = ([t[i] for t in d.values()] for d, i in ((queries, ids), (references, ref_ids)))
        assert_close(evaluate_retrieval(*own, ids=ids), expected(queries))
        assert_close(
            evaluate_retrieval(*own, *self_indices, ids=ids, ref_ids=ref_ids), expected(queries, references)
        )

    def test_edge_cases(self):
        rows = randn(1, 3).repeat(30, 1)
        metrics = evaluate_retrieval(rows, [1] * 30, k=100)
        assert_close(metrics.pop("precision_at_100"), 0.29)
        self.assertEqual(set(metrics.values()), {1.0})
        self.assertEqual(evaluate_retrieval(rows, list(range(15)) * 2, k=29)["recall_at_29"], 1)
        self.assertTrue(all(map(math.isnan, evaluate_retrieval(rows, range(30)).values())))
        self.assertRaises(errors.InputError, evaluate_retrieval, rows / 0, [1] * 30)
        self.assertRaises(errors.InputError, evaluate_retrieval, rows, [1] * 30, k=0)

    @slow
    def test_memory_is_bounded_with_few_classes(self):
        queries = data(3000, 2)
        with mock.patch.object(searching, "NEIGHBOUR_BUDGET", 2**15), Allocations() as used:
            evaluate_retrieval(**queries)
        self.assertLess(used.peak, 3000 * 1500)

    def test_numpy_rows_and_relevance_as_sets(self):
        queries, references = randn(3, 6).cpu(), randn(9, 6, seed=1).cpu()
        given = {"ids": ["a", "b", "c"], "ref_ids": range(9)}
        graded = {"a": {1: 1, 2: 1}, "b": {5: 1}, "c": {0: 1, 7: 1}}
        wanted = evaluate_retrieval(queries, None, references, **given, relevance=graded)
        arrays = queries.numpy(), references.flip(0).numpy()[::-1]
        as_sets = {"a": {1, 2}, "b": [5], "c": torch.tensor([0, 7])}
        self.assertEqual(evaluate_retrieval(arrays[0], None, arrays[1], **given, relevance=as_sets), wanted)
        assert_close(dml_dist.search(*arrays, 3), dml_dist.search(queries, references, 3))
