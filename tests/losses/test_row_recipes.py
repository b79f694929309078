"""The recipes for RowLoss as they are written, against each paper's formula in one process."""

import torch
from torch.nn import functional as F

import dml_dist
from tests.helpers.formulas import number, plain_maxsim
from tests.helpers.models import encoder
from tests.helpers.oracle import WIDTH, assert_close, randint, randn, shard
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks
from tests.helpers.recipes import run

ROWS = 11
ITSELF = torch.eye(ROWS, dtype=torch.bool, device=DEVICE)


def unit(*shape, seed):
    return F.normalize(randn(ROWS, *shape, WIDTH, seed=seed), dim=-1).requires_grad_()


def softmax_loss(right, *logits):
    return (torch.cat(logits, 1).logsumexp(1) - right).mean()


class TestRowRecipes(RankTestCase):
    def assert_recipe(self, words, expected, whole, trimmed=lambda rows: rows, **shared):
        own = {name: trimmed(shard(self, rows)) for name, rows in whole.items()}
        made = run("row-loss", words, F=F, **own, **shared)
        leaves = [rows for rows in whole.values() if rows.requires_grad]
        ours, theirs = (
            torch.autograd.grad(loss, [*leaves, *shared.values()]) for loss in (made.loss, expected)
        )
        assert_close([made.loss, ours[len(leaves) :]], [expected, theirs[len(leaves) :]])
        for mine, gradient in zip(ours[: len(leaves)], theirs, strict=False):
            assert_close(shard(self, mine), self.size * shard(self, gradient))
        return made

    @on_ranks(2)
    def test_infonce_in_four_directions(self):
        q, d, log_scale = unit(seed=0), unit(seed=1), number(1.5)
        whole = {"queries": q, "documents": d}
        qd, qq, dd = (log_scale.exp() * a @ b.T for a, b in ((q, d), (q, q), (d, d)))
        expected = softmax_loss(
            qd.diagonal(), qd, qd.T, *(each.masked_fill(ITSELF, -torch.inf) for each in (qq, dd))
        )
        self.assert_recipe("def four_directions", expected, whole, log_scale=log_scale)

    @on_ranks(2)
    def test_several_positives(self):
        q, d = unit(seed=0), F.normalize(randn(25, WIDTH, seed=1)).requires_grad_()
        ids, answers = torch.arange(ROWS, device=DEVICE), randint(ROWS + 1, 25) - 1
        log_p = (20 * q @ d.T).log_softmax(1)
        expected = -sum(log_p[i, answers == i].mean() for i in answers.unique().tolist() if i >= 0) / ROWS
        whole = {"queries": q, "query_ids": ids, "documents": d, "answered_ids": answers}
        self.assert_recipe("def several_positives", expected, whole)

    @on_ranks(2)
    def test_several_labels(self):
        z, tags, expected = unit(seed=0), randn(ROWS, 4, seed=1) > 0.5, 0
        for i in range(ROWS):
            others = ~ITSELF[i]
            jaccard = (tags[i] & tags[others]).sum(1).double() / (tags[i] | tags[others]).sum(1).clamp(min=1)
            if jaccard.any():
                expected = expected - jaccard @ (10 * z[others] @ z[i]).log_softmax(0) / jaccard.sum() / ROWS
        self.assertFalse(tags.any(1).all())
        self.assert_recipe("def multi_label", expected, {"embeddings": z, "tags": tags})

    @on_ranks(2)
    def test_a_guide_s_mask(self):
        q, d, gq, gd = (unit(seed=seed) for seed in range(4))
        gq, gd = gq.detach(), gd.detach()
        limits = (gq @ gd.T).diagonal()[:, None]
        logits = [
            (20 * a @ b.T).masked_fill(x @ y.T > limits, -torch.inf)
            for a, b, x, y in ((q, d, gq, gd), (q, q, gq, gq), (d, d, gd, gd))
        ]
        whole = {"queries": q, "documents": d, "guide_queries": gq, "guide_documents": gd}
        self.assert_recipe("def guided", softmax_loss(logits[0].diagonal(), *logits), whole)

    @on_ranks(2)
    def test_distillation(self):
        q, candidates, teacher = unit(seed=0), unit(4, seed=1), 5 * randn(ROWS, 4, seed=2)
        student = 20 * (q[:, None] * candidates).sum(2)
        kl = F.kl_div(student.log_softmax(1), teacher.log_softmax(1), reduction="batchmean", log_target=True)
        mse = F.mse_loss(*(scores[:, :1] - scores[:, 1:] for scores in (student, teacher)))
        whole = {"queries": q, "candidates": candidates, "teacher_scores": teacher}
        made = self.assert_recipe("def distilled", kl + 0.1 * mse, whole)
        assert_close(made.loss_fn.stats, {"kl": kl, "margin_mse": mse})

    @on_ranks(2)
    def test_colbert(self):
        q, d, hard = (unit(5, seed=seed) for seed in range(3))
        q_mask, d_mask, hard_mask = masks = [randn(ROWS, 5, seed=seed) > -0.5 for seed in range(3)]
        for mask in masks:
            mask[:, 0], mask[: ROWS // 3, 3:] = True, False
        scores = plain_maxsim(q, torch.cat([d, hard]), q_mask, torch.cat([d_mask, hard_mask]))
        whole = {"queries": q, "documents": d, "negatives": hard}
        whole |= {"query_mask": q_mask, "document_mask": d_mask, "negative_mask": hard_mask}
        tokens = 3 if self.rank == 0 and self.size > 1 else 5
        self.assert_recipe(
            "def colbert", softmax_loss(scores.diagonal(), scores), whole, trimmed=lambda x: x[:, :tokens]
        )

    @on_ranks(2)
    def test_splade(self):
        q, d = (randn(ROWS, 20, seed=seed).relu().requires_grad_() for seed in range(2))
        flops = 5e-5 * q.mean(0).square().sum() + 3e-5 * d.mean(0).square().sum()
        self.assert_recipe(
            "def splade", softmax_loss((q * d).sum(1), q @ d.T) + flops, {"queries": q, "documents": d}
        )

    @on_ranks(2)
    def test_moco_with_both_views(self):
        models, queue = {"encoder": encoder(), "key_encoder": encoder(seed=1)}, randn(0, WIDTH)
        moco_loss = dml_dist.MoCoLoss(WIDTH, 99, 0.2).double()
        for step in range(3):
            views = [randn(ROWS, WIDTH, seed=2 * step + view) for view in range(2)]
            queries, keys = ([F.normalize(model(view)) for view in views] for model in models.values())
            rights = [5 * (q * k).sum(1) for q, k in zip(queries, keys[::-1], strict=True)]
            expected = sum(
                softmax_loss(r, r[:, None], 5 * q @ queue.T) for r, q in zip(rights, queries, strict=True)
            )
            own = {"first_view": shard(self, views[0]), "second_view": shard(self, views[1])}
            assert_close(run("moco", "moco_loss(", moco_loss=moco_loss, **models, **own).loss, expected / 2)
            queue = torch.cat([queue, *keys])
