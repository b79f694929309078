"""The Triton kernels: on the GPU if the tests run on one, and otherwise in Triton's interpreter."""

import copy
import importlib.util
import itertools
import os
import subprocess
import sys
import unittest
from unittest import mock

import torch
from pytorch_metric_learning import distances, losses
from torch import nn
from torch.nn.functional import normalize

from dml_dist import (
    CrossBatchMemory,
    DistributedLossWrapper,
    InfoNCELoss,
    MoCoLoss,
    SigLIPLoss,
    TwoTowerLoss,
    errors,
)
from tests.helpers.allocations import counting_products
from tests.helpers.formulas import clip_loss, plain_infonce, plain_siglip
from tests.helpers.oracle import labelled, randint, randn, shard
from tests.helpers.queues import PlainMoCo
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow, starts_ranks
from tests.helpers.zoo import make_loss

KERNEL_LOSSES = ("NTXentLoss", "SupConLoss", "MultiSimilarityLoss", "CircleLoss", "ContrastiveLoss")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
needs_triton = unittest.skipUnless(importlib.util.find_spec("triton"), "needs Triton")
needs_gpu = unittest.skipUnless(DEVICE.type == "cuda", "needs a GPU")


def results(call, inputs, dtype):
    leaves = [rows.detach().to(dtype).clone().requires_grad_() for rows in inputs]
    value = call(*leaves)
    value.backward()
    return [value.detach().double(), *(leaf.grad.double() for leaf in leaves)]


class MatmulDistance(distances.LpDistance):
    """cdist's own formula for large inputs. cdist itself takes no half precision on a CPU."""

    def compute_mat(self, anchors, refs):
        squared = anchors.square().sum(1, keepdim=True) + refs.square().sum(1) - 2 * anchors @ refs.T
        return squared.clamp(min=torch.finfo(anchors.dtype).tiny).sqrt()


def eager(loss):
    loss = copy.deepcopy(loss)
    if type(loss.distance) is distances.LpDistance:
        loss.distance = MatmulDistance(
            power=loss.distance.power, normalize_embeddings=loss.distance.normalize_embeddings
        )
    return loss


