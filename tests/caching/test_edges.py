"""Inputs and outputs that are not plain rows, and replays that differ from the first pass."""

import gc
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from dml_dist import InfoNCELoss, cached_backward, cached_loss, errors
from tests.helpers.formulas import clip_loss
from tests.helpers.models import assert_same_gradients, encoder
from tests.helpers.oracle import WIDTH, assert_close, randn, shard
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow


def coupled(rows):
    return (rows @ rows.T).logsumexp(1).mean()


class WithSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.spare = encoder(), encoder(seed=1)

    def forward(self, rows):
        return self.body(rows)


class TestLayouts(RankTestCase):
    def assert_as_plain(self, function, inputs, loss=coupled, **options):
        ours, theirs = encoder(), encoder()
        value = cached_backward(loss, lambda **chunk: function(ours, **chunk), inputs, **options)
        expected = loss(function(theirs, **inputs))
        expected.backward()
        assert_close(value, expected.detach())
        assert_same_gradients(ours, theirs)

    def test_whatever_has_one_entry_a_row_is_cut(self):
        def function(model, rows, powers, extra, size):
            self.assertEqual(size, [3, 4])
            weights = rows.new_tensor([*zip(powers, extra["shifts"], strict=False)])
            return model(rows * weights[:, :1] + weights[:, 1:] + extra["views"][1])

        extra = {"shifts": torch.arange(9.0).numpy(), "views": (randn(9, WIDTH), randn(9, WIDTH, seed=2))}
        inputs = {"rows": randn(9, WIDTH), "powers": list(range(9)), "extra": extra, "size": [3, 4]}
        self.assert_as_plain(function, inputs, chunk_size=4)

    def test_an_output_that_belongs_to_no_row_keeps_its_shape(self):
        def function(model, rows):
            ones = rows.new_ones(len(rows), 2)
            return {
                "scale": model[0].bias[:1].exp(),
                "rows": model(rows),
                "centres": model[0].weight,
                "ones": ones,
            }

        def loss(found):
            shapes = [tuple(each.shape) for each in found.values()]
            self.assertEqual(shapes, [(1,), (9, WIDTH), (10, WIDTH), (9, 2)])
            return (found["scale"] * found["rows"] @ found["centres"].T).logsumexp(1).mean()

        def in_chunks(batch, size):
            return [{"rows": part} for part in batch["rows"].split(size)]

        for size, split in itertools.product((3, 4, 9), (None, in_chunks)):
            self.assert_as_plain(function, {"rows": randn(9, WIDTH)}, loss, chunk_size=size, split=split)

    def test_packed_inputs_with_a_split(self):
        def function(model, tokens, lengths):
            return torch.stack([text.mean(0) for text in model(tokens).split(lengths.tolist())])

        def split(batch, size):
            lengths = batch["lengths"].split(size)
            tokens = batch["tokens"].split([int(each.sum()) for each in lengths])
            return [{"tokens": a, "lengths": b} for a, b in zip(tokens, lengths, strict=True)]

        inputs = {"tokens": randn(15, WIDTH).requires_grad_(), "lengths": torch.arange(1, 6, device=DEVICE)}
        with self.assertRaisesRegex(errors.InputError, "split="):
            self.assert_as_plain(function, inputs, chunk_size=2)
        self.assert_as_plain(function, inputs, chunk_size=2, split=split)
        (once,) = torch.autograd.grad(coupled(function(encoder(), **inputs)), inputs["tokens"])
        assert_close(inputs["tokens"].grad, 2 * once)
        with self.assertRaisesRegex(errors.InputError, "one chunk or more"):
            self.assert_as_plain(function, inputs, chunk_size=2, split=lambda *_: [])


class TestFaithfulReplay(RankTestCase):
    def test_eval_before_backward_changes_nothing(self):
        ours, theirs, rows = encoder(nn.Dropout(0.5)), encoder(nn.Dropout(0.5)), randn(9, WIDTH)
        torch.manual_seed(1)
        value = cached_loss(coupled, ours, rows, chunk_size=9)
        ours.eval()
        value.backward()
        torch.manual_seed(1)
        coupled(theirs(rows)).backward()
        assert_same_gradients(ours, theirs)
        self.assertFalse(ours[1].training)

    def test_a_replay_that_differs_is_an_error_and_gives_no_gradient(self):
        model, generator = encoder(), torch.Generator(DEVICE)
        for function in (
            lambda rows: model(rows * torch.rand(rows.shape, generator=generator, device=DEVICE)),
            lambda rows: model(rows) * (1.2 if torch.is_grad_enabled() and len(rows) == 1 else 1),
        ):
            with self.assertRaisesRegex(errors.RankFailedError, "rank 0.*did not repeat"):
                cached_backward(coupled, function, randn(9, WIDTH), chunk_size=4)
            self.assertIsNone(model[0].weight.grad)

    def test_entries_without_a_gradient_may_differ(self):
        ours, theirs, rows = encoder(), encoder(), randn(9, WIDTH)
        padded = lambda rows: nn.functional.pad(ours(rows), (0, 1), value=torch.is_grad_enabled())  # noqa: E731
        cached_backward(lambda found: coupled(found[:, :-1]), padded, rows, chunk_size=4)
        coupled(theirs(rows)).backward()
        assert_same_gradients(ours, theirs)

    def test_zero3_is_refused(self):
        model = encoder()
        model[0].weight.ds_id = 0
        with self.assertRaisesRegex(errors.UnsupportedError, "ZeRO-3"):
            cached_loss(coupled, model, randn(9, WIDTH), chunk_size=4)


