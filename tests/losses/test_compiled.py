"""A user's function under torch.compile gives the results of the plain function in one process."""

import torch
from torch.nn.functional import cross_entropy

from dml_dist import AnchorLoss, DistributedLossWrapper, RowLoss
from tests.helpers.oracle import assert_close, assert_same_step, labelled, layouts, randn, shard, tiny_blocks
from tests.helpers.ranks import RankTestCase, on_ranks, slow


def moco(rows, batch, index, scale, queue):
    queries = scale * rows["q"]
    logits = torch.cat([queries @ batch["k"].T, queries @ queue.T], 1)
    return {"loss": cross_entropy(logits, index, reduction="none"), "top": logits.amax(1)}


def soft_nearest(scores, positive, negative):
    weights = (4 * scores).exp()
    return (weights * negative).sum(1).log1p() - (weights * positive).sum(1).log1p()


def assert_row_loss_is_exact(case, function, all_counts):
    loss, queue = RowLoss(function, chunk_size=4), randn(20, 6, seed=2)
    for counts in all_counts:
        whole = {name: randn(12, 6, seed=seed).requires_grad_() for seed, name in enumerate("qk")}
        local = {name: shard(case, rows.detach(), counts).requires_grad_() for name, rows in whole.items()}
        scales = [randn().requires_grad_() for _ in range(2)]
        ours = loss(local, scale=scales[0], queue=queue)
        theirs = moco(whole, whole, torch.arange(12, device=queue.device), scales[1], queue)
        (ours + theirs["loss"].mean()).backward()
        assert_close([ours, loss.stats["top"]], [theirs["loss"].mean(), theirs["top"].mean()])
        assert_close(scales[0].grad, scales[1].grad)
        for name, rows in whole.items():
            assert_close(local[name].grad, case.size * shard(case, rows.grad, counts))


@slow
class TestCompiledFunctions(RankTestCase):
    @on_ranks(3)
    def test_on_uneven_ranks_and_chunks(self):
        assert_row_loss_is_exact(self, torch.compile(moco, backend="aot_eager"), layouts(12, self.size))
        ours = DistributedLossWrapper(AnchorLoss(torch.compile(soft_nearest, backend="aot_eager")), True)
        with tiny_blocks():
            assert_same_step(self, ours, AnchorLoss(soft_nearest), labelled())

    def test_with_inductor(self):
        assert_row_loss_is_exact(self, torch.compile(moco, dynamic=False), [[12]] * 2)
