"""What the examples share: the launch, the data and a small encoder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

EMBEDDING_SIZE = 32

_groups: list[object] = []  # torch can deadlock if DDP is left with the last reference to a group


@contextmanager
def launched() -> Iterator[torch.device]:
    """Join torchrun's ranks, over NCCL if each has a GPU, or run as the only rank. Yields the device."""
    has_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if has_gpu else torch.device("cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    backend = "nccl" if has_gpu else "gloo"
    if dist.is_torchelastic_launched():
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    _groups.append(dist.group.WORLD)
    yield device
    dist.destroy_process_group()


def say(message: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(message, flush=True)


def digits() -> tuple[TensorDataset, TensorDataset]:
    """1,297 training and 500 held-out rows of (64 pixels, label, id).

    The data is UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
    """
    data = load_digits()
    ids = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    columns = (
        torch.tensor(data.data / 16, dtype=torch.get_default_dtype())[ids],
        torch.tensor(data.target)[ids],
        ids,
    )
    return TensorDataset(*(c[500:] for c in columns)), TensorDataset(*(c[:500] for c in columns))


def own_share(rows: Tensor) -> Tensor:
    return rows.tensor_split(dist.get_world_size())[dist.get_rank()]


def mlp(inputs: int = 64) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, EMBEDDING_SIZE)
    )


def data_parallel(module: nn.Module, device: torch.device) -> DistributedDataParallel:
    return DistributedDataParallel(module.to(device), device_ids=[device] if device.type == "cuda" else None)
