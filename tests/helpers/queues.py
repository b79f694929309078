"""Our queues beside their oracles."""

import copy

import torch
from pytorch_metric_learning import losses
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from dml_dist import CrossBatchMemory
from tests.helpers.oracle import WIDTH, assert_same_step, randn
from tests.helpers.ranks import DEVICE


def queues(loss, size=23, miner=None, **options):
    theirs = losses.CrossBatchMemory(copy.deepcopy(loss), WIDTH, size, miner).to(DEVICE, torch.float64)
    ours = CrossBatchMemory(copy.deepcopy(loss), WIDTH, size, miner, **options).to(DEVICE, torch.float64)
    return ours, theirs


def state(queue):
    return (
        queue.embedding_memory.tolist(),
        queue.label_memory.tolist(),
        queue.queue_idx,
        queue.has_been_filled,
    )


def compared_without_own_copy(queue):
    """What pml's queue would give if its miner never saw an anchor's own copy."""

    def call(embeddings, labels):
        queue.add_to_memory(embeddings, labels, len(labels))
        filled = queue.memory_size if queue.has_been_filled else queue.queue_idx
        refs, ref_labels = queue.embedding_memory[:filled], queue.label_memory[:filled]
        found = []
        for row, own in enumerate(queue.curr_batch_idx):
            slots = torch.where(torch.arange(filled, device=DEVICE) != own)[0]
            mine = queue.miner or (lambda a, y, r, z: lmu.get_all_pairs_indices(y, z))
            mined = mine(embeddings[row : row + 1], labels[row : row + 1], refs[slots], ref_labels[slots])
            anchor_parts = (0,) if len(mined) == 3 else (0, 2)
            found.append([part + row if i in anchor_parts else slots[part] for i, part in enumerate(mined)])
        return queue.loss(
            embeddings, labels, tuple(map(torch.cat, zip(*found, strict=True))), refs, ref_labels
        )

    return call


class PlainMoCo(nn.Module):
    def __init__(self, size, temperature, width=WIDTH):
        super().__init__()
        self.size, self.temperature, self.keys = size, temperature, randn(0, width)

    def forward(self, embeddings, keys):
        queries, keys = normalize(embeddings), normalize(keys).detach()
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.keys.to(queries).T], dim=1)
        self.keys = torch.cat([self.keys, keys])[-self.size :]
        return cross_entropy(logits / self.temperature, logits.new_zeros(len(logits), dtype=torch.int64))


def views(rows, seed):
    return {"embeddings": randn(rows, WIDTH, seed=seed), "keys": randn(rows, WIDTH, seed=100 + seed)}


def assert_same_moco_step(case, ours, theirs, batch, counts=None):
    assert_same_step(
        case, ours, theirs, batch, counts, call_ours=lambda embeddings, keys: ours(embeddings, keys)
    )
