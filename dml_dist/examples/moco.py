"""MoCo, without labels. Stop it at any time and start it again: it resumes, on any number of ranks.

torchrun --nproc-per-node 2 -m dml_dist.examples.moco --checkpoint moco.pt
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import dml_dist

from .common import EMBEDDING_SIZE, data_parallel, digits, launched, mlp, own_share, say


def augmented(pixels: Tensor) -> Tensor:
    return (pixels + 0.2 * torch.randn_like(pixels)) * (torch.rand_like(pixels) > 0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint", type=Path, help="the file to resume from and save to")
    args = parser.parse_args()
    with launched() as device:
        torch.manual_seed(0)
        train, held_out = digits()
        encoder = data_parallel(mlp(), device)
        key_encoder = AveragedModel(encoder.module, multi_avg_fn=get_ema_multi_avg_fn(0.99))
        loss_fn = dml_dist.MoCoLoss(EMBEDDING_SIZE, memory_size=512, temperature=0.2)
        optimizer = torch.optim.SGD(encoder.parameters(), lr=0.05, momentum=0.9)
        modules = nn.ModuleDict({"encoder": encoder.module, "key_encoder": key_encoder, "loss": loss_fn})
        done = 0
        if args.checkpoint and args.checkpoint.exists():
            saved = torch.load(args.checkpoint, map_location=device, weights_only=True)
            modules.load_state_dict(saved["modules"])
            optimizer.load_state_dict(saved["optimizer"])
            done = saved["step"]
            say(f"resumed after step {done}")

        for step in range(done + 1, args.steps + 1):
            torch.manual_seed(step)  # the batch depends on the step alone, so a resumed run repeats it
            batch = train.tensors[0][torch.randperm(len(train))[:128]]
            first, second = (own_share(augmented(batch)).to(device) for _ in range(2))
            with torch.no_grad():
                shuffled, unshuffle = dml_dist.shuffle_batch(second)  # matters once the encoder has BatchNorm
                keys = unshuffle(key_encoder(shuffled))
            loss = loss_fn(encoder(first), keys)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            key_encoder.update_parameters(encoder.module)
            if step % 20 == 0 or step == args.steps:
                say(f"step {step:4d}  loss {loss.item():.4f}")
                if args.checkpoint and dist.get_rank() == 0:  # every rank holds the whole state
                    partial = args.checkpoint.with_suffix(".partial")
                    state = {
                        "modules": modules.state_dict(),
                        "optimizer": optimizer.state_dict(),
                        "step": step,
                    }
                    torch.save(state, partial)
                    partial.replace(args.checkpoint)

        metrics = dml_dist.evaluate_retrieval(*dml_dist.embed(encoder, held_out))
        say(f"precision@1 {metrics['precision_at_1']:.3f}")


if __name__ == "__main__":
    main()
