"""RowLoss against its function on the whole batch in one process."""

import copy
import itertools
import pickle

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from dml_dist import RowLoss, all_gather, cached_loss, errors
from tests.helpers.allocations import Allocations
from tests.helpers.formulas import number
from tests.helpers.models import assert_same_gradients, encoder
from tests.helpers.oracle import WIDTH, assert_close, everyones, layouts, randint, randn, shard, uneven
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow


def infonce(rows, batch, index, scale=3.0):
    return F.cross_entropy((scale * rows["q"]) @ batch["d"].T, index, reduction="none")


class Everything(nn.Module):
    """It has tied and unused weights, and reads tensors of every kind."""

    def __init__(self):
        super().__init__()
        self.head, self.unused = encoder(), nn.Parameter(randn(2))
        self.again = self.head

    def forward(self, rows, batch, index, scale, offsets, weight):
        assert len(index) and torch.equal(rows["q"], batch["q"][index]) and "hard" not in rows
        assert (rows["kind"].dtype, rows["bias"].dtype, offsets.dtype) == (
            torch.int32,
            torch.float32,
            torch.int64,
        )
        candidates = self.again(torch.cat([batch["d"], batch["hard"]]))
        logits = scale * self.head(rows["q"]) @ candidates.T + rows["bias"].exp()[:, None]
        losses = F.cross_entropy(logits, index, reduction="none") * (offsets[rows["kind"]] + weight)
        return {"loss": losses, "accuracy": logits.argmax(1) == index, "kind": rows["kind"]}


def pairs(rows=13, seed=0):
    return {"q": randn(rows, WIDTH, seed=seed), "d": randn(rows, WIDTH, seed=seed + 1)}


def own_leaves(case, tensors, counts=None):
    own = {name: shard(case, tensor, counts).detach() for name, tensor in tensors.items()}
    return {
        name: own[name].requires_grad_(tensors[name].requires_grad and len(own[name]) > 0) for name in own
    }


