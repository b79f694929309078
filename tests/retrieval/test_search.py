"""`search` against a plain sort in one process, and its recipes as they are written."""

import contextlib
import io
import itertools
from unittest import mock

import torch
from torch.nn.functional import normalize, one_hot, pad

from dml_dist import errors, evaluate_retrieval, search
from dml_dist.comm.communicator import Communicator
from dml_dist.retrieval import nearest
from dml_dist.retrieval import search as searching
from tests.helpers.allocations import Allocations
from tests.helpers.formulas import plain_ranking
from tests.helpers.launching import launch_with_folder
from tests.helpers.models import encoder
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    labelled,
    layouts,
    randint,
    randn,
    shard,
    tiny_blocks,
)
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow, starts_ranks
from tests.helpers.recipes import run
from tests.helpers.trainers import plain_trainer, settings, texts, tiny_model

KINDS = {
    "random": lambda rows, seed: randn(rows, 12, seed=seed),
    "duplicates": lambda rows, seed: randn(40, 12, seed=9)[randint(40, rows, seed)],
    "binary": lambda rows, seed: randn(rows, 12, seed=seed).sign(),
    "collapsed": lambda rows, seed: randn(1, 12).expand(rows, -1) * (randint(9, rows, seed) > 0)[:, None],
}


@contextlib.contextmanager
def small_steps():
    """Make a small corpus take faiss, in several blocks and rounds."""
    with (
        mock.patch.object(nearest, "SCAN_SHARE", 2),
        mock.patch.object(nearest, "BLOCK_VALUES", 600),
        mock.patch.object(searching, "MAX_QUERIES", 9),
        tiny_blocks(8000),
    ):
        yield