@slow
@needs_triton
class TestKernels(RankTestCase):
    def assert_as_accurate_as_eager(self, ours, plain, inputs, dtype):
        """Against float64, at most twice the error of `plain` at the same dtype.

        A single number can be right by luck, so eager's error in one counts as at least its dtype's epsilon.
        """
        inputs = [rows.to(dtype) for rows in inputs]
        exact, peer, found = (
            results(f, inputs, d) for f, d in ((plain, torch.float64), (plain, dtype), (ours, dtype))
        )
        for number, (truth, theirs, mine) in enumerate(zip(exact, peer, found, strict=True)):
            luck = torch.finfo(dtype).eps * truth.abs() if truth.ndim == 0 else 0
            self.assertGreater(truth.norm(), 0)
            self.assertLessEqual(
                (mine - truth).norm(), 2 * max((theirs - truth).norm(), luck), f"result {number}"
            )

    def test_references_that_need_gradient(self):
        labels, ref_labels = randint(9, 37), randint(11, 141, 1)
        for name, dtype in itertools.product(KERNEL_LOSSES, DTYPES):
            ours, plain = DistributedLossWrapper(make_loss(name), backend="triton"), eager(make_loss(name))
            calls = [lambda a, r, f=f: f(a, labels, None, r, ref_labels) for f in (ours, plain)]
            self.assert_as_accurate_as_eager(*calls, [randn(37, 5), randn(141, 5, seed=1)], dtype)

    def test_in_batch_with_other_metrics(self):
        labels = randint(7, 70)
        metrics = [distances.LpDistance(), distances.LpDistance(power=2, normalize_embeddings=False)]
        for distance, dtype in itertools.product(
            [*metrics, distances.DotProductSimilarity(normalize_embeddings=False)], DTYPES
        ):
            loss = losses.SupConLoss(2.0, distance=distance)
            calls = [
                lambda a, f=f: f(a, labels)
                for f in (DistributedLossWrapper(loss, backend="triton"), eager(loss))
            ]
            self.assert_as_accurate_as_eager(*calls, [randn(70, 23)], dtype)

    def test_a_queue_in_one_pass_and_in_two(self):
        for name, (width, dtype) in itertools.product(
            KERNEL_LOSSES, ((9, torch.bfloat16), (33, torch.float32), (259, torch.float16))
        ):
            loss = make_loss(name, **{"neg_margin": 1.42} if name == "ContrastiveLoss" else {})
            old, labels = labelled(90, 9, 1, width), randint(9, 21)
            ours = CrossBatchMemory(loss, width, 101, backend="triton")
            ours.enqueue(old["embeddings"].to(dtype), old["labels"])

            def plain(anchors, loss=loss, old=old, labels=labels, dtype=dtype):
                queue = losses.CrossBatchMemory(eager(loss), anchors.shape[1], 101).to(anchors)
                queue.add_to_memory(old["embeddings"].to(dtype).to(anchors), old["labels"], 90)
                return queue(anchors, labels)

            self.assert_as_accurate_as_eager(
                lambda a, f=ours, y=labels: f(a, y), plain, [randn(21, width)], dtype
            )

    def test_moco_and_clip_with_a_learned_temperature(self):
        for dtype, width in zip(DTYPES, (300, 128, 1 + 2), strict=True):
            old, keys = randn(150, width, seed=2).to(dtype), randn(33, width, seed=3).to(dtype)

            def moco(queries, temperature, old=old, keys=keys):
                queue = MoCoLoss(keys.shape[1], 160, temperature, backend="triton")
                queue.enqueue(old)
                return queue(queries, keys)

            def plain_moco(queries, temperature, old=old, keys=keys):
                queue = PlainMoCo(160, temperature, keys.shape[1])
                queue.keys = normalize(old.to(queries))
                return queue(queries, keys.to(queries))

            clip, temperature = (
                TwoTowerLoss(losses.NTXentLoss(), backend="triton"),
                torch.tensor(0.125, device=DEVICE),
            )
            self.assert_as_accurate_as_eager(moco, plain_moco, [randn(33, width), temperature], dtype)
            ours = lambda a, b, t, clip=clip: clip(a, b, temperature=t)  # noqa: E731
            self.assert_as_accurate_as_eager(ours, clip_loss, [randn(33, width), keys, temperature], dtype)

    def test_infonce_and_siglip(self):
        ids, infonce = randint(20, 33).tolist(), InfoNCELoss(0.2, symmetric=True, backend="triton")
        rows = [randn(33, 20, seed=seed) for seed in range(3)]
        self.assert_as_accurate_as_eager(
            lambda a, b, c: infonce(a, b, c, ids=ids),
            lambda a, b, c: plain_infonce(a, b, c, ids, [None] * 33, 0.2, symmetric=True, dims=[20]),
            rows,
            torch.float32,
        )
        self.assert_as_accurate_as_eager(
            lambda a, b, scale, bias: SigLIPLoss(backend="triton")(a, b, scale=scale, bias=bias),
            lambda a, b, scale, bias: plain_siglip(a, b, None, scale, bias),
            [*rows[:2], *torch.tensor([8.0, -2.0], device=DEVICE)],
            torch.bfloat16,
        )

    def test_wide_rows_are_multiplied_three_times_in_backward(self):
        value = TwoTowerLoss(losses.NTXentLoss(), backend="triton")(
            *(randn(8, 512, seed=seed).float().requires_grad_() for seed in range(2))
        )
        from dml_dist.fused.triton.backend import TritonBackend

        with (
            counting_products() as counter,
            mock.patch.object(TritonBackend, "launch", side_effect=AssertionError),
        ):
            value.backward()
        self.assertEqual(counter.get_total_flops(), 3 * 2 * 8 * 8 * 512)

    def test_the_widest_rows_and_the_fewest(self):
        for rows, width in ((2, 2048), (1, 16)):
            labels, ref_labels = randint(1, rows), torch.arange(5, device=DEVICE) % 2
            loss = losses.SupConLoss()
            calls = [
                lambda a, r, f=f, y=labels, z=ref_labels: f(a, y, None, r, z)
                for f in (DistributedLossWrapper(loss, backend="triton"), loss)
            ]
            self.assert_as_accurate_as_eager(
                *calls, [randn(rows, width), randn(5, width, seed=1)], torch.bfloat16
            )

    @on_ranks(2)
    def test_across_ranks(self):
        rows, labels = labelled(30).values()
        ours = DistributedLossWrapper(losses.NTXentLoss(), True, backend="triton")
        value, gradient = results(lambda a: ours(a, shard(self, labels)), [shard(self, rows)], torch.float32)
        exact = results(lambda a: losses.NTXentLoss()(a, labels), [rows], torch.float64)
        torch.testing.assert_close(
            [value, gradient], [exact[0], self.size * shard(self, exact[1])], rtol=1e-5, atol=1e-6
        )
        found = []
        for backend in ("triton", "blockwise"):
            queue = CrossBatchMemory(losses.SupConLoss(), 6, 41, sharded=True, backend=backend)
            clip, y = TwoTowerLoss(losses.NTXentLoss(), backend=backend), shard(self, labels)
            both = lambda a, queue=queue, clip=clip, y=y: queue(a, y) + clip(a, a.flip(1))  # noqa: E731
            found.append(results(both, [shard(self, rows)], torch.float32))
        torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)

    def test_tf32_follows_torch_s_setting(self):
        from dml_dist.fused.triton.backend import TritonBackend

        ours, launch, before = (
            DistributedLossWrapper(losses.NTXentLoss(), backend="triton"),
            TritonBackend.launch,
            torch.get_float32_matmul_precision(),
        )
        self.addCleanup(torch.set_float32_matmul_precision, before)
        for setting, precision in (("high", "tf32"), ("highest", "ieee")):
            torch.set_float32_matmul_precision(setting)
            with mock.patch.object(TritonBackend, "launch", autospec=True, side_effect=launch) as spy:
                ours(randn(4, 4).float(), [0, 0, 1, 1])
            self.assertEqual({call.args[1].options["PRECISION"] for call in spy.call_args_list}, {precision})

    def test_tf32_operands_are_rounded_and_not_cut_short(self):
        self.addCleanup(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
        dot = distances.DotProductSimilarity(normalize_embeddings=False)
        ours = DistributedLossWrapper(losses.ContrastiveLoss(9, 0, distance=dot), backend="triton")
        rows = torch.full((3, 1), 1 + 0.75 * 2.0**-10, device=DEVICE)
        self.assertAlmostEqual(ours(rows, [0, 1, 2]).item(), (1 + 2.0**-10) ** 2, 6)

    def test_what_the_kernels_cannot_take(self):
        ours = DistributedLossWrapper(losses.NTXentLoss(nn.Parameter(torch.tensor(0.1))), backend="triton")
        self.assertRaisesRegex(errors.UnsupportedError, "float64", ours, randn(2, 4), [0, 1])
        self.assertRaisesRegex(errors.UnsupportedError, "2049", ours, randn(2, 2049).float(), [0, 1])
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            self.assertRaisesRegex(errors.UnsupportedError, "CUDA", ours, torch.randn(2, 4), [0, 1])

    @starts_ranks
    def test_they_compile_for_sm_80_and_sm_90(self):
        run = subprocess.run(
            [sys.executable, "-m", "tests.helpers.compile_kernels"], capture_output=True, text=True
        )
        self.assertEqual(run.returncode, 0, run.stderr[-4000:])
        for capability in (80, 90):
            for kernel in (*(f"forward_kernel kind {kind}" for kind in range(5)), "gradient_kernel"):
                self.assertIn(f"sm_{capability} {kernel}", run.stdout)

    @needs_gpu
    def test_offsets_beyond_32_bits(self):
        rows, width = 2**23 + 64, 256
        queue = MoCoLoss(width, rows, backend="triton").to(DEVICE, torch.bfloat16).eval()
        queue.has_been_filled = True
        queries = normalize(randn(4, width)).bfloat16()
        queue.embedding_memory[-4:] = queries
        values = [queue(queries, -queries)]
        queue.backend = "blockwise"
        torch.testing.assert_close(values[0], queue(queries, -queries), rtol=2**-8, atol=0)

    @needs_gpu
    def test_a_moco_step_synchronises_once(self):
        queue, rows = (
            MoCoLoss(128, 4096, backend="triton").to(DEVICE),
            randn(64, 128).bfloat16().requires_grad_(),
        )
        for _ in range(2):
            queue(rows, rows).backward()
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        with self.assertWarns(UserWarning) as caught:
            torch.cuda.set_sync_debug_mode("warn")
            queue(rows, rows).backward()
        self.assertEqual(sum("called a synchronizing" in str(w.message) for w in caught.warnings), 1)
