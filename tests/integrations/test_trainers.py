"""Hugging Face's Trainer and sentence-transformers' on two ranks, with a tiny model, against one process."""

import copy
import subprocess
import sys
import unittest

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses

import dml_dist
from dml_dist import CrossBatchMemory, DistributedLossWrapper, InfoNCELoss, errors
from dml_dist.integrations.transformers.trainer import prepare
from tests.helpers.formulas import plain_infonce
from tests.helpers.launching import launch_with_folder
from tests.helpers.models import encoder
from tests.helpers.oracle import WIDTH, assert_close, everyones, labelled
from tests.helpers.ranks import RankTestCase, starts_ranks
from tests.helpers.trainers import assert_took_an_sgd_step, plain_trainer, st_trainer, texts, tiny_model

check = unittest.TestCase()
IMPORTING = """
import sys, torch, torch.distributed.fsdp

def hooks():
    registries = vars(sys.modules["torch.nn.modules.module"]) | vars(sys.modules["torch.optim.optimizer"])
    sizes = [len(registries[key]) for key in registries if key.startswith("_global") and "hooks" in key]
    return sizes, torch.optim.Optimizer.add_param_group, len(sys.meta_path)

before = hooks()
import dml_dist
assert hooks() == before and len(before[0]) > 5
assert not {"transformers", "sentence_transformers"} & set(sys.modules)
"""


def under_sentence_transformers(folder):
    columns = {"query": texts(16, 0), "document": texts(16, 1), "one": texts(16, 2), "two": texts(16, 3)}
    for chunk_size in (None, 3):
        trainer = st_trainer(folder, columns, InfoNCELoss, chunk_size, gradient_accumulation_steps=2)
        trainer.train()
        reference, total = tiny_model(folder), 0
        for batches in zip(*everyones(trainer.seen[:2]), strict=True):
            query, document, *others = ([row[name] for rows in batches for row in rows] for name in columns)
            others = [text for column in others for text in column]
            rows = (
                reference(reference.preprocess(each))["sentence_embedding"]
                for each in (query, document, others)
            )
            total = total + plain_infonce(*rows, document, others, 0.05) / 2
        assert_took_an_sgd_step(trainer.model, reference, total)
        check.assertGreater(trainer.evaluate()["eval_loss"], 0)

    temperature = torch.nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
    for name, data, build in (
        (
            "pairs",
            columns,
            lambda: InfoNCELoss(copy.deepcopy(temperature), embedding_size=WIDTH, memory_size=60),
        ),
        (
            "labels",
            {"text": texts(16, 0), "label": [0, 1] * 8},
            lambda: CrossBatchMemory(losses.SupConLoss(), WIDTH, 20, sharded=True),
        ),
    ):
        saving = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "output_dir": f"{folder}/{name}"}
        whole, resumed = (st_trainer(folder, data, build, 3, **saving) for _ in range(2))
        whole.train()
        dist.barrier()
        resumed.train(resume_from_checkpoint=f"{folder}/{name}/checkpoint-2")
        resumed.evaluate()
        for each in (lambda t: list(t.loss.parameters()), lambda t: t.loss.loss_fn.embedding_memory):
            assert_close(each(resumed), each(whole))
        check.assertEqual(resumed.loss.loss_fn.queue_idx, whole.loss.loss_fn.queue_idx)
    print("matches one process")


def under_the_plain_trainer(folder):
    wrapper, batch, reference = DistributedLossWrapper(losses.SupConLoss()), labelled(8), encoder()
    check.assertRaisesRegex(
        errors.UnsupportedError, "not prepared.*prepare", plain_trainer(folder, wrapper).train
    )
    trainer = plain_trainer(folder, wrapper)
    prepare(trainer, wrapper)
    expected = wrapper.loss(reference(batch["embeddings"]), batch["labels"])
    check.assertAlmostEqual(trainer.train().training_loss, expected.item(), 5)
    assert_took_an_sgd_step(trainer.model, reference, expected)

    saving = {
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
        "average_tokens_across_devices": False,
    }
    queues = [CrossBatchMemory(losses.SupConLoss(), WIDTH, 20).double() for _ in range(3)]
    whole, resumed, unprepared = (plain_trainer(folder, queue, **saving) for queue in queues)
    prepare(whole, queues[0]), prepare(resumed, queues[1])
    whole.train()
    dist.barrier()
    resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-2")
    resumed.evaluate()
    assert_close(
        [resumed.model.state_dict(), queues[1].state_dict()],
        [whole.model.state_dict(), queues[0].state_dict()],
    )
    prepare(unprepared)  # but not for its queue
    check.assertRaisesRegex(errors.UnsupportedError, "not prepared.*prepare", unprepared.evaluate)
    unprepared = plain_trainer(folder, queues[2], **saving)
    check.assertRaisesRegex(
        errors.UnsupportedError, "not prepared.*prepare", unprepared.train, f"{folder}/checkpoint-2"
    )

    def caching(*_):
        return dml_dist.cached_backward(torch.sum, encoder(), batch["embeddings"], chunk_size=4)

    check.assertRaisesRegex(
        errors.UnsupportedError,
        "cached_loss",
        plain_trainer(folder, caching, gradient_accumulation_steps=2).train,
    )
    print("matches one process")


class TestTrainers(RankTestCase):
    def assert_matches(self, job):
        self.assertEqual(launch_with_folder(job).count("matches one process"), 2)

    @starts_ranks
    def test_sentence_transformers(self):
        self.assert_matches(under_sentence_transformers)

    @starts_ranks
    def test_the_plain_trainer(self):
        self.assert_matches(under_the_plain_trainer)

    @starts_ranks
    def test_importing_loads_no_framework_and_installs_no_global_hook(self):
        self.assertEqual(subprocess.run([sys.executable, "-c", IMPORTING]).returncode, 0)
