"""Clustered rows, and their metrics by pml's AccuracyCalculator and trec_eval."""

import pytrec_eval
import torch
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from torch.nn.functional import normalize

from tests.helpers.oracle import randint, randn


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
        {"recip_rank", *(f"{name}.{k}" for name in ("ndcg_cut", "recall", "P", "map_cut") for k in cutoffs)},
    )
    metrics = {}
    for k in cutoffs:
        run = {
            str(q): {str(r): float(row[r]) for r in row.topk(k).indices.tolist()}
            for q, row in enumerate(scores)
        }
        found = list(evaluator.evaluate(run).values())
        for ours, theirs in (
            ("ndcg", f"ndcg_cut_{k}"),
            ("mrr", "recip_rank"),
            ("precision", f"P_{k}"),
            ("map", f"map_cut_{k}"),
            ("trec_recall", f"recall_{k}"),
        ):
            metrics[f"{ours}_at_{k}"] = sum(query[theirs] for query in found) / len(found)
    return metrics
