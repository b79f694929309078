"""Train a DDP encoder with a SupCon queue, check it against one process, and evaluate retrieval.

torchrun --nproc-per-node 2 -m dml_dist.examples.digits
"""

import argparse
import copy

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses
from torch import Tensor, nn

import dml_dist

from .common import EMBEDDING_SIZE, data_parallel, digits, launched, mlp, own_share, say

BATCH_SIZE, MEMORY_SIZE = 128, 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps
    with launched() as device:
        torch.manual_seed(0)  # every rank draws the same global batches, and takes its share of each
        train, held_out = digits()
        pixels, labels, _ = (column.to(device) for column in train.tensors)
        encoder = data_parallel(mlp(), device)
        loss_fn = dml_dist.CrossBatchMemory(losses.SupConLoss(), EMBEDDING_SIZE, MEMORY_SIZE)
        optimizer = torch.optim.Adam(encoder.parameters(), lr=2e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        say(f"{dist.get_world_size()} rank(s) on {device.type}, over {dist.get_backend()}")
        say(f"CrossBatchMemory({loss_fn.extra_repr()})")

        for step in range(1, steps + 1):
            rows = own_share(torch.randperm(len(labels))[:BATCH_SIZE])
            noise = own_share(0.1 * torch.randn(BATCH_SIZE, 64)).to(device)
            loss = loss_fn(encoder(pixels[rows] + noise), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if step == 1 or step % 100 == 0:
                say(f"step {step:4d}/{steps}  loss {loss.item():.4f}")

        check_queues(loss_fn)
        check_gradients(encoder.module, loss_fn, pixels[:BATCH_SIZE], labels[:BATCH_SIZE])
        metrics = dml_dist.evaluate_retrieval(*dml_dist.embed(encoder, held_out))
        say(f"held-out precision@1 {metrics['precision_at_1']:.3f}")
        say(f"MAP@R {metrics['mean_average_precision_at_r']:.3f}")


def check_queues(loss_fn: dml_dist.CrossBatchMemory) -> None:
    for mine in (loss_fn.embedding_memory, loss_fn.label_memory):
        if not all(torch.equal(mine, theirs) for theirs in dml_dist.all_gather(mine[None])):
            raise SystemExit("the ranks hold different queues")
    say(f"all {dist.get_world_size()} rank(s) hold the same queue, bit for bit")


def check_gradients(
    encoder: nn.Module, loss_fn: dml_dist.CrossBatchMemory, pixels: Tensor, labels: Tensor
) -> None:
    """One more step in float64: shared out among the ranks, and whole through pml's own queue."""
    alone = copy.deepcopy(encoder).double()
    shared = data_parallel(copy.deepcopy(alone), pixels.device)
    ours = copy.deepcopy(loss_fn).double()
    theirs = losses.CrossBatchMemory(ours.loss, EMBEDDING_SIZE, MEMORY_SIZE)
    theirs.embedding_memory, theirs.label_memory = ours.embedding_memory.clone(), ours.label_memory.clone()
    theirs.queue_idx, theirs.has_been_filled = ours.queue_idx, ours.has_been_filled

    ours(shared(own_share(pixels).double()), own_share(labels)).backward()
    theirs(alone(pixels.double()), labels).backward()
    found, expected = (
        nn.utils.parameters_to_vector(w.grad for w in m.parameters() if w.grad is not None)
        for m in (shared, alone)
    )
    error = float((found - expected).norm() / expected.norm())
    if not error < 1e-9:
        raise SystemExit(f"the gradients differ from one process's by {error:.1e}")
    say(f"the gradients match pml in one process (relative error {error:.1e} in float64)")


if __name__ == "__main__":
    main()
