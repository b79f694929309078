"""Every loss of sentence-transformers inside `Loss` on uneven ranks, against itself in one process."""

import copy
import inspect
import random
import re
import unittest
from functools import partial

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import dml_dist
from dml_dist import errors
from dml_dist.integrations.sentence_transformers import Loss
from dml_dist.integrations.sentence_transformers.their_losses import EXACT
from tests.helpers.files import ROOT
from tests.helpers.formulas import plain_maxsim, plain_siglip
from tests.helpers.launching import launch_with_folder
from tests.helpers.oracle import WIDTH, assert_close, grad, randn
from tests.helpers.ranks import RankTestCase, starts_ranks
from tests.helpers.recipes import run
from tests.helpers.trainers import WORDS, save_tiny_model, settings, st_trainer, st_trainer_of, texts

check = unittest.TestCase()
ROWS = 7
# The first rank's texts are the shorter ones, so that the ranks pad differently. None occurs twice, since
# rounding would decide whether GIST's guide scores a copy above its original.
COLUMNS = [
    [" ".join(WORDS[row] + WORDS[row - column] * (1 + row % 4)) for row in range(ROWS)] for column in range(3)
]
CLASSES, SCORES = torch.tensor([0, 1, 1, 0, 1, 0, 0]), randn(ROWS).sigmoid()
TEACHER = randn(ROWS, 2)
KEPT = []  # freeing DDP's last reference to a group can deadlock


def models(folder):
    """Each kind of model, with the module of its losses."""
    import sentence_transformers as st
    from sentence_transformers.multi_vector_encoder import losses as multi
    from sentence_transformers.sentence_transformer import losses as dense
    from sentence_transformers.sparse_encoder import losses as sparse
    from transformers import BertForMaskedLM

    if dist.get_rank() == 0:
        save_tiny_model(f"{folder}/deep", num_hidden_layers=3)
        save_tiny_model(f"{folder}/masked", BertForMaskedLM)
    dist.barrier()
    torch.manual_seed(0)
    return [
        (st.SentenceTransformer(f"{folder}/deep", device="cpu").double(), dense),
        (st.SparseEncoder(f"{folder}/masked", device="cpu").double(), sparse),
        (st.MultiVectorEncoder(f"{folder}/deep", device="cpu").double(), multi),
    ]


def case_of(name, kit, model):
    """A function from a model to the loss, the number of its columns, and its labels."""
    from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling

    kind = getattr(kit, name)
    ranking = next(
        getattr(kit, each) for each in kit.__all__ if re.fullmatch("(?!Cached).*NegativesRankingLoss", each)
    )
    guide = copy.deepcopy(model).requires_grad_(False).eval()
    next(guide.parameters()).mul_(-2)
    arguments = {
        "guide": lambda _: guide,
        "loss": ranking,
        "matryoshka_dims": lambda _: [6, 4, 2],
        "token_poolings": lambda _: [None, HierarchicalTokenPooling(2)],
        "document_regularizer_weight": lambda _: 0.3,
        "query_regularizer_weight": lambda _: 0.2,
        "embedding_dimension": lambda _: WIDTH,
        "num_labels": lambda _: 2,
        "projection_dim": lambda _: 2,
        "n_dims_per_step": lambda _: 2,
        "use_mini_batched_version": lambda _: False,
        "mini_batch_size": lambda _: 2,
    }
    if "CosineSimilarity" in name:  # it casts the labels to float32, which fails in torch 2.11's backward
        arguments["loss_fct"] = lambda _: lambda found, labels: (found - labels).square().mean()
    takes = inspect.signature(kind.__init__).parameters

    def build(model):
        loss = kind(model, **{key: make(model) for key, make in arguments.items() if key in takes})
        if name == "FlopsLoss":
            return kit.SpladeLoss(model, ranking(model), 0.3, document_regularizer=loss)
        is_inner = name.startswith("Sparse") and name != "SparseMSELoss"
        return (kit.SpladeLoss(model, loss, 0.3, 0.2) if is_inner else loss).double()

    for words, columns, labels in (
        ("^Batch", 1, CLASSES),
        ("Contrastive|Softmax", 2, CLASSES),
        ("AnglE|CoSENT|Cosine|Mega", 2, SCORES),
        ("KLDiv|MarginMSE", 3, TEACHER),
        ("MSE|EmbedDistill", 2, TEACHER if "projection_dim" in takes else randn(ROWS, 13)),
    ):
        if re.search(words, name):
            return build, columns, labels
    return build, 3, None


