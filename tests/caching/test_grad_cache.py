"""Gradient caching against one large batch in one process."""

import copy
import itertools
import random
from collections import UserDict
from unittest import mock

import torch
from pytorch_metric_learning import losses
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from dml_dist import DistributedLossWrapper, TwoTowerLoss, cached_backward, cached_loss, errors
from tests.helpers.allocations import Allocations
from tests.helpers.formulas import clip_loss
from tests.helpers.models import assert_same_gradients, encoder
from tests.helpers.oracle import WIDTH, assert_close, labelled, layouts, randn, shard, sharded
from tests.helpers.queues import queues, state
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow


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


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.rest, self.reentrant = encoder(), encoder(seed=1), reentrant

    def forward(self, rows):
        return checkpoint(self.rest, self.first(rows), use_reentrant=self.reentrant)


class Step(nn.Module):
    """Computes its loss inside DDP's forward, as a LightningModule does."""

    def __init__(self):
        super().__init__()
        self.encoder, self.unused = encoder(), encoder(seed=1)

    def forward(self, function):
        return function(self.encoder)


class Drifting(nn.Module):
    def forward(self, rows):
        return rows * random.random()


class TestWrappers(RankTestCase):
    def assert_steps(self, ours, theirs, step, counts=None):
        """`step(loss_fn, rows)` returns a loss. Three of them, since DDP changes its ways after the first."""
        loss = DistributedLossWrapper(losses.SupConLoss(), True)
        for seed in range(3):
            batch = labelled(4 * self.size + 4, seed=seed)
            rows, labels = sharded(self, batch, counts).values()
            ours.zero_grad(), theirs.zero_grad()
            (0.5 * step(lambda x, y=labels: loss(x, y), rows)).backward()
            (0.5 * loss.loss(theirs(batch["embeddings"]), batch["labels"])).backward()
            for mine, weight in zip(ours.parameters(), theirs.parameters(), strict=True):
                assert_close(getattr(mine.grad, "full_tensor", mine.grad.clone)(), weight.grad)

    @slow
    @on_ranks(2)
    def test_ddp_s_options_with_checkpoints_and_plain_functions(self):
        options = [
            {},
            {"static_graph": True},
            {"find_unused_parameters": True},
            {"gradient_as_bucket_view": True},
        ]
        for option, reentrant, hidden in itertools.product(options, (False, True), (False, True)):
            ours = Checkpointed(reentrant)
            ddp = DistributedDataParallel(ours, **option)
            model = (lambda rows, ddp=ddp: ddp(rows)) if hidden else ddp
            step = lambda loss, rows, model=model: cached_loss(loss, model, rows, chunk_size=3)  # noqa: E731
            self.assert_steps(ours, Checkpointed(False), step)

    @on_ranks(2)
    def test_inside_ddp_s_forward(self):
        for wrap in (lambda module: module, lambda module: lambda rows: module(rows)):
            ours = Step()
            ddp = DistributedDataParallel(ours, find_unused_parameters=True)

            def step(loss, rows, call=cached_loss, ddp=ddp, wrap=wrap):
                return ddp(lambda module: call(loss, wrap(module), rows, chunk_size=3))

            self.assert_steps(ours.encoder, encoder(), step)
            self.assertIsNone(ours.unused[0].weight.grad)
            with self.assertRaisesRegex(errors.UnsupportedError, "training_step.*cached_loss"):
                step(None, randn(4, WIDTH), cached_backward)

    @slow
    @on_ranks(2)
    def test_a_frozen_last_tower_and_inner_towers(self):
        pixels, tokens, clip = (
            randn(13, WIDTH),
            randn(13, WIDTH, seed=1),
            TwoTowerLoss(losses.NTXentLoss(0.2)),
        )
        ours, theirs = TwoInOne(), TwoInOne()
        for module in (ours, theirs):
            module.text.requires_grad_(False), module.temperature.requires_grad_(False)
        ddp, inputs = (
            DistributedDataParallel(ours),
            [{"pixels": shard(self, pixels)}, {"tokens": shard(self, tokens), "mask": 1}],
        )
        for _ in range(3):
            cached_backward(clip, ddp, inputs, chunk_size=2)
            clip_loss(theirs(pixels), theirs(None, tokens, 1), 0.2).backward()
            assert_same_gradients(ours.image, theirs.image)
        if self.size > 1:
            with self.assertRaisesRegex(errors.UnsupportedError, "never be reduced"):
                cached_backward(clip, [ours.image, ours.text], [pixels, tokens], chunk_size=2)

    @on_ranks(2)
    def test_accumulation_under_no_sync(self):
        ours, theirs, reductions = encoder(), encoder(), []
        ddp, loss = counting_ddp(ours, reductions), DistributedLossWrapper(losses.SupConLoss())
        for seed in range(2):
            rows, labels = sharded(self, batch := labelled(seed=seed)).values()
            with ddp.no_sync() if seed == 0 else torch.enable_grad():
                cached_loss(lambda x, y=labels: loss(x, y), ddp, rows, chunk_size=4).backward()
            loss.loss(theirs(batch["embeddings"]), batch["labels"]).backward()
        assert_same_gradients(ours, theirs)
        self.assertEqual(len(reductions), 1)
        with torch.no_grad():
            self.assertFalse(cached_loss(torch.sum, ddp, rows, chunk_size=4).requires_grad)

    @on_ranks(2)
    def test_fsdp2_needs_equally_many_chunks(self):
        ours, mesh = encoder(), init_device_mesh(DEVICE.type, (self.size,))
        fully_shard(ours[0], mesh=mesh), fully_shard(ours, mesh=mesh)
        step = lambda loss, rows: cached_loss(loss, ours, rows, chunk_size=4)  # noqa: E731
        if self.size > 1:
            with self.assertRaisesRegex(errors.RankMismatchError, "chunks.*FSDP.*3 on rank 0.* 1 on rank"):
                step(torch.sum, randn(3 if self.rank else 9, WIDTH))
        self.assert_steps(ours, encoder(), step, [5] * (self.size - 1) + [9 - self.size])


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

    def test_an_encoder_that_changes_its_input_its_buffers_or_python_s_generator(self):
        def build():
            body = encoder(Drifting())
            return nn.Sequential(
                nn.LeakyReLU(0.3, inplace=True), nn.utils.parametrizations.spectral_norm(body[0]), body[1:]
            )

        ours, theirs, before = build(), build(), self.rows.clone()
        random.seed(1)
        cached_backward(self.loss, ours, self.rows, chunk_size=5)
        random.seed(1)
        self.loss(torch.cat([theirs(chunk.clone()) for chunk in before.split(5)])).backward()
        assert_same_gradients(ours, theirs)
        assert_close(ours.state_dict(), theirs.state_dict())

    def test_an_lstm_s_dropout_is_seeded_alike_in_both_passes(self):
        ours = nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5, batch_first=True).to(DEVICE, torch.float64)
        theirs, events, set_state = copy.deepcopy(ours), [], torch.set_rng_state
        ours.register_forward_pre_hook(lambda *_: events.append("run"))
        torch.manual_seed(1)
        with mock.patch("torch.set_rng_state", lambda state: events.append("set") or set_state(state)):
            cached_backward(self.loss, lambda x: ours(x[:, None])[0][:, 0], self.rows, chunk_size=9)
        self.assertEqual(
            [before for before, event in itertools.pairwise(events) if event == "run"], ["set"] * 4
        )
        torch.manual_seed(1)
        self.loss(in_chunks(lambda x: theirs(x[:, None])[0][:, 0], self.rows, 9)).backward()
        if DEVICE.type == "cpu":
            assert_same_gradients(ours, theirs)

    def test_tuples_and_dicts_reach_the_loss(self):
        def outputs(model, rows):
            return {
                "pair": (model.image(rows), rows.argmax(1)),
                "scale": model.temperature.exp(),
                "none": None,
            }

        def loss(found):
            self.assertEqual((found["none"], found["pair"][1].tolist()), (None, self.rows.argmax(1).tolist()))
            return self.loss(found["pair"][0]) * found["scale"]

        ours, theirs = TwoInOne(), TwoInOne()
        cached_backward(loss, lambda rows: UserDict(outputs(ours, rows)), self.rows, chunk_size=5)
        loss(outputs(theirs, self.rows)).backward()
        assert_same_gradients(ours.image, theirs.image)
        assert_close(ours.temperature.grad, theirs.temperature.grad)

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

    def test_backward_is_linear_in_the_chunks(self):
        def views_made(rows):
            value = cached_loss(torch.sum, encoder(), randn(rows, WIDTH), chunk_size=1)
            with mock.patch.object(
                torch.Tensor, "split", autospec=True, side_effect=torch.Tensor.split
            ) as split:
                value.backward()
            return sum(len(call.args[1]) for call in split.mock_calls)

        self.assertEqual([views_made(10), views_made(40)], [10, 40])

    def test_bad_arguments(self):
        for encoders, inputs, size in (
            (encoder(), self.rows, 0),
            ([encoder()], [self.rows] * 2, 4),
            (encoder(), {"a": self.rows, "b": self.rows[:3]}, 4),
            (encoder(), [["text"]], 4),
            (lambda rows: rows @ rows.T, self.rows, 4),
            (lambda rows: "text", self.rows, 4),
        ):
            self.assertRaises(
                errors.InputError, cached_backward, self.loss, encoders, inputs, chunk_size=size
            )
