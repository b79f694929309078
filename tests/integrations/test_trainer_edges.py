"""What the Hugging Face trainers would get wrong without a word: each is right, refused or warned of."""

import os
import signal
import unittest
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses

import dml_dist
from dml_dist import CrossBatchMemory, DistributedLossWrapper, InfoNCELoss, errors
from dml_dist.integrations.sentence_transformers import Loss
from dml_dist.integrations.transformers import prepare
from tests.helpers.launching import launch_with_folder
from tests.helpers.oracle import WIDTH, assert_close, everyones
from tests.helpers.queues import state
from tests.helpers.ranks import RankTestCase, starts_ranks
from tests.helpers.trainers import plain_trainer, st_trainer, st_trainer_of, texts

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
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    for build in (lambda _: InfoNCELoss(), MultipleNegativesRankingLoss):
        trainer = st_trainer_of(folder, PAIRS, lambda model, build=build: Loss(model, build(model)))
        check.assertEqual(count_warnings("pads its last", trainer.evaluate), 0)
        check.assertRaisesRegex(errors.UnsupportedError, "DDP.*eval_on_start", trainer.train)
    trainer = st_trainer(folder, PAIRS, InfoNCELoss, eval_on_start=True)
    trainer.train()
    assert_close(*everyones(list(trainer.model.parameters())))
    five = {name: column[:5] for name, column in PAIRS.items()}
    wrapper = DistributedLossWrapper(losses.SupConLoss())
    padded = [st_trainer(folder, five, InfoNCELoss), plain_trainer(folder, wrapper, 5)]
    padded[0].args.dataloader_drop_last = False
    prepare(padded[1], wrapper)
    check.assertEqual([count_warnings("pads its last", each.evaluate) for each in padded], [1, 1])
    scored = st_trainer(folder, PAIRS | {"score": [0.5] * 16}, InfoNCELoss, max_steps=2)
    check.assertEqual(count_warnings("InfoNCELoss ignores", scored.train), 1)


def several_datasets(folder):
    def trainer(build, **changes):
        def loss_of(model):
            return {name: Loss(model, build(name)) for name in ("news", "code")}

        options = {"max_steps": 2, "multi_dataset_batch_sampler": "round_robin"}
        return st_trainer_of(folder, {"news": PAIRS, "code": PAIRS}, loss_of, **options, **changes)

    for build in (lambda _: learned_with_queue(), lambda name: InfoNCELoss(0.1 if name == "news" else 0.2)):
        words = "'news' on rank 0, but 'code' on rank 1.*split_batches"
        check.assertRaisesRegex(errors.RankMismatchError, words, trainer(build).train)
    shared = learned_with_queue()
    for each in (
        trainer(lambda _: InfoNCELoss()),
        trainer(lambda _: shared),
        trainer(lambda _: learned_with_queue(), accelerator_config={"split_batches": True}),
    ):
        each.train()
        assert_close(*everyones([loss.loss_fn.state_dict() for loss in each.loss.values()]))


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
    check.assertRaisesRegex(errors.UnsupportedError, "evaluating.*prepare", trainer.evaluate)
    trainer = plain_trainer(folder, queue, gradient_accumulation_steps=2, **unscaled)
    check.assertRaisesRegex(errors.UnsupportedError, "accumulation.*prepare", trainer.train)
    check.assertEqual(queue.queue_idx, 0)

    ours = DistributedLossWrapper(losses.SupConLoss())
    by_hand = lambda *batch: ours.loss(*map(dml_dist.all_gather, batch))  # noqa: E731
    halved = lambda *batch: ours(*batch) / 2  # noqa: E731
    trainers = [
        plain_trainer(folder, loss, 16, gradient_accumulation_steps=2, **unscaled)
        for loss in (halved, by_hand, ours)
    ]
    trainers[0].loss_is_scaled_for_ga = True
    prepare(trainers[1])
    with mock.patch.object(Trainer, "loss_is_scaled_for_ga"):
        del Trainer.loss_is_scaled_for_ga  # as before transformers 5, whose rule is that of None
        prepare(trainers[2], ours)
    for each in trainers:
        each.train()
        assert_close(each.model.state_dict(), trainers[0].model.state_dict())


def all_of_them(folder):
    for job in (evaluation, several_datasets, modifiers, checkpoints, scaling):
        job(folder)
    print("all is well")


def accumulating_alone(folder):
    trainer = plain_trainer(
        folder, DistributedLossWrapper(losses.SupConLoss()), gradient_accumulation_steps=2, ddp_backend=None
    )
    check.assertRaisesRegex(errors.UnsupportedError, "accumulation.*prepare", trainer.train)
    print("all is well")


class TestTrainerEdges(RankTestCase):
    @starts_ranks
    def test_on_two_ranks(self):
        self.assertEqual(launch_with_folder(all_of_them).count("all is well"), 2)

    @starts_ranks
    def test_in_one_process(self):
        self.assertIn("all is well", launch_with_folder(accumulating_alone, ranks=None))
