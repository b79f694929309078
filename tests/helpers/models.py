"""Tiny encoders, and comparing their gradients."""

import torch
from torch import nn

from tests.helpers.oracle import WIDTH, assert_close
from tests.helpers.ranks import DEVICE


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(WIDTH, 10), nn.Tanh(), nn.Linear(10, WIDTH))
        self.loss = loss
        self.to(DEVICE, torch.float64)

    def forward(self, embeddings, labels):
        return self.loss(self.encoder(embeddings), labels)


def encoder(*middle, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 10), *middle, nn.Tanh(), nn.Linear(10, WIDTH)).to(DEVICE, dtype)


def assert_same_gradients(ours, theirs, tolerance=1e-9):
    for mine, (name, weight) in zip(ours.parameters(), theirs.named_parameters(), strict=True):
        assert_close(mine.grad, weight.grad, name, tolerance)
