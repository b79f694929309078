"""Match the top half of a digit with its bottom half: CLIP's loss, on a batch embedded in chunks.

torchrun --nproc-per-node 2 -m dml_dist.examples.two_towers
"""

import argparse
import math

import torch
from pytorch_metric_learning.losses import NTXentLoss
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import dml_dist

from .common import data_parallel, digits, launched, mlp, own_share, say


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    with launched() as device:
        torch.manual_seed(0)
        train, held_out = digits()
        top, bottom = data_parallel(mlp(32), device), data_parallel(mlp(32), device)
        log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07), device=device))
        clip = dml_dist.TwoTowerLoss(NTXentLoss())
        optimizer = torch.optim.Adam([*top.parameters(), *bottom.parameters(), log_scale], lr=2e-3)

        def loss_fn(a: Tensor, b: Tensor) -> Tensor:
            return clip(a, b, temperature=(-log_scale).exp())

        for step in range(1, steps + 1):
            pixels = own_share(train.tensors[0][torch.randperm(len(train))[:512]]).to(device)
            optimizer.zero_grad()
            loss = dml_dist.cached_backward(loss_fn, [top, bottom], pixels.chunk(2, dim=1), chunk_size=64)
            optimizer.step()
            if step == 1 or step % 20 == 0:
                say(f"step {step:4d}  loss {loss.item():.4f}  temperature {math.exp(-log_scale.item()):.4f}")

        pixels, _, ids = held_out.tensors
        queries = dml_dist.embed(top, TensorDataset(pixels[:, :32], ids))
        references = dml_dist.embed(bottom, TensorDataset(pixels[:, 32:], ids))
        metrics = dml_dist.evaluate_retrieval(*queries, *references, k=10)
        say(f"recall@10 among 500 (chance is 0.020) {metrics['recall_at_10']:.3f}")


if __name__ == "__main__":
    main()
