"""The recipes of docs/self-supervised.md as printed, against plain one-process forms of the losses."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from dml_dist.testing import assert_trains_as_single_process
from tests.helpers import recipes
from tests.helpers.oracle import assert_close, everyones, grad, layouts, randint, randn, shard
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow

ROWS, WIDTH, MEMORY, STEPS = 9, 5, 20, 4


def recipe(name, *arguments):
    imports = vars(recipes.run("self-supervised", "import dml_dist"))
    module = getattr(recipes.run("self-supervised", f"class {name}", **imports), name)(*arguments)
    return module.to(DEVICE, torch.float64)


def views(count, step, *shape):
    return [randn(ROWS, *shape, WIDTH, seed=10 * step + view) for view in range(count)]


def last(history, like):
    return torch.cat([like[:0], *history]).detach()[-MEMORY:]


def nnclr(_, history, z1, z2, p1, p2):
    support, labels, total = last(history, z1), torch.arange(ROWS, device=DEVICE), 0
    for z, p in ((z1, p2), (z2, p1)):
        z = F.normalize(z.detach())
        nearest = support[torch.cdist(z, support).argmin(1)] if len(support) else z
        logits = nearest @ F.normalize(p).T / 0.1
        total = total + F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)
    history.append(F.normalize(z1))
    return total / 4


def swav(module, history, z1, z2):
    z, prototypes = F.normalize(torch.stack([z1, z2], 1), dim=2), F.normalize(module.prototypes)
    scores, total = torch.cat([last(history, z), z]) @ prototypes.T, 0
    for view in range(2):
        plan = (scores[:, view].detach() / 0.05).exp().T
        plan /= plan.sum()
        for _ in range(3):
            plan /= plan.sum(1, keepdim=True) * plan.shape[0]
            plan /= plan.sum(0, keepdim=True) * plan.shape[1]
        total = total + F.cross_entropy(scores[-ROWS:, 1 - view] / 0.1, plan.T[-ROWS:] * plan.shape[1])
    history.append(z)
    return total / 2


def dino(center, student, teacher):
    targets = ((teacher.detach() - center) / 0.04).softmax(2)
    pairs = [(t, s) for t in range(teacher.shape[1]) for s in range(student.shape[1]) if s != t]
    return sum(F.cross_entropy(student[:, s] / 0.1, targets[:, t]) for t, s in pairs) / len(pairs)


def barlow_twins(_, __, z1, z2):
    a, b = (F.batch_norm(z, None, None, training=True) for z in (z1, z2))
    identity = torch.eye(WIDTH, device=DEVICE, dtype=a.dtype)
    return ((a.T @ b / ROWS - identity).square() * (identity + 0.005 * (1 - identity))).sum()


def vicreg(_, __, z1, z2):
    spread = sum((1 - (z.var(0) + 1e-4).sqrt()).relu().mean() for z in (z1, z2))
    covariance = sum(2 * z.T.cov().triu(1).square().sum() / WIDTH for z in (z1, z2))
    return 25 * F.mse_loss(z1, z2) + 25 * spread + covariance


def image_text(module, history, image, text, momentum_image, momentum_text, ids):
    new = F.normalize(momentum_text.detach()), F.normalize(momentum_image.detach()), ids
    *keys, key_ids = (torch.cat([last([old[n] for old in history], now), now]) for n, now in enumerate(new))
    history.append(new)
    targets = F.normalize((ids[:, None] == key_ids).double(), p=1)
    logits = [F.normalize(q) @ k.T / module.temperature for q, k in zip((image, text), keys, strict=True)]
    return sum(F.cross_entropy(each, targets) for each in logits) / 2


CASES = [
    (("NNCLRLoss", WIDTH, MEMORY), nnclr, lambda step: views(4, step)),
    (("SwAVLoss", WIDTH, 6, MEMORY), swav, lambda step: views(2, step)),
    (("BarlowTwinsLoss",), barlow_twins, lambda step: views(2, step)),
    (("VICRegLoss",), vicreg, lambda step: views(2, step)),
    (("ImageTextLoss", WIDTH, MEMORY), image_text, lambda step: [*views(4, step), randint(12, ROWS, step)]),
]


class Encoded(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.encoder, self.loss = nn.Linear(WIDTH, WIDTH), loss

    def forward(self, inputs):
        return self.loss(*(self.encoder(each) if each.is_floating_point() else each for each in inputs))


class TestRecipes(RankTestCase):
    def assert_same(self, module, plain, inputs, counts):
        whole = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]
        local = [shard(self, each.detach(), counts).requires_grad_(each.requires_grad) for each in whole]
        ours, theirs = module(*local), plain(*whole)
        assert_close(ours, theirs)
        (ours + theirs).backward()
        for mine, full in zip(local, whole, strict=True):
            assert_close(grad(mine), self.size * shard(self, grad(full), counts))

    @slow
    @on_ranks(3)
    def test_each_over_several_steps(self):
        for arguments, plain, inputs in CASES:
            module, history, shares = recipe(*arguments), [], layouts(ROWS, self.size)
            twin = copy.deepcopy(module)
            for step in range(STEPS):
                oracle = partial(plain, twin, history)
                self.assert_same(module, oracle, inputs(step), shares[step % len(shares)])
            for mine, full in zip(module.parameters(), twin.parameters(), strict=True):
                assert_close(sum(everyones(mine.grad)) / self.size, full.grad)

    @on_ranks(3)
    def test_dino_moves_its_center_once_for_two_micro_batches(self):
        module, center, shares = recipe("DINOLoss", WIDTH), 0, layouts(ROWS, self.size)
        for step in range(STEPS):
            batches = [[*views(1, 2 * step + n, 4), *views(1, 20 + 2 * step + n, 2)] for n in range(2)]
            for inputs in batches:
                self.assert_same(module, partial(dino, center), inputs, shares[step % len(shares)])
            self.assert_same(module.eval(), partial(dino, center), batches[0], None)
            module.train().update_center()
            center = 0.9 * center + 0.1 * torch.cat([teacher for _, teacher in batches]).mean((0, 1))
            assert_close(module.center, center)

    @on_ranks(2)
    def test_dino_keeps_a_non_finite_batch_out_of_its_center(self):
        module, (student, teacher) = recipe("DINOLoss", WIDTH), views(2, 0, 2)
        spoiled = teacher.clone()
        spoiled[-1, 0, 0] = torch.nan
        for batches, weight in (([spoiled, teacher], 0.1), ([spoiled], 0.1), ([teacher], 0.19)):
            for each in batches:
                self.assertEqual(module(shard(self, student), shard(self, each)).isnan(), each is spoiled)
            module.update_center()
            assert_close(module.center, weight * teacher.mean((0, 1)))

    @slow
    @on_ranks(2)
    def test_each_trains_inside_ddp(self):
        self.require_peers()
        of_dino = ("DINOLoss", WIDTH), None, lambda step: [*views(1, step, 4), *views(1, step + 5, 2)]
        for arguments, _, inputs in (*CASES, of_dino):
            batches = [{"inputs": inputs(step)} for step in range(3)]
            update = (lambda model: model.loss.update_center()) if arguments[0] == "DINOLoss" else None
            assert_trains_as_single_process(Encoded(recipe(*arguments)), batches, after_step=update)
