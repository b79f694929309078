"""The Lightning and Accelerate examples, with the real packages, against plain loops in one process."""

import os

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses

from dml_dist import DistributedLossWrapper, DistributedMPerClassSampler, cached_loss
from dml_dist.examples.common import EMBEDDING_SIZE, digits, mlp
from tests.helpers.launching import launch, launch_with_folder
from tests.helpers.models import assert_same_gradients, encoder
from tests.helpers.oracle import assert_close, labelled
from tests.helpers.ranks import RankTestCase, starts_ranks

EPOCHS = 2


def outcome(model, queue):
    return model.state_dict(), queue.embedding_memory, queue.label_memory, queue.queue_idx


def in_one_process():
    torch.manual_seed(0)
    model, (pixels, labels, _) = mlp(), digits()[0].tensors
    queue = losses.CrossBatchMemory(losses.SupConLoss(), EMBEDDING_SIZE, 256)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    sampler = DistributedMPerClassSampler(labels, 12, 120, num_replicas=1)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for rows in torch.tensor(list(sampler)).split(120):
            optimizer.zero_grad()
            queue(model(pixels[rows]), labels[rows]).backward()
            optimizer.step()
    return outcome(model, queue)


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


def caching_under_lightning_and_fabric():
    import lightning

    batch, loss = labelled(12), DistributedLossWrapper(losses.SupConLoss(), True)
    expected = encoder()
    loss.loss(expected(batch["embeddings"]), batch["labels"]).backward()

    def step(model):
        rows, labels = (part.split([9, 3])[dist.get_rank()] for part in batch.values())
        return cached_loss(lambda x: loss(x, labels), model, rows, chunk_size=3)

    class Module(lightning.LightningModule):
        def training_step(self, _):
            return step(self.encoder)

        def on_before_optimizer_step(self, _):
            assert_same_gradients(self.encoder, expected)
            print("Lightning matches")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    module, quiet = Module(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module.encoder = encoder()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=1, accumulate_grad_batches=2, **quiet
    )
    trainer.fit(module, [0.0] * 6)
    fabric = lightning.Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    model = fabric.setup(encoder())
    for _ in range(3):
        model.zero_grad()
        fabric.backward(step(model))
        assert_same_gradients(model, expected)
        print("Fabric matches")


def compare(job, folder):
    torch.set_default_dtype(torch.float64)
    assert_close(job(folder), in_one_process())
    print("matches one process")


class TestFrameworks(RankTestCase):
    def assert_matches(self, job):
        self.assertIn("matches one process", launch_with_folder(compare, job))

    @starts_ranks
    def test_lightning(self):
        self.assert_matches(with_lightning)

    @starts_ranks
    def test_accelerate(self):
        self.assert_matches(with_accelerate)

    @starts_ranks
    def test_gradient_caching(self):
        output = launch(caching_under_lightning_and_fabric)
        self.assertEqual((output.count("Lightning matches"), output.count("Fabric matches")), (6, 6))
