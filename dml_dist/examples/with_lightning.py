"""A SupCon queue under Lightning (`pip install lightning`). Its checkpoints carry the queue.

torchrun --nproc-per-node 2 -m dml_dist.examples.with_lightning
"""

import argparse
import os
from typing import Any

import lightning
import torch
from pytorch_metric_learning.losses import SupConLoss
from torch import Tensor
from torch.utils.data import DataLoader

import dml_dist

from .common import EMBEDDING_SIZE, digits, mlp, say


class Embedder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = mlp()
        self.loss_fn = dml_dist.CrossBatchMemory(SupConLoss(), EMBEDDING_SIZE, memory_size=256)
        self.train_set, self.held_out = digits()
        self.seen: list[tuple[Tensor, Tensor, Tensor]] = []

    def train_dataloader(self) -> DataLoader[Any]:
        rows = 120 // self.trainer.world_size
        sampler = dml_dist.DistributedMPerClassSampler(self.train_set.tensors[1], m=12, batch_size=rows)
        return DataLoader(self.train_set, batch_size=rows, sampler=sampler)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.held_out, batch_size=50)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        pixels, labels, _ = batch
        loss = self.loss_fn(self.encoder(pixels), labels)
        self.log("loss", loss)  # already global: no sync_dist
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        pixels, labels, ids = batch
        embeddings = self.encoder(pixels)
        self.seen.append((embeddings, labels, ids))
        # In eval mode, nothing is enqueued.
        self.log("val_loss", self.loss_fn(embeddings, labels), sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        embeddings, labels, ids = map(torch.cat, zip(*self.seen, strict=True))
        self.seen.clear()
        metrics = dml_dist.evaluate_retrieval(embeddings, labels, ids=ids)
        if not self.trainer.sanity_checking:
            say(f"epoch {self.current_epoch + 1:3d}  MAP@R {metrics['mean_average_precision_at_r']:.3f}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    epochs = parser.parse_args().epochs
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= ranks else "cpu",
        devices=ranks,
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Embedder())


if __name__ == "__main__":
    main()