def features_of(model, columns, rows):
    is_multi = "MultiVector" in type(model).__name__
    tasks = [{"task": "document" if number else "query"} if is_multi else {} for number in range(columns)]
    return [
        dict(model.preprocess(column[rows], **task)) for column, task in zip(COLUMNS, tasks, strict=False)
    ]


def assert_exact(name, model, ours_of, theirs_of, columns, labels):
    rank = dist.get_rank()
    own = slice(0, 2) if rank == 0 else slice(2, None)
    mine, reference = copy.deepcopy(model), copy.deepcopy(model)
    torch.manual_seed(rank)
    ours = ours_of(mine)
    ours.model = DistributedDataParallel(
        mine, find_unused_parameters=True, broadcast_buffers=False
    )  # as they do
    KEPT.append(ours)
    torch.manual_seed(0)
    theirs = theirs_of(reference)
    random.seed(rank)
    actual = ours(features_of(model, columns, own), None if labels is None else labels[own])
    random.seed(0)
    expected = theirs(features_of(model, columns, slice(None)), labels)
    for value in (actual, expected):
        (sum(value.values()) if isinstance(value, dict) else value).backward()
    weights = [[*mine.parameters()], [*reference.parameters()]]
    if isinstance(theirs, torch.nn.Module):
        weights = [[*ours.loss_fn.parameters()], [*theirs.parameters()]]
    check.assertGreater(sum(grad(weight).norm() for weight in weights[1]), 1e-3, name)
    # Their MaxSim rounds the scores to float32.
    tolerance = 1e-5 if name.startswith("MultiVector") else 1e-9
    assert_close([actual, [*map(grad, weights[0])]], [expected, [*map(grad, weights[1])]], name, tolerance)


def every_loss(kits):
    page, seen = (ROOT / "docs/frameworks.md").read_text(), set()
    for model, kit in kits:
        for name in (each for each in kit.__all__ if "Loss" in each and not each.endswith("Function")):
            seen.add(name)
            (row,) = re.findall(rf"^\| .*`{name}`.* \| (.*) \|$", page, re.MULTILINE)
            check.assertEqual(row.startswith("Refused"), name not in EXACT, name)
            if name not in EXACT:
                unbuilt = torch.nn.Module.__new__(getattr(kit, name))
                torch.nn.Module.__init__(unbuilt)
                check.assertRaisesRegex(errors.UnsupportedError, f"serve {name}: it", Loss, model, unbuilt)
                continue
            build, columns, labels = case_of(name, kit, model)
            for size in (None, 2):

                def ours_of(model, size=size, build=build):
                    loss = build(model)
                    loss.gather_across_devices = True
                    return Loss(model, loss, chunk_size=size)

                if size and "without" in row:
                    check.assertRaisesRegex(errors.UnsupportedError, "chunk_size", ours_of, model)
                else:
                    assert_exact(name, model, ours_of, build, columns, labels)
    check.assertLessEqual(EXACT, seen)
    (model, kit), *_ = kits
    subclass = type("Mine", (kit.CoSENTLoss,), {})
    check.assertRaisesRegex(errors.UnsupportedError, "Mine.*RowLoss", Loss, model, subclass(model))
    check.assertRaisesRegex(errors.UnsupportedError, "MegaBatch", Loss, model, kit.MegaBatchMarginLoss(model))
    check.assertRaisesRegex(
        errors.InputError, "another model", Loss, copy.deepcopy(model), kit.CoSENTLoss(model)
    )
    made = run("frameworks", "CoSENTLoss(model)", model=model, Loss=Loss, CoSENTLoss=kit.CoSENTLoss)
    check.assertIn("CoSENTLoss", made.loss.get_config_dict()["loss_fn"])


def late_interaction(rows, batch, index, maxsim=dml_dist.maxsim):
    names = "documents", "negatives"
    scores = [maxsim(rows["queries"], batch[n], rows["queries_mask"], batch[f"{n}_mask"]) for n in names]
    return F.cross_entropy(torch.cat(scores, 1), index, reduction="none") * rows["labels"]


