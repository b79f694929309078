"""Sharded heads beside their oracles."""

import torch
from pytorch_metric_learning import losses
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from dml_dist import CrossBatchMemory, DistributedLossWrapper
from tests.helpers.oracle import WIDTH, assert_close, labelled, leaves, shard, sharded
from tests.helpers.ranks import DEVICE
from tests.helpers.zoo import make_loss


def own_columns(case, matrix, loss):
    by_class = matrix.unflatten(1, (-1, getattr(loss, "sub_centers", 1)))
    return by_class.tensor_split(case.size, 1)[case.rank].flatten(1)


def assert_same_head_step(case, ours, theirs, batch, counts=None, call_theirs=None):
    whole, own = leaves(batch), leaves(sharded(case, batch, counts))
    ours.zero_grad(), theirs.zero_grad()
    actual, expected = ours(**own), (call_theirs or theirs)(**whole)
    (3 * actual).backward(), (3 * expected).backward()
    assert_close(
        [actual, own["embeddings"].grad],
        [expected, case.size * shard(case, whole["embeddings"].grad, counts)],
    )
    for (name, mine), weight in zip(ours.loss.named_parameters(), theirs.parameters(), strict=True):
        assert_close(mine.grad, own_columns(case, weight.grad, theirs) if name == "W" else weight.grad, name)


class Both(nn.Module):
    def __init__(self, sharded, group=None, optimizer=torch.optim.Adam):
        super().__init__()
        options = {"sharded": sharded, "group": group}
        self.queue = CrossBatchMemory(losses.SupConLoss(), WIDTH, 59, **options)
        self.head = DistributedLossWrapper(make_loss("ArcFaceLoss", num_classes=7), **options)
        self.optimizer = optimizer(self.to(DEVICE, torch.float64).parameters(), 0.1)

    def steps(self, place, seeds):
        values = []
        for seed in seeds:
            own = leaves(sharded(place, labelled(seed=seed)))
            values.append(self.queue(**own) + self.head(**own))
            values[-1].backward()
            self.optimizer.step(), self.zero_grad()
        return values

    def saved(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self, self.optimizer), strict=True))
