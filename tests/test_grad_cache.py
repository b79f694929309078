"""cached_backward against one large batch in one process."""

import copy
import itertools
from collections import UserDict

import torch
from pytorch_metric_learning import losses
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from dml_dist import TwoTowerLoss, cached_backward, errors

from .allocations import Allocations
from .oracle import WIDTH, assert_close, labelled, layouts, randn, shard, sharded
from .ranks import DEVICE, RankTestCase, on_ranks
from .test_memory import queues, state
from .test_two_tower import clip_loss


def encoder(*middle, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 10), *middle, nn.Tanh(), nn.Linear(10, WIDTH)).to(DEVICE, dtype)


class TwoInOne(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = encoder(seed=1), encoder(seed=2)
        self.temperature = nn.Parameter(torch.tensor(0.3, dtype=torch.float64, device=DEVICE))
        self.register_buffer("shift", randn(WIDTH))

    def forward(self, pixels=None, tokens=None, mask=None, power=1):
        return self.image(pixels + self.shift) if tokens is None else self.text((tokens * mask) ** power)


def counting_ddp(module, reductions, **options):
    parallel = DistributedDataParallel(module, **options)
    parallel.register_comm_hook(
        None, lambda group, bucket: reductions.append(module) or allreduce_hook(group, bucket)
    )
    return parallel


def assert_same_gradients(ours, theirs, tolerance=1e-9):
    for mine, (name, weight) in zip(ours.parameters(), theirs.named_parameters(), strict=True):
        assert_close(mine.grad, weight.grad, name, tolerance)


def in_chunks(module, rows, size):
    return torch.cat([module(chunk) for chunk in rows.split(size)])


class TestAcrossRanks(RankTestCase):
    @on_ranks(1, 3)
    def test_a_queue_is_written_once_and_ddp_reduces_once(self):
        ours, theirs, reductions = encoder(), encoder(), []
        parallel, (our_queue, their_queue) = counting_ddp(ours, reductions), queues(losses.SupConLoss(), 40)
        for step, counts in enumerate(layouts(17, self.size)):
            batch = labelled(17, seed=step)
            rows, labels = sharded(self, batch, counts).values()
            value = cached_backward(lambda x, y=labels: our_queue(x, y), parallel, rows, chunk_size=3)
            expected = their_queue(theirs(batch["embeddings"]), batch["labels"])
            expected.backward()
            assert_close(value, expected.detach())
            self.assertFalse(value.requires_grad)
            assert_same_gradients(ours, theirs)
            self.assertEqual(len(reductions), step + 1)
            assert_close(state(our_queue), state(their_queue))

    @on_ranks(3)
    def test_two_encoders_or_one_used_twice(self):
        whole, clip = (randn(13, WIDTH), randn(13, WIDTH, seed=1)), TwoTowerLoss(losses.NTXentLoss(0.2))
        for shared, counts in itertools.product((False, True), layouts(13, self.size)):
            ours, reductions = nn.ModuleList(encoder(seed=seed) for seed in range(2 - shared)), []
            theirs, parallel = copy.deepcopy(ours), [counting_ddp(tower, reductions) for tower in ours]
            own = [shard(self, rows, counts) for rows in whole]
            cached_backward(clip, [parallel[0], parallel[-1]], own, chunk_size=2)
            clip_loss(theirs[0](whole[0]), theirs[-1](whole[1]), 0.2).backward()
            assert_same_gradients(ours, theirs)
            self.assertEqual(reductions, list(ours))

    @on_ranks(3)
    def test_mappings_into_one_ddp_module_that_holds_both_towers_and_the_temperature(self):
        pixels, tokens, mask = randn(13, WIDTH), randn(13, WIDTH, seed=1), randn(13, WIDTH, seed=2) > -1
        clip = TwoTowerLoss(losses.NTXentLoss())
        for find_unused in (False, True):
            ours, theirs = TwoInOne(), TwoInOne()
            parallel = DistributedDataParallel(ours, find_unused_parameters=find_unused)
            inputs = [
                {"pixels": shard(self, pixels)},
                UserDict(tokens=shard(self, tokens), mask=shard(self, mask), power=3),
            ]
            for _ in range(3):
                cached_backward(
                    lambda a, b, t=ours.temperature: clip(a, b, temperature=t), parallel, inputs, chunk_size=2
                )
                clip_loss(theirs(pixels), theirs(None, tokens, mask, 3), theirs.temperature).backward()
                assert_same_gradients(ours, theirs)


class TestReplay(RankTestCase):
    def setUp(self):
        self.rows, labels = labelled(17).values()
        self.loss = lambda rows: losses.SupConLoss()(rows.double(), labels)

    def test_dropout_and_batch_norm(self):
        ours, theirs = (encoder(nn.BatchNorm1d(10), nn.Dropout(0.5)) for _ in range(2))
        torch.manual_seed(1)
        cached_backward(self.loss, ours, self.rows, chunk_size=5)
        after = torch.rand(1, device=DEVICE)
        torch.manual_seed(1)
        self.loss(in_chunks(theirs, self.rows, 5)).backward()
        assert_same_gradients(ours, theirs)
        assert_close(ours.state_dict(), theirs.state_dict())
        self.assertEqual(after, torch.rand(1, device=DEVICE))

    def test_autocast_and_grad_scaler(self):
        ours, theirs = (encoder(dtype=torch.float32) for _ in range(2))
        scaler = torch.amp.GradScaler(DEVICE.type, 64)
        with torch.autocast(DEVICE.type, torch.float16):
            value = cached_backward(self.loss, ours, self.rows.float(), chunk_size=5, scaler=scaler)
        with torch.autocast(DEVICE.type, torch.float16, cache_enabled=False):
            expected = self.loss(in_chunks(theirs, self.rows.float(), 5))
        (64 * expected).backward()
        self.assertEqual(value, expected)
        assert_same_gradients(ours, theirs, 1e-5)  # the same float16 products, added up in float32

    def test_a_frozen_encoder_and_inputs_that_need_gradient(self):
        ours, theirs = (nn.ModuleList([encoder(), encoder(seed=1)]) for _ in range(2))
        frozen = encoder(seed=2).requires_grad_(False)
        loss = lambda a, b: clip_loss(a, b, 0.5)  # noqa: E731
        cached_backward(loss, [ours[1], frozen], [ours[0](self.rows), self.rows], chunk_size=4)
        loss(theirs[1](theirs[0](self.rows)), frozen(self.rows)).backward()
        assert_same_gradients(ours, theirs)

    def test_activation_memory_is_one_chunk_s(self):
        model = nn.Sequential(nn.Linear(WIDTH, 512), *(nn.Tanh() for _ in range(8)), nn.Linear(512, 2)).to(
            DEVICE
        )
        peaks = []
        for rows in (64, 1024):
            inputs = randn(rows, WIDTH, dtype=torch.float32)
            with Allocations() as used:
                cached_backward(lambda x: x.square().sum(), model, inputs, chunk_size=64)
            peaks.append(used.peak)
        self.assertLess(peaks[1], 1.1 * peaks[0])

    def test_bad_arguments(self):
        for encoders, inputs, size in (
            (encoder(), self.rows, 0),
            ([encoder()], [self.rows] * 2, 4),
            (encoder(), {"a": self.rows, "b": self.rows[:3]}, 4),
            (encoder(), [["text"]], 4),
            (lambda rows: (rows,), self.rows, 4),
        ):
            self.assertRaises(
                errors.InputError, cached_backward, self.loss, encoders, inputs, chunk_size=size
            )