def our_losses(kits):
    def by_tokens(model):
        def loss(columns, labels):
            batch = {"labels": labels}
            for name, features in zip(("queries", "documents", "negatives"), columns, strict=True):
                found = model(features, task="query" if name == "queries" else "document")
                batch |= {name: found["token_embeddings"], f"{name}_mask": found["attention_mask"].bool()}
            return late_interaction(batch, batch, torch.arange(ROWS), plain_maxsim).mean()

        return loss

    def by_siglip(model):
        return lambda columns, labels: plain_siglip(
            *(model(c)["sentence_embedding"] for c in columns), labels, 10, -2
        )

    for size in (None, 2):
        ours = partial(Loss, loss_fn=dml_dist.RowLoss(late_interaction), chunk_size=size, tokens=True)
        for model, _ in kits[::2]:
            assert_exact("tokens", model, ours, by_tokens, 3, SCORES)
        shared = {"scale": torch.nn.Parameter(torch.tensor(10.0).double()), "bias": -2}
        ours = partial(Loss, loss_fn=dml_dist.SigLIPLoss(), chunk_size=size, shared=shared)
        assert_exact("SigLIP", kits[0][0], ours, by_siglip, 2, CLASSES)


def under_the_trainers(folder, kits):
    import sentence_transformers as st
    from datasets import Dataset

    pairs, logging = (
        {"query": texts(16, 0), "document": texts(16, 1)},
        {"logging_strategy": "steps", "logging_steps": 1},
    )
    for (model, kit), name, kind in zip(
        kits[1:],
        ("SpladeLoss", "MultiVectorMultipleNegativesRankingLoss"),
        ("SparseEncoder", "MultiVectorEncoder"),
        strict=True,
    ):
        arguments = getattr(st, f"{kind}TrainingArguments")(**settings(folder, max_steps=3, **logging))
        loss = Loss(model, case_of(name, kit, model)[0](model), chunk_size=3)
        KEPT.append(getattr(st, f"{kind}Trainer")(model, arguments, Dataset.from_dict(pairs), loss=loss))
        KEPT[-1].train()
    history = KEPT[-2].state.log_history
    check.assertEqual([entry["document_regularizer_loss"] > 0 for entry in history[:3]], [False, True, True])

    saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    for data, loss_of in (
        (pairs | {"label": [0, 1] * 8}, lambda model: Loss(model, kits[0][1].SoftmaxLoss(model, WIDTH, 2))),
        (pairs, lambda model: Loss(model, dml_dist.SigLIPLoss())),
    ):
        whole, resumed = (st_trainer_of(folder, data, loss_of, **saving) for _ in range(2))
        before = copy.deepcopy([*whole.loss.parameters()][-1])
        whole.train()
        dist.barrier()
        resumed.train(f"{folder}/checkpoint-1")
        assert_close([*resumed.loss.parameters()], [*whole.loss.parameters()])
        check.assertFalse(torch.equal(before, [*whole.loss.parameters()][-1]))

    def with_stats(rows, batch, index):
        return {"loss": (rows["queries"] * rows["documents"]).sum(1), "place": index}

    trainer = st_trainer(
        folder, pairs, lambda: dml_dist.RowLoss(with_stats), gradient_accumulation_steps=2, **logging
    )
    trainer.train()
    check.assertEqual((trainer.state.log_history[0]["place"], trainer.evaluate()["eval_place"]), (3.5, 3.5))
    trainer = st_trainer(folder, pairs, lambda: dml_dist.InfoNCELoss(collect_stats=True), **logging)
    trainer.train()
    check.assertEqual(trainer.state.log_history[0]["accuracy"], trainer.loss.loss_fn.stats["accuracy"])


def all_of_them(folder):
    dist.init_process_group("gloo")
    kits = models(folder)
    every_loss(kits)
    our_losses(kits)
    under_the_trainers(folder, kits)
    print("matches one process")


class TestTheirLosses(RankTestCase):
    @starts_ranks
    def test_each_is_exact_or_refused_by_name(self):
        self.assertEqual(launch_with_folder(all_of_them).count("matches one process"), 2)