class TestWithWrappers(RankTestCase):
    @slow
    @on_ranks(2)
    def test_ddp_s_inner_module_is_refused_whatever_came_before(self):
        self.require_peers()
        model, rows = encoder(), randn(9, WIDTH)
        cached_backward(coupled, model, rows, chunk_size=4)
        ddp = DistributedDataParallel(model)
        gc.freeze()
        try:
            with self.assertRaisesRegex(errors.UnsupportedError, "never be reduced"):
                cached_loss(coupled, ddp.module, rows, chunk_size=4)
        finally:
            gc.unfreeze()
        del ddp
        cached_backward(coupled, model, rows, chunk_size=4)

    @on_ranks(2)
    def test_beside_a_plain_forward_with_an_unused_weight(self):
        a, b, loss = randn(9, WIDTH), randn(9, WIDTH, seed=1), InfoNCELoss(0.2, symmetric=True)
        own = [shard(self, a), shard(self, b)]
        for order in (1, -1):
            ours, theirs = WithSpare(), WithSpare()
            ddp = DistributedDataParallel(ours, find_unused_parameters=True)
            parts = [
                lambda ddp=ddp: cached_loss(loss, ddp, own, chunk_size=2),
                lambda ddp=ddp: ddp(a).square().mean(),
            ]
            for _ in range(3):
                sum(part() for part in parts[::order]).backward()
                (clip_loss(theirs(a), theirs(b), 0.2) + theirs(a).square().mean()).backward()
                assert_same_gradients(ours.body, theirs.body)

    @on_ranks(4)
    def test_fsdp2_agrees_within_its_own_group(self):
        halves = [each.tolist() for each in torch.arange(self.size).split(2)]
        group, _ = dist.new_subgroups_by_enumeration(halves)
        ours, theirs = encoder(), encoder()
        # Named, or torch's caches would hand this mesh to later tests, whose process group is another.
        fully_shard(ours, mesh=DeviceMesh.from_group(group, DEVICE.type, mesh_dim_names=("half",)))
        rows = randn(4 + 4 * (self.rank // 2), WIDTH)
        with torch.no_grad():
            ours(rows)
        cached_backward(coupled, ours, rows, chunk_size=2)
        coupled(theirs(rows)).backward()
        assert_close([w.grad.full_tensor() for w in ours.parameters()], [w.grad for w in theirs.parameters()])


class IntoStaticBuffers(torch.autograd.Function):
    """`rows @ weight`, whose backward writes to the same memory each time, as a CUDA graph does."""

    @staticmethod
    def forward(ctx, rows, weight, buffers):
        ctx.save_for_backward(rows, weight)
        ctx.buffers = buffers
        return rows @ weight

    @staticmethod
    def backward(ctx, upstream):
        rows, weight = ctx.saved_tensors
        pairs = zip(ctx.buffers, (upstream @ weight.T, rows.T @ upstream), strict=True)
        return *(torch.from_dlpack(buffer.copy_(gradient)) for buffer, gradient in pairs), None


class TestCudaGraphs(RankTestCase):
    def test_gradients_whose_memory_the_next_chunk_overwrites(self):
        layer, rows = torch.nn.Linear(WIDTH, WIDTH).to(randn(1)), randn(6, WIDTH).requires_grad_()
        buffers = randn(2, WIDTH), randn(WIDTH, WIDTH)
        layer.forward = lambda chunk: IntoStaticBuffers.apply(chunk, layer.weight, buffers)
        values = (
            cached_loss(lambda outputs: outputs.square().sum(), layer, rows, chunk_size=2),
            (rows @ layer.weight).square().sum(),
        )
        assert_close(*(torch.autograd.grad(value, [rows, layer.weight]) for value in values))
