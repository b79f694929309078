"""What the Hugging Face trainers would get wrong without a word: each is right, refused or warned of."""

import copy
import itertools
import os
import signal
import unittest
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from torch import nn

import dml_dist
from dml_dist import CrossBatchMemory, DistributedLossWrapper, InfoNCELoss, errors
from dml_dist.integrations.sentence_transformers import Loss
from dml_dist.integrations.transformers.trainer import prepare
from tests.helpers.formulas import plain_infonce
from tests.helpers.launching import launch_with_folder
from tests.helpers.models import encoder
from tests.helpers.oracle import WIDTH, assert_close, everyones, labelled
from tests.helpers.queues import state
from tests.helpers.ranks import RankTestCase, starts_ranks
from tests.helpers.trainers import (
    WORDS,
    assert_took_an_sgd_step,
    plain_trainer,
    st_trainer,
    st_trainer_of,
    texts,
    tiny_model,
)
from tests.helpers.zoo import make_loss

check = unittest.TestCase()
PAIRS = {"query": texts(16, 0), "document": texts(16, 1)}


def count_warnings(words, call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return sum(words in str(each.message) for each in caught)


def learned_with_queue():
    temperature = torch.nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
    return InfoNCELoss(temperature, embedding_size=WIDTH, memory_size=60)


def evaluation(folder):
    for build in (lambda _: InfoNCELoss(), MultipleNegativesRankingLoss):
        trainer = st_trainer_of(folder, PAIRS, lambda model, build=build: Loss(model, build(model)))
        trainer.evaluate()
        check.assertRaisesRegex(errors.UnsupportedError, "DDP.*eval_on_start", trainer.train)
    trainer = st_trainer(folder, PAIRS, InfoNCELoss, eval_on_start=True)
    trainer.train()
    assert_close(*everyones(list(trainer.model.parameters())))
    scored = st_trainer(folder, PAIRS | {"score": [0.5] * 16}, InfoNCELoss, max_steps=2)
    check.assertEqual(count_warnings("InfoNCELoss ignores", scored.train), 1)


def padded_evaluation(folder):
    """The last global batch leaves the second rank one real row, or none."""
    for rows in (13, 11):
        (inputs, labels), supcon, sizes = labelled(rows).values(), losses.SupConLoss(), [8, rows - 8]
        embeddings = encoder()(inputs)
        batches = zip(embeddings.split(sizes), labels.split(sizes), strict=True)
        expected = sum(len(batch[0]) * supcon(*batch).item() for batch in batches) / rows
        wrapper = DistributedLossWrapper(supcon, True)
        for loss in (wrapper, lambda *batch: losses.SupConLoss()(*map(dml_dist.all_gather, batch))):
            trainer = plain_trainer(folder, loss, rows)
            prepare(trainer, *[wrapper] * (loss is wrapper))
            check.assertAlmostEqual(trainer.evaluate()["eval_loss"], expected, 6)
            predicted = trainer.predict(trainer.eval_dataset)
            assert_close(torch.from_numpy(predicted.predictions), embeddings)
            check.assertAlmostEqual(predicted.metrics["test_loss"], expected, 6)

    for rows, build in itertools.product((5, 3), (lambda _: InfoNCELoss(), MultipleNegativesRankingLoss)):
        columns = {"query": texts(rows, 0), "document": list(WORDS[:rows])}
        trainer = st_trainer_of(folder, columns, lambda model, build=build: Loss(model, build(model)))
        trainer.args.dataloader_drop_last = False
        features = [trainer.model.preprocess(column) for column in columns.values()]
        expected = MultipleNegativesRankingLoss(trainer.model)(features, None).item()
        check.assertAlmostEqual(trainer.evaluate()["eval_loss"], expected, 5)


def several_datasets(folder):
    """Each step is the single-process step on a global batch of one dataset."""
    datasets = {
        "pairs": PAIRS,
        "triplets": {"query": texts(27, 2), "document": texts(27, 3), "hard": texts(27, 4)},
    }
    for sampler, steps in (("round_robin", 4), ("proportional", 5)):
        options = {"max_steps": -1, "num_train_epochs": 1, "multi_dataset_batch_sampler": sampler}
        trainer = st_trainer(folder, datasets, InfoNCELoss, **options)
        trainer.train()
        check.assertEqual([trainer.state.global_step, *map(len, trainer.seen)], [steps, *[4] * steps])
        reference = tiny_model(folder)
        optimizer = torch.optim.SGD(reference.parameters(), 0.1)
        for batches in zip(*everyones(trainer.seen), strict=True):
            rows = [row for batch in batches for row in batch]
            (names,) = {tuple(name for name in row if name != "dataset_name") for row in rows}
            columns = [[row[name] for row in rows] for name in names]
            query, document, *hard = (
                reference(reference.preprocess(each))["sentence_embedding"] for each in columns
            )
            others, other_ids = (hard[0], columns[2]) if hard else (query[:0], [])
            optimizer.zero_grad()
            plain_infonce(query, document, others, columns[1], other_ids, 0.05).backward()
            optimizer.step()
        assert_close(trainer.model.state_dict(), reference.state_dict())

    def one_for_each(model):
        return {name: Loss(model, learned_with_queue()) for name in datasets}

    for split_batches, drop_last in ((False, True), (False, False), (True, True)):
        options = {
            "max_steps": -1,
            "num_train_epochs": 1,
            "accelerator_config": {"split_batches": split_batches},
        }
        trainer = st_trainer_of(folder, datasets, one_for_each, **options)
        trainer.args.dataloader_drop_last = drop_last
        trainer.train()
        assert_close(*everyones([loss.loss_fn.state_dict() for loss in trainer.loss.values()]))
        check.assertEqual(trainer.loss["triplets"].loss_fn.queue_idx, 48 if drop_last else 54)

    def unequal(model):
        return Loss(model, MultipleNegativesRankingLoss(model, scale=10 + dist.get_rank()))

    check.assertRaisesRegex(
        errors.RankMismatchError, "scale: 10.0 on rank 0", st_trainer_of(folder, PAIRS, unequal).train
    )


def adding_losses(folder):
    saving = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "output_dir": f"{folder}/added"}
    trainers = [st_trainer(folder, PAIRS, learned_with_queue, **saving) for _ in range(2)]
    others = [CrossBatchMemory(losses.SupConLoss(), WIDTH) for _ in trainers]
    others[0].enqueue(*labelled(3).values())
    for trainer, other in zip(trainers, others, strict=True):
        prepare(trainer), prepare(trainer, other), prepare(trainer, other)
    trainers[0].train()
    dist.barrier()
    trainers[1].train(f"{folder}/added/checkpoint-2")
    check.assertEqual((trainers[1].loss.loss_fn.queue_idx, others[1].queue_idx), (24, 6))
    assert_close(*(trainer.loss.state_dict() for trainer in trainers))

    late = st_trainer(folder, PAIRS, InfoNCELoss)
    late.loss = Loss(late.model, learned_with_queue())
    check.assertRaisesRegex(errors.UnsupportedError, "not prepared", late.train)


