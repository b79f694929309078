"""evaluate_retrieval against pml's AccuracyCalculator."""

import math
from unittest import mock

import pytrec_eval
import torch
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from torch.nn.functional import normalize
from torch.utils.data import DistributedSampler

from dml_dist import errors, evaluate_retrieval
from dml_dist.metrics import ranking
from tests.helpers.allocations import Allocations
from tests.helpers.oracle import assert_close, everyones, layouts, randint, randn, sharded
from tests.helpers.ranks import RankTestCase, on_ranks


def data(rows, classes, seed=0):
    labels = randint(classes, rows, seed)
    return {"embeddings": randn(40, 6, seed=9)[labels] + randn(rows, 6, seed=seed), "labels": labels}


def expected(queries, references=None):
    rows, labels = normalize(queries["embeddings"]).float().cpu(), queries["labels"].cpu()
    refs, ref_labels = rows, labels
    if references is not None:
        refs, ref_labels = normalize(references["embeddings"]).float().cpu(), references["labels"].cpu()
    names = ("precision_at_1", "r_precision", "mean_average_precision_at_r")
    calculator = AccuracyCalculator(names, device=torch.device("cpu"))
    metrics = calculator.get_accuracy(rows, labels, refs, ref_labels, ref_includes_query=references is None)
    scores, matches = rows @ refs.T, labels[:, None] == ref_labels
    if references is None:
        scores.fill_diagonal_(-2), matches.fill_diagonal_(False)
    hits = matches.gather(1, scores.argsort(1, descending=True))[matches.any(1)]
    metrics |= {f"recall_at_{k}": hits[:, :k].any(1).double().mean().item() for k in (1, 5, 10)}
    grades = {str(q): {str(r): 1 for r in row.nonzero().flatten().tolist()} for q, row in enumerate(matches)}
    return metrics | by_trec_eval(scores, grades)


def by_trec_eval(scores, grades, cutoffs=(1, 5, 10)):
    evaluator = pytrec_eval.RelevanceEvaluator(
        {query: each for query, each in grades.items() if any(each.values())},
        {"recip_rank", "ndcg_cut." + ",".join(map(str, cutoffs))},
    )
    metrics = {}
    for k in cutoffs:
        run = {
            str(q): {str(r): float(row[r]) for r in row.topk(k).indices.tolist()}
            for q, row in enumerate(scores)
        }
        found = list(evaluator.evaluate(run).values())
        for ours, theirs in ((f"ndcg_at_{k}", f"ndcg_cut_{k}"), (f"mrr_at_{k}", "recip_rank")):
            metrics[ours] = sum(query[theirs] for query in found) / len(found)
    return metrics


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
        with mock.patch.object(ranking, "_search", side_effect=ranking._search) as search:
            evaluate_retrieval(randn(2000, 6), labels)
        self.assertEqual(
            sum(len(call.args[1]) * call.args[3] for call in search.mock_calls), 200 * 199 + 1800 * 10
        )

    def test_under_another_default_device(self):
        batch = data(30, 5)
        wanted = evaluate_retrieval(**batch)
        with torch.device("meta"):
            self.assertEqual(evaluate_retrieval(**batch), wanted)

    @on_ranks(1, 3)
    def test_with_and_without_references(self):
        queries, references = data(61, 25), data(47, 20, seed=1)  # some queries have no match
        both = queries | {"ref_emb": references["embeddings"], "ref_labels": references["labels"]}
        with mock.patch.object(ranking, "NEIGHBOUR_BUDGET", 70):
            for counts in layouts(61, self.size):
                metrics = evaluate_retrieval(**sharded(self, queries, counts))
                assert_close(metrics, expected(queries))
                self.assertEqual(everyones(metrics), [metrics] * self.size)
                assert_close(evaluate_retrieval(**sharded(self, both, counts)), expected(queries, references))

    @on_ranks(3)
    def test_ids_remove_a_sampler_s_padding(self):
        queries, references = data(61, 5), data(47, 5, seed=1)
        ids, ref_ids = (list(DistributedSampler(range(rows), self.size, self.rank)) for rows in (61, 47))
        own, own_references = ([t[i] for t in d.values()] for d, i in ((queries, ids), (references, ref_ids)))
        assert_close(evaluate_retrieval(*own, ids=ids), expected(queries))
        assert_close(
            evaluate_retrieval(*own, *own_references, ids=ids, ref_ids=ref_ids), expected(queries, references)
        )

    def test_edge_cases(self):
        rows = randn(1, 3).repeat(30, 1)
        self.assertEqual(set(evaluate_retrieval(rows, [1] * 30, k=100).values()), {1.0})
        self.assertEqual(evaluate_retrieval(rows, list(range(15)) * 2, k=29)["recall_at_29"], 1)
        self.assertTrue(all(map(math.isnan, evaluate_retrieval(rows, range(30)).values())))
        self.assertRaises(errors.InputError, evaluate_retrieval, rows / 0, [1] * 30)
        self.assertRaises(errors.InputError, evaluate_retrieval, rows, [1] * 30, k=0)

    def test_memory_is_bounded_with_few_classes(self):
        queries = data(3000, 2)
        with mock.patch.object(ranking, "NEIGHBOUR_BUDGET", 2**15), Allocations() as used:
            evaluate_retrieval(**queries)
        self.assertLess(used.peak, 3000 * 1500)