class TestRowLoss(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_values_gradients_and_statistics(self):
        for counts, chunk_size, hard in itertools.product(layouts(13, self.size), (None, 1, 4), (0, 5)):
            whole = {name: rows.requires_grad_() for name, rows in pairs().items()}
            whole |= {"kind": randint(3, 13).int(), "bias": randn(13).float().clamp(min=0).log()}
            negatives, scales = randn(hard, WIDTH, seed=3).requires_grad_(), [number(2.0), number(2.0)]
            shared = {"offsets": torch.arange(3, device=DEVICE), "weight": 0.5}
            theirs, ours = Everything(), RowLoss(Everything(), chunk_size=chunk_size)
            ours.function.head[0].bias.data += self.rank
            own = own_leaves(self, dict(sorted(whole.items(), reverse=self.rank > 0)), counts)
            references = own_leaves(self, {"hard": negatives}, uneven(hard, self.size)[::-1])

            found = theirs(
                whole, whole | {"hard": negatives}, torch.arange(13).to(DEVICE), scales[0], **shared
            )
            value = ours(own, references, scale=scales[1], **shared)
            (3 * found["loss"].mean()).backward(), (3 * value).backward()
            assert_close(
                {"loss": value, **ours.stats}, {key: each.double().mean() for key, each in found.items()}
            )
            self.assertFalse(any(each.requires_grad for each in ours.stats.values()))
            assert_close(scales[1].grad, scales[0].grad)
            assert_same_gradients(ours.function.head, theirs.head)
            for name in "qd" if counts[self.rank] else "":
                assert_close(own[name].grad, self.size * shard(self, whole[name].grad, counts))
            if len(references["hard"]):
                expected = shard(self, negatives.grad, uneven(hard, self.size)[::-1])
                assert_close(references["hard"].grad, self.size * expected)

    @on_ranks(1, 2)
    def test_with_ddp_caching_no_grad_and_no_rows(self):
        whole, loss_fn = pairs(), pickle.loads(pickle.dumps(copy.deepcopy(RowLoss(infonce, chunk_size=3))))
        own = [shard(self, rows) for rows in whole.values()]

        def loss(q, d):
            return loss_fn({"q": q, "d": d})

        for call in (lambda m: loss(*map(m, own)), lambda m: cached_loss(loss, m, own, chunk_size=2)):
            ours, theirs = DistributedDataParallel(encoder()), encoder()
            embedded = {name: theirs(rows) for name, rows in whole.items()}
            expected = infonce(embedded, embedded, torch.arange(13, device=DEVICE)).mean()
            call(ours).backward(), expected.backward()
            assert_same_gradients(ours, theirs)
            for mode in (torch.no_grad, torch.inference_mode):
                with mode():
                    assert_close(call(ours).clone(), expected.detach())
        nothing = loss(*(ours(rows[:0]) for rows in own))
        nothing.backward()
        self.assertEqual(nothing.item(), 0)

    @on_ranks(2)
    def test_half_precision_accumulates_in_float32(self):
        whole = {name: rows.bfloat16() for name, rows in pairs().items()}
        exact = {name: rows.double() for name, rows in whole.items()}
        with torch.autocast("cpu", torch.bfloat16):
            value = RowLoss(infonce)(own_leaves(self, whole))
        self.assertEqual(value.dtype, torch.float32)
        assert_close(value, infonce(exact, exact, torch.arange(13, device=DEVICE)).mean(), tolerance=1e-6)

    @on_ranks(3)
    def test_tokens_are_padded(self):
        def function(rows, batch, index):
            return (rows["x"] * batch["x"].mean(0) * rows["mask"][..., None]).sum((1, 2))

        tokens = [randn(rank, 4 - rank % 3, 2, seed=rank).requires_grad_() for rank in range(self.size)]
        whole = torch.cat([F.pad(each, (0, 0, 0, 4 - each.shape[1])) for each in tokens])
        batch = {"x": whole, "mask": whole[..., 0] > 0}
        expected = function(batch, batch, None).sum() / max(1, len(whole))
        own = tokens[self.rank]
        (gradient,) = torch.autograd.grad(self.size * expected, own)
        gathered = {"x": all_gather(own, pad=True), "mask": all_gather(own[..., 0] > 0, pad=True)}
        assert_close(gathered, batch)
        for value in (
            RowLoss(function, pad=("x", "mask"))({"x": own, "mask": own[..., 0] > 0}),
            function(gathered, gathered, None).sum() / max(1, len(whole)),
        ):
            assert_close([value, *torch.autograd.grad(value, own)], [expected, gradient])
        if self.size > 1:
            self.assertRaisesRegex(errors.RankMismatchError, "x width", RowLoss(function), {"x": own})
            self.assertRaisesRegex(errors.RankMismatchError, "width", all_gather, own.mT, pad=True)
        self.assertRaisesRegex(errors.InputError, "axis 1", all_gather, own[:, 0, 0], pad=True)

    @on_ranks(2)
    def test_each_row_has_its_own_draw_for_value_and_gradient(self):
        loss = RowLoss(lambda rows, *_: rows["x"] * torch.rand_like(rows["x"]), chunk_size=2)
        ones, draws = torch.ones(4, dtype=torch.float64, device=DEVICE, requires_grad=True), []
        for _ in range(2):
            value = loss({"x": ones})
            draws.append(all_gather(4 * torch.autograd.grad(value, ones)[0]))
            assert_close(value, draws[-1].mean())
        self.assertEqual(len(torch.cat(draws).unique()), 8 * self.size)
        before = torch.get_rng_state()
        RowLoss(infonce)(pairs())
        self.assertTrue(torch.equal(before, torch.get_rng_state()))

    @on_ranks(2)
    def test_mistakes_raise_on_every_rank_and_the_next_call_works(self):
        self.require_peers()
        good, closed_over, is_last = pairs(), number(2.0), self.rank == self.size - 1
        loss = RowLoss(infonce, chunk_size=4)
        expected, last = loss(good), f"rank {self.size - 1}"
        for error, words, function in (
            (errors.InputError, f"{last}.*shape \\(4,\\)", lambda *a: infonce(*a).mean()),
            (errors.InputError, '"loss" among', lambda *a: {"value": infonce(*a)}),
            (errors.InputTypeError, "must be a tensor", lambda *a: {"loss": infonce(*a), "x": 1}),
            (errors.InputError, "for some rows", lambda *a: {"loss": infonce(*a), str(len(a[2])): a[2]}),
            (errors.RankFailedError, f"{last}.*ZeroDivision", lambda *a: 1 / 0),
            (errors.RankMismatchError, f"keys.*'x'.*{last}", lambda *a: {"loss": infonce(*a), "x": a[2]}),
            (errors.UnsupportedError, "not its own", lambda *a: infonce(*a, closed_over.exp())),
        ):
            chosen = function if is_last else infonce
            self.assertRaisesRegex(error, words, RowLoss(lambda *a, f=chosen: f(*a), chunk_size=4), good)
            self.assertEqual(loss(good), expected)
        for error, words, bad in (
            (errors.RankMismatchError, "keys of rows", {"rows": good | {"x": good["q"]}}),
            (errors.RankMismatchError, "keys of references", {"references": {"x": good["q"]}}),
            (errors.RankMismatchError, "scale=: 3.0", {"scale": 4}),
            (errors.RankMismatchError, "d dtype", {"rows": good | {"d": good["d"].float()}}),
            (errors.InputError, "equally many", {"rows": good | {"d": good["d"][:2]}}),
            (errors.InputError, "one tensor or more", {"rows": {}}),
            (errors.InputError, "in both", {"references": good}),
            (errors.InputError, "scalar", {"rows": good | {"x": closed_over}}),
            (errors.InputTypeError, "dict", {"rows": good["q"]}),
        ):
            self.assertRaisesRegex(
                error, words, loss, **{"rows": good, "scale": 3} | (bad if is_last else {})
            )
        self.assertEqual(everyones(loss(good).item()), [expected.item()] * self.size)

    def test_memory_is_linear_in_the_batch(self):
        peaks = []
        for rows in (1024, 4096):
            batch = {name: each.requires_grad_() for name, each in pairs(rows).items()}
            with Allocations() as used:
                RowLoss(infonce, chunk_size=None if DEVICE.type == "cpu" else 128)(batch).backward()
            peaks.append(used.peak)
        self.assertLess(peaks[1], min(4 * peaks[0], 4096**2 * 8 / 4))