def own_parameters(folder):
    theirs, batch, reference = make_loss("ArcFaceLoss").double(), labelled(8), encoder()
    ours = DistributedLossWrapper(copy.deepcopy(theirs), True)
    trainer = plain_trainer(folder, ours)
    prepare(trainer, ours)
    trainer.train()
    value = theirs(reference(batch["embeddings"]), batch["labels"])
    assert_took_an_sgd_step(nn.ModuleList([trainer.model, ours]), nn.ModuleList([reference, theirs]), value)

    trainer = plain_trainer(folder, ours)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1)
    prepare(trainer, ours)
    check.assertRaisesRegex(errors.UnsupportedError, "loss.W.*never be trained", trainer.train)


def modifiers(folder):
    from sentence_transformers.sentence_transformer.losses import AdaptiveLayerLoss, MatryoshkaLoss

    def nested(build, chunk_size=None):
        return lambda model: MatryoshkaLoss(model, Loss(model, build(), chunk_size=chunk_size), [6, 3])

    for words, loss_of in (
        ("dims=", nested(InfoNCELoss, 2)),
        ("dims=", nested(learned_with_queue)),
        ("AdaptiveLayerLoss", lambda model: AdaptiveLayerLoss(model, Loss(model, InfoNCELoss()))),
    ):
        check.assertRaisesRegex(errors.UnsupportedError, words, st_trainer_of(folder, PAIRS, loss_of).train)
    outside = st_trainer_of(folder, PAIRS, nested(InfoNCELoss))
    inside = st_trainer(folder, PAIRS, lambda: InfoNCELoss(dims=(6, 3)))
    outside.train(), inside.train()
    assert_close(outside.model.state_dict(), inside.model.state_dict())