class TestSearch(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_scores_and_the_order_of_ties(self):
        places = itertools.cycle(zip(layouts(17, self.size), layouts(260, self.size)[::-1], strict=True))
        dtypes = torch.float64, torch.float32, torch.bfloat16
        for (_kind, make), dtype, cosine, k, metric in itertools.product(
            KINDS.items(), dtypes, (True, False), (1, 7, 300), ("dot", "euclidean")
        ):
            queries, references, (counts, sizes) = make(17, 0).to(dtype), make(260, 1).to(dtype), next(places)
            ids, ref_ids = randint(5, 17), randint(5, 260, 1)
            has_ids = k == 7 and cosine
            named = {
                "ids": shard(self, ids, counts).tolist(),
                "ref_ids": shard(self, ref_ids, sizes).tolist(),
            }
            named = {
                key: [str(each) if each else None for each in value]
                for key, value in named.items()
                if has_ids
            }
            left_out = (ids[:, None] == ref_ids) & (ref_ids > 0) & has_ids
            scores, indices = (
                shard(self, each, counts)
                for each in plain_ranking(queries, references, left_out, cosine, metric)
            )
            own = shard(self, queries, counts), shard(self, references, sizes).T.contiguous().T
            with small_steps(), torch.autocast(DEVICE.type):
                found = search(*own, k, normalize=cosine, metric=metric, **named)
                assert_close(found[1], pad(indices, (0, 40), value=-1)[:, :k], tolerance=0)
                tolerance = 1e-9 if dtype == torch.float64 else 1e-7
                assert_close(found[0], pad(scores, (0, 40), value=-torch.inf)[:, :k], tolerance=tolerance)

    @on_ranks(2)
    def test_distances_far_from_the_origin(self):
        for offsets, k in itertools.product(([1e5], [1e5, -3e5]), (5, 300)):
            centers = torch.tensor(offsets, device=DEVICE)[randint(len(offsets), 260), None]
            references = (centers + randn(260, 12, seed=1)).float()
            queries = torch.cat([references[:9], (references[:9] + 0.1 * randn(9, 12)).float()])
            distances = (queries.double()[:, None] - references).norm(dim=2).float()
            scores, indices = (-distances).sort(dim=1, descending=True, stable=True)
            local = shard(self, queries), shard(self, references)
            with small_steps(), mock.patch.object(nearest, "_scan", side_effect=nearest._scan) as scan:
                found = search(*local, k, normalize=False, metric="euclidean")
            assert_close(found[1][:, :260], shard(self, indices)[:, :k], tolerance=0)
            assert_close(found[0][:, :260], shard(self, scores)[:, :k], tolerance=0)
            if k == 5 and len(offsets) == 1 and self.size <= 2:
                scan.assert_not_called()

    def test_tf32_s_error_sends_few_queries_to_the_scan(self):
        queries, references = randn(50, 256).float(), randn(20000, 256, seed=1).float()
        expected = search(queries, references, 100)
        with (
            mock.patch.object(nearest, "_uses_tf32", return_value=True),
            mock.patch.object(nearest, "_scan", side_effect=AssertionError),
        ):
            assert_close(search(queries, references, 100), expected, tolerance=0)

    def test_more_columns_than_a_float64_key_has_room_for(self):
        scores = randint(3, 2**16 + 5).double()[None] - 1
        best = nearest.Neighbours(scores, torch.arange(scores.shape[1], device=DEVICE)[None]).best(2**16)
        assert_close(best.indices, scores.argsort(descending=True, stable=True)[:, : 2**16], tolerance=0)

    def test_only_queries_with_many_ties_are_scanned(self):
        queries, references = randn(20, 12), randn(900, 12, seed=1)
        references[100:160] = queries[3]
        queries[queries @ queries[3] > 0] *= -1
        queries[3] *= -1
        with mock.patch.object(nearest, "_scan", side_effect=nearest._scan) as scan:
            _, indices = search(queries.requires_grad_(), references, 5)
        self.assertEqual([len(call.args[0].rows) for call in scan.mock_calls], [1])
        self.assertEqual(indices[3].tolist(), [100, 101, 102, 103, 104])

    def test_rows_beyond_float32_s_range(self):
        for scale, cosine in itertools.product((1e30, 1e60), (True, False)):
            queries, references = randn(5, 12), randn(400, 12, seed=1)
            references[::2] *= scale
            found = search(queries, references, 3, normalize=cosine)[1]
            assert_close(found, plain_ranking(queries, references, cosine=cosine)[1][:, :3])

    @on_ranks(2)
    def test_references_stay_and_are_not_copied(self):
        traffic, peaks = [], []
        for size in (2000, 20000):
            queries, references = randn(8, 32), randn(size, 32, seed=self.rank, dtype=torch.float32)
            with (
                mock.patch.object(nearest, "BLOCK_VALUES", 32000),
                mock.patch.object(
                    Communicator, "_run", autospec=True, side_effect=Communicator._run
                ) as collectives,
                Allocations() as used,
            ):
                search(queries, references, 5)
            traffic.append([call.args[1].nbytes for call in collectives.mock_calls])
            peaks.append(used.peak)
        self.assertEqual(*traffic)
        self.assertLess(peaks[1], 1.05 * peaks[0])

    @on_ranks(2)
    def test_nothing_to_search_and_progress(self):
        rows = randn(3, 4)
        self.assertEqual(search(rows, rows[:0], 2)[1].tolist(), [[-1, -1]] * 3)
        self.assertEqual(search(rows[:0], rows, 2)[0].shape, (0, 2))
        for progress in (False, True):
            with contextlib.redirect_stderr(io.StringIO()) as shown:
                search(rows, rows, 2, progress=progress)
            self.assertEqual(
                f"{3 * self.size}/{3 * self.size}" in shown.getvalue(), progress and self.rank == 0
            )

    @on_ranks(2)
    def test_bad_input_on_one_rank(self):
        self.require_peers()
        rows = randn(3, 4)
        good = {"queries": rows, "references": rows, "k": 2}
        for error, words, bad in (
            (errors.InputError, "references has a non-finite", {"references": rows.log()}),
            (errors.InputError, "queries has a non-finite", {"queries": -rows.abs() / 0}),
            (errors.InputError, "k must be a positive", {"k": 0}),
            (errors.InputError, "metric must be 'dot' or 'euclidean'", {"metric": "l2"}),
            (errors.RankMismatchError, "metric: euclidean on rank 0", {"metric": "euclidean"}),
            (errors.InputError, "references has width 2", {"references": rows[:, :2]}),
            (errors.InputError, "both or neither", {"ids": [1, 2, 3]}),
            (errors.RankMismatchError, "k: 3 on rank 0, but 2", {"k": 3}),
            (errors.RankMismatchError, "width", {"queries": rows[:, :2], "references": rows[:, :2]}),
        ):
            self.assertRaisesRegex(error, words, search, **good | (bad if self.rank == 0 else {}))
        self.assertEqual(search(**good)[1].tolist(), [[0, 3], [1, 4], [2, 5]])


def evaluating_under_the_trainers(folder):
    import sentence_transformers as st
    import transformers
    from datasets import Dataset
    from pytorch_metric_learning import losses

    from dml_dist import DistributedLossWrapper, InfoNCELoss
    from dml_dist.integrations.sentence_transformers import Loss
    from dml_dist.integrations.transformers.trainer import prepare

    with_retrieval = run("retrieval", "def with_retrieval").with_retrieval
    best = {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "ndcg_at_5"}
    arguments = st.SentenceTransformerTrainingArguments(**settings(folder, **best))
    rank, (rows, labels), words = torch.distributed.get_rank(), labelled(10).values(), texts(10, 0)

    def of_texts(model):
        return evaluate_retrieval(model.encode(words[rank::2], convert_to_tensor=True), labels[rank::2])

    def of_rows(model):
        return evaluate_retrieval(model(rows[rank::2])["embeddings"], labels[rank::2])

    model, data = tiny_model(folder), Dataset.from_dict({"query": texts(8, 0), "document": texts(8, 1)})
    kind, loss = (
        with_retrieval(st.SentenceTransformerTrainer, of_texts),
        DistributedLossWrapper(losses.SupConLoss()),
    )
    trainers = [
        kind(model, arguments, data, data, Loss(model, InfoNCELoss())),
        plain_trainer(folder, loss, kind=with_retrieval(transformers.Trainer, of_rows), **best),
    ]
    prepare(trainers[1], loss)
    for trainer, metrics in zip(trainers, (of_texts, of_rows), strict=True):
        trainer.train()
        expected = metrics(trainer.model)["ndcg_at_5"]
        assert trainer.state.best_metric == trainer.state.log_history[0]["eval_ndcg_at_5"] == expected > 0
    print("logged")


class TestSearchRecipes(RankTestCase):
    @on_ranks(2)
    def test_embedding_a_data_set_and_searching_it(self):
        model, (inputs, labels) = encoder(), labelled(11).values()
        own = run(
            "search", "dml_dist.embed", encoder=model, dataset=torch.utils.data.TensorDataset(inputs, labels)
        )
        made = run("search", "k=10", queries=model(inputs), references=own.embeddings)
        self.assertEqual(made.indices[:, 0].tolist(), list(range(11)))

    @on_ranks(2)
    def test_mining(self):
        queries, documents, ids = (
            randn(9, WIDTH),
            randn(40, WIDTH, seed=1),
            100 - torch.arange(40, device=DEVICE),
        )
        scores, order = plain_ranking(queries, documents)
        positives = [set(ids[row[[0, 1 + 4 * number]]].tolist()) for number, row in enumerate(order)]
        below = [
            ids[row][own <= own[1 + 4 * n] - 0.05]
            for n, (row, own) in enumerate(zip(order, scores, strict=True))
        ]
        own = shard(self, torch.arange(9)).tolist()
        mined = run("search", "def hard_negatives").hard_negatives(
            queries[own], shard(self, documents), shard(self, ids), [positives[n] for n in own]
        )
        self.assertEqual(mined, [below[n][1:4].tolist() for n in own])

    @on_ranks(2)
    def test_the_knn_monitor(self):
        queries, bank = labelled(30).values(), labelled(50, seed=1).values()
        (a, labels), (b, bank_labels) = queries, bank
        votes = (normalize(a) @ normalize(b).T / 0.1).exp() @ one_hot(bank_labels).double()
        found = run("search", "def knn").knn_accuracy(*(shard(self, each) for each in (*queries, *bank)), 3)
        self.assertAlmostEqual(found, (votes.argmax(1) == labels).double().mean().item(), 6)

    @starts_ranks
    def test_evaluating_during_training(self):
        self.assertEqual(launch_with_folder(evaluating_under_the_trainers).count("logged"), 2)
