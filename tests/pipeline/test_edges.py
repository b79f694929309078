"""Compilers, interrupts, labels that mislead, and what a GPU needs."""

import itertools
import sys
import types
from unittest import mock

import torch
from pytorch_metric_learning import losses
from torch._dynamo.testing import CompileCounter
from torch.nn.parallel import DistributedDataParallel

import dml_dist
from dml_dist import errors
from dml_dist.base.tensors import move_to
from dml_dist.comm.connections import SideConnection
from dml_dist.fused import backends
from dml_dist.fused.score import COSINE
from dml_dist.fused.tiled import products
from tests.helpers.formulas import clip_loss
from tests.helpers.models import assert_same_gradients, encoder
from tests.helpers.oracle import WIDTH, assert_close, labelled, randn, shard, tiny_blocks
from tests.helpers.queues import state
from tests.helpers.ranks import RankTestCase, on_ranks, slow


def interrupted_at(line, call):
    """Whether `call` got as far as that many lines of the queue's and the pipeline's code."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].endswith(("enqueueing", "step", "ring", "sharded")):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


class TestEdges(RankTestCase):
    @slow
    @on_ranks(2)
    def test_a_compiled_step_with_its_backward(self):
        loss = dml_dist.InfoNCELoss(0.2, symmetric=True)
        for call in (
            lambda model, a, b: loss(model(a), model(b)).backward(),
            lambda model, a, b: clip_loss(*(dml_dist.all_gather(model(x)) for x in (a, b)), 0.2).backward(),
            lambda model, a, b: dml_dist.cached_backward(loss, model, [a, b], chunk_size=2),
        ):
            torch.compiler.reset()
            ours, theirs, counter, compiled = encoder(), encoder(), CompileCounter(), []
            ddp, step = DistributedDataParallel(ours), torch.compile(call, backend=counter)
            for seed in range(5):
                a, b = randn(9, WIDTH, seed=seed), randn(9, WIDTH, seed=9 + seed)
                ours.zero_grad(), theirs.zero_grad()
                with tiny_blocks():
                    step(ddp, shard(self, a), shard(self, b))
                clip_loss(theirs(a), theirs(b), 0.2).backward()
                assert_same_gradients(ours, theirs)
                compiled.append(counter.frame_count)
            self.assertEqual(compiled[-1], compiled[2])

    def test_an_interrupt_leaves_a_queue_as_before_or_as_after(self):
        def filled():
            queue = dml_dist.MoCoLoss(WIDTH, 7, sharded=True).double()
            queue.enqueue(randn(5, WIDTH))
            return queue

        rows, finished = randn(4, WIDTH, seed=1), filled()
        finished(rows, rows)
        seen = set()
        for line in itertools.count():
            queue = filled()
            if not interrupted_at(line, lambda queue=queue: queue(rows, rows)):
                break
            seen.add([state(filled()), state(finished)].index(state(queue)))
        self.assertEqual(seen, {0, 1})

    def test_a_replica_of_data_parallel_is_refused(self):
        replica = dml_dist.DistributedLossWrapper(losses.SupConLoss())._replicate_for_data_parallel()
        self.assertRaisesRegex(errors.UnsupportedError, "DataParallel", replica, **labelled())


class TestForGpus(RankTestCase):
    def test_products_follow_autocast_and_long_rows_do_not_overflow(self):
        multiplied = []

        def mm(left, right, out_dtype=None):
            multiplied.append(left.dtype)
            return left.float() @ right.float()

        for dtype in (torch.float16, torch.bfloat16):
            a, b = ((1e5 * randn(18, WIDTH, seed=seed)).float().requires_grad_() for seed in range(2))
            with (
                mock.patch("dml_dist.pipeline.call.autocast_dtype", return_value=dtype),
                mock.patch.object(products, "_dtype_of_products", lambda grid: grid.matmul_dtype),
                mock.patch("torch.mm", mm),
                tiny_blocks(),
            ):
                value = dml_dist.InfoNCELoss(0.5, symmetric=True)(a, b)
                actual = value, 1e5 * torch.autograd.grad(value, a)[0]
            value = clip_loss(a, b, 0.5)
            assert_close(
                actual, (value, 1e5 * torch.autograd.grad(value, a)[0]), tolerance=torch.finfo(dtype).eps
            )
            self.assertEqual(set(multiplied), {dtype})
            multiplied.clear()

    def test_before_ampere_bfloat16_is_widened_and_triton_refused(self):
        cuda = torch.device("cuda", 0)
        anchors = types.SimpleNamespace(is_cuda=True, device=cuda, dtype=torch.float32)
        for capability, is_old in (((7, 0), True), ((7, 5), True), ((8, 0), False)):
            with mock.patch.multiple(
                torch.cuda, is_available=lambda: True, get_device_capability=lambda _, c=capability: c
            ):
                found = [
                    products._dtype_of_products(
                        types.SimpleNamespace(anchors=anchors, matmul_dtype=dtype, score=COSINE)
                    )
                    for dtype in (torch.float16, torch.bfloat16)
                ]
                reason = backends.why_triton_cannot_run(backends.RowType(torch.float16, cuda, 8))
            self.assertEqual(found, [torch.float16, torch.float32 if is_old else torch.bfloat16])
            self.assertEqual(reason is not None, is_old)

    def test_only_a_copy_to_mps_blocks(self):
        tensor = mock.Mock(is_cpu=True)
        for kind in ("cuda", "mps"):
            move_to(tensor, torch.device(kind))
        self.assertEqual([call.kwargs["non_blocking"] for call in tensor.to.mock_calls], [True, False])

    def test_a_link_that_is_given_up_aborts_its_nccl_group(self):
        link, group = SideConnection.__new__(SideConnection), mock.Mock()
        link.accelerated = group
        link.close()
        group.abort.assert_not_called()
        link.abandon(), link.abandon()
        group.abort.assert_called_once()