def checkpoints(folder):
    from transformers import TrainerCallback

    saving = {
        "max_steps": 3,
        "save_strategy": "steps",
        "save_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 1,
    }
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": False}
    trainer = st_trainer(folder, PAIRS, learned_with_queue, output_dir=f"{folder}/best", **saving, **best)
    trainer.train()
    first = st_trainer(folder, PAIRS, learned_with_queue)
    first.train()
    check.assertEqual(trainer.state.best_global_step, 1)  # the queue grows, and with it the loss
    assert_close(trainer.loss.loss_fn.state_dict(), first.loss.loss_fn.state_dict())

    class Terminated(TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            (callback,) = (
                each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")
            )
            with mock.patch("threading.Timer", lambda _, function: mock.Mock(start=function)):
                os.kill(os.getpid(), signal.SIGTERM)
            check.assertTrue(callback.jit_manager.is_checkpoint_requested)

    # Each rank is a group of its own, and so has another queue.
    group, _ = dist.new_subgroups(1)
    queues = [CrossBatchMemory(losses.SupConLoss(), WIDTH, 20, sharded=True, group=group) for _ in range(2)]
    trainer = plain_trainer(folder, queues[0], max_steps=3, enable_jit_checkpoint=True)
    prepare(trainer, queues[0])
    trainer.add_callback(Terminated())
    with mock.patch("os.remove"):  # the ranks race to remove one marker file
        trainer.train()
    dist.barrier()
    resumed = plain_trainer(folder, queues[1], max_steps=1)
    prepare(resumed, queues[1])
    with mock.patch.object(resumed, "training_step", return_value=torch.zeros(())):
        resumed.train(f"{folder}/checkpoint-1")
    check.assertEqual((state(queues[1]), queues[1].queue_idx), (state(queues[0]), 4))


def scaling(folder):
    from transformers import Trainer

    class OwnPredictions(Trainer):
        def prediction_step(self, model, inputs, *_, **__):
            return self.compute_loss(model, inputs).detach(), None, None

    queue = CrossBatchMemory(losses.SupConLoss(), WIDTH, 20)
    unscaled = {"average_tokens_across_devices": False}
    trainer = plain_trainer(folder, queue, kind=OwnPredictions, **unscaled)
    check.assertRaisesRegex(errors.UnsupportedError, "not prepared", trainer.evaluate)
    trainer = plain_trainer(folder, queue, gradient_accumulation_steps=2, **unscaled)
    check.assertRaisesRegex(errors.UnsupportedError, "not prepared", trainer.train)
    check.assertEqual(queue.queue_idx, 0)

    ours = DistributedLossWrapper(losses.SupConLoss())
    by_hand = lambda *batch: ours.loss(*map(dml_dist.all_gather, batch))  # noqa: E731
    halved = lambda *batch: ours(*batch) / 2  # noqa: E731
    trainers = [
        plain_trainer(folder, loss, 16, gradient_accumulation_steps=2, **unscaled)
        for loss in (halved, by_hand, ours)
    ]
    prepare(trainers[0])
    trainers[0].loss_is_scaled_for_ga = True  # for a loss that is divided by hand
    prepare(trainers[1])
    with mock.patch.object(Trainer, "loss_is_scaled_for_ga"):
        del Trainer.loss_is_scaled_for_ga  # as before transformers 5, whose rule is that of None
        prepare(trainers[2], ours)
    for each in trainers:
        each.train()
        assert_close(each.model.state_dict(), trainers[0].model.state_dict())


def all_of_them(folder):
    for job in (
        evaluation,
        padded_evaluation,
        several_datasets,
        adding_losses,
        own_parameters,
        modifiers,
        checkpoints,
        scaling,
    ):
        job(folder)
    print("all is well")


def accumulating_alone(folder):
    trainer = plain_trainer(
        folder, DistributedLossWrapper(losses.SupConLoss()), gradient_accumulation_steps=2, ddp_backend=None
    )
    check.assertRaisesRegex(errors.UnsupportedError, "not prepared", trainer.train)
    print("all is well")


class TestTrainerEdges(RankTestCase):
    @starts_ranks
    def test_on_two_ranks(self):
        self.assertEqual(launch_with_folder(all_of_them).count("all is well"), 2)

    @starts_ranks
    def test_in_one_process(self):
        self.assertIn("all is well", launch_with_folder(accumulating_alone, ranks=None))
