"""A SupCon queue under Accelerate (`pip install accelerate`). `save_state` carries the queue.

torchrun --nproc-per-node 2 -m dml_dist.examples.with_accelerate
"""

import argparse
import os

import torch
from accelerate import Accelerator
from pytorch_metric_learning.losses import SupConLoss
from torch.utils.data import DataLoader

import dml_dist

from .common import EMBEDDING_SIZE, digits, mlp


def train(accelerator: Accelerator, epochs: range, load: str | None = None) -> torch.nn.ModuleDict:
    torch.manual_seed(0)
    train_set, held_out = digits()
    encoder = mlp()
    optimizer = torch.optim.Adam(encoder.parameters(), lr=2e-3)
    encoder, optimizer, val_loader = accelerator.prepare(
        encoder, optimizer, DataLoader(held_out, batch_size=64)
    )
    # The loss has no parameters, so it is registered instead of prepared.
    loss_fn = dml_dist.CrossBatchMemory(SupConLoss(), EMBEDDING_SIZE, memory_size=256)
    accelerator.register_for_checkpointing(loss_fn)
    if load:
        accelerator.load_state(load)

    # prepare() splits a loader's batches among the ranks, so the sampler yields the global batch whole.
    sampler = dml_dist.DistributedMPerClassSampler(train_set.tensors[1], m=12, batch_size=120, num_replicas=1)
    loader = accelerator.prepare(DataLoader(train_set, 120 // accelerator.num_processes, sampler=sampler))
    for epoch in epochs:
        loader.set_epoch(epoch)
        sampler.set_epoch(epoch)
        for pixels, labels, _ in loader:
            optimizer.zero_grad()
            accelerator.backward(loss_fn(encoder(pixels), labels))
            optimizer.step()
        with torch.no_grad():
            seen = [(encoder(pixels), labels, ids) for pixels, labels, ids in val_loader]
        embeddings, labels, ids = map(torch.cat, zip(*seen, strict=True))
        metrics = dml_dist.evaluate_retrieval(embeddings, labels, ids=ids)  # ids undo the loader's padding
        accelerator.print(f"epoch {epoch + 1:3d}  MAP@R {metrics['mean_average_precision_at_r']:.3f}")
    return torch.nn.ModuleDict({"encoder": accelerator.unwrap_model(encoder), "loss_fn": loss_fn})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    epochs = parser.parse_args().epochs
    accelerator = Accelerator(cpu=torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    train(accelerator, range(epochs))
    accelerator.end_training()


if __name__ == "__main__":
    main()
