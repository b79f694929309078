"""The Lightning and Accelerate examples, with the real packages, against plain loops in one process."""

import os
import tempfile

import torch
from pytorch_metric_learning import losses

from dml_dist import DistributedMPerClassSampler
from dml_dist.examples.common import EMBEDDING_SIZE, digits, mlp

from .launching import launch
from .oracle import assert_close
from .ranks import RankTestCase, starts_ranks

EPOCHS = 2


def outcome(encoder, queue):
    return encoder.state_dict(), queue.embedding_memory, queue.label_memory, queue.queue_idx


def in_one_process():
    torch.manual_seed(0)
    encoder, (pixels, labels, _) = mlp(), digits()[0].tensors
    queue = losses.CrossBatchMemory(losses.SupConLoss(), EMBEDDING_SIZE, 256)
    optimizer = torch.optim.Adam(encoder.parameters(), lr=2e-3)
    sampler = DistributedMPerClassSampler(labels, 12, 120, num_replicas=1)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for rows in torch.tensor(list(sampler)).split(120):
            optimizer.zero_grad()
            queue(encoder(pixels[rows]), labels[rows]).backward()
            optimizer.step()
    return outcome(encoder, queue)


def with_lightning(folder):
    """One epoch, a checkpoint, and a second epoch in a new model. Each validates, after a sanity check."""
    import lightning

    from dml_dist.examples.with_lightning import Embedder

    checkpoint = os.path.join(folder, "lightning.ckpt")
    for epochs in range(1, EPOCHS + 1):
        torch.manual_seed(epochs - 1)
        model = Embedder()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=epochs, **quiet)
        trainer.fit(model, ckpt_path=checkpoint if epochs > 1 else None)
        trainer.save_checkpoint(checkpoint)
    return outcome(model.encoder, model.loss_fn)


def with_accelerate(folder):
    from accelerate import Accelerator

    from dml_dist.examples.with_accelerate import train

    first, second = Accelerator(cpu=True), Accelerator(cpu=True)
    train(first, range(1))
    first.save_state(folder)
    first.wait_for_everyone()
    model = train(second, range(1, EPOCHS), load=folder)

    # A queue inside a prepared model goes through safetensors instead.
    third = Accelerator(cpu=True)
    third.prepare(model)
    third.save_state(os.path.join(folder, "inside"))
    third.wait_for_everyone()
    model["loss_fn"].reset_queue()
    third.load_state(os.path.join(folder, "inside"))
    return outcome(model["encoder"], model["loss_fn"])


def compare(job, folder):
    torch.set_default_dtype(torch.float64)
    assert_close(job(folder), in_one_process())
    print("matches one process")


class TestFrameworks(RankTestCase):
    def assert_matches(self, job):
        with tempfile.TemporaryDirectory() as folder:
            self.assertIn("matches one process", launch(compare, job, folder))

    @starts_ranks
    def test_lightning(self):
        self.assert_matches(with_lightning)

    @starts_ranks
    def test_accelerate(self):
        self.assert_matches(with_accelerate)
