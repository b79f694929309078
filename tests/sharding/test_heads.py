"""A sharded head as a whole job uses it: sampling, clipping, building, predicting, and the traffic."""

import copy
import itertools
import json
import math
from unittest import mock

import torch
from pytorch_metric_learning import losses, reducers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import dml_dist
from dml_dist import DistributedLossWrapper, all_gather, clip_grad_norm_, errors, gather_state
from dml_dist.comm.communicator import Communicator
from dml_dist.comm.payload import sum_to_owners
from tests.helpers.allocations import Allocations
from tests.helpers.launching import launch
from tests.helpers.models import Model, encoder
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    everyones,
    labelled,
    layouts,
    leaves,
    randn,
    shard,
    sharded,
    tiny_blocks,
)
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow, starts_ranks
from tests.helpers.recipes import run
from tests.helpers.shards import Both, assert_same_head_step, own_columns
from tests.helpers.zoo import heads, make_loss


class TestSampling(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_it_is_the_oracle_on_the_drawn_classes(self):
        names = "ArcFaceLoss", "SubCenterArcFaceLoss", "CosFaceLoss"
        for name, classes, rate in itertools.product(names, (2, 50), (0.01, 0.4)):
            ours, theirs = heads(name, classes, scale=4)
            ours.sample_rate, batch = rate, labelled(classes=min(classes, 5))
            batch["labels"] *= 1 + classes // 8
            own, whole, centres = (
                leaves(sharded(self, batch)),
                leaves(batch),
                getattr(theirs, "sub_centers", 1),
            )
            with tiny_blocks():
                value = ours(**own)
                value.backward()
            gradient = all_gather(ours.loss.W.grad.T).T.unflatten(1, (classes, centres))
            is_drawn = gradient.any(2).any(0)
            is_present = torch.isin(torch.arange(classes, device=DEVICE), batch["labels"])
            for drawn, present in zip(
                is_drawn.tensor_split(self.size), is_present.tensor_split(self.size), strict=True
            ):
                self.assertEqual(drawn.sum(), max(present.sum(), math.ceil(rate * len(drawn))))
                self.assertTrue(drawn[present].all())

            fewer = make_loss(name, num_classes=int(is_drawn.sum()), scale=4)
            fewer.W.data = theirs.W.unflatten(1, (classes, centres))[:, is_drawn].flatten(1)
            expected = fewer(whole["embeddings"], is_drawn.cumsum(0)[whole["labels"]] - 1)
            expected.backward()
            assert_close([value, gradient[:, is_drawn].flatten(1)], [expected, fewer.W.grad])
            assert_close(own["embeddings"].grad, self.size * shard(self, whole["embeddings"].grad))
            assert_same_head_step(self, ours.eval(), theirs, batch)

    @on_ranks(2)
    def test_the_draw_is_new_each_time_and_follows_the_seed(self):
        ours, values = heads(classes=200)[0], []
        ours.sample_rate = 0.1
        for _ in range(2):
            torch.manual_seed(3)
            values += [ours(**sharded(self, labelled())).item() for _ in range(2)]
        self.assertEqual(values[:2], values[2:])
        self.assertNotEqual(*values[:2])

    def test_bad_options(self):
        for error, options in (
            *(
                (errors.InputError, {"sample_rate": rate, "sharded": True})
                for rate in (0, 1.5, math.nan, "0.1")
            ),
            (errors.InputError, {"num_classes": 0, "sharded": True}),
            (errors.UnsupportedError, {"sample_rate": 0.5}),
            (errors.UnsupportedError, {"num_classes": 5}),
        ):
            self.assertRaises(error, DistributedLossWrapper, make_loss("ArcFaceLoss"), **options)


class TestHeads(RankTestCase):
    @on_ranks(2)
    def test_terms_that_pml_rounds_to_zero_are_not_counted(self):
        theirs = losses.ArcFaceLoss(10, 32, reducer=reducers.AvgNonZeroReducer()).to(DEVICE, torch.float64)
        theirs.W.data = torch.eye(32, 10).to(theirs.W) + 0.01 * randn(32, 10)
        rows, labels = theirs.W.detach().T[[1, *range(1, 10)]], torch.arange(10, device=DEVICE)
        ours = DistributedLossWrapper(copy.deepcopy(theirs), sharded=True)
        assert_same_head_step(
            self, ours, theirs, {"embeddings": rows + 0.01 * randn(10, 32), "labels": labels}
        )
        self.assertGreater(ours(shard(self, rows), shard(self, labels)), 70)

    @on_ranks(2)
    def test_a_row_at_its_centre_has_a_finite_gradient(self):
        for name, sign, noise in itertools.product(
            ("ArcFaceLoss", "SubCenterArcFaceLoss"), (1, -1), (0, 1e-5)
        ):
            ours, theirs = heads(name, 40)
            centres = theirs.W.detach().T[:: getattr(theirs, "sub_centers", 1)]
            rows = shard(self, sign * centres + noise * randn(40, WIDTH)).float().requires_grad_()
            ours.float()(rows, shard(self, torch.arange(40))).backward()
            self.assertTrue(rows.grad.isfinite().all() and ours.loss.W.grad.isfinite().all())

    @on_ranks(2)
    def test_inside_ddp_it_must_have_been_frozen_first(self):
        ours, theirs = heads(classes=2 * self.size + 1)
        model = DistributedDataParallel(Model(ours.requires_grad_(False)))
        assert_close(model(**sharded(self, labelled())), Model(theirs)(**labelled()))
        if self.size > 1:
            ours = heads(classes=2 * self.size)[0]
            model = DistributedDataParallel(Model(ours))
            ours.requires_grad_(False)
            self.assertRaisesRegex(
                errors.UnsupportedError, "inside a DDP", model, **sharded(self, labelled())
            )

    @on_ranks(2)
    def test_whatever_treats_the_shards_as_replicas_is_refused(self):
        self.require_peers()
        own, mesh = sharded(self, labelled()), init_device_mesh(DEVICE.type, (self.size,))
        model = fully_shard(Model(heads(classes=2 * self.size)[0]), mesh=mesh)
        self.assertRaisesRegex(errors.UnsupportedError, "sharded again.*outside", model.loss, **own)
        self.assertRaisesRegex(errors.UnsupportedError, "equal class weights.*outside", model, **own)

        ours = heads(classes=2 * self.size)[0]
        ours(**own)
        torch.distributed.broadcast(ours.loss.W.data, 0)
        self.assertRaisesRegex(errors.UnsupportedError, "equal class weights.*DeepSpeed", ours, **own)

        ours, theirs = heads(classes=2 * self.size)
        model = DistributedDataParallel(nn.ModuleDict({"head": ours}))
        ours.load_state_dict({"loss.W": theirs.W})  # which makes the shards differ again
        ours(**own).backward()
        torch.distributed.all_reduce(ours.loss.W.grad)
        torch.optim.SGD(ours.parameters(), 0.1).step()
        self.assertRaisesRegex(errors.UnsupportedError, "equal gradients", ours, **own)

    @on_ranks(1, 2)
    def test_the_ignored_label(self):
        batch = labelled()
        batch["labels"][::3] = -100
        for name in ("ArcFaceLoss", "SubCenterArcFaceLoss", "CosFaceLoss", "NormalizedSoftmaxLoss"):
            assert_same_head_step(self, *heads(name, 120), batch)

    @on_ranks(2)
    def test_it_replaces_no_method_of_torch_and_searches_no_heap(self):
        with mock.patch("gc.get_objects", side_effect=AssertionError):
            job = Both(True)
            job.steps(self, range(2))
            gather_state([job.saved(), job.optimizer.state_dict()])
        self.assertNotIn("dml_dist", torch.optim.Optimizer.add_param_group.__code__.co_filename)

    @on_ranks(2)
    def test_whole_weights_are_loaded_and_not_assigned(self):
        self.require_peers()
        ours, theirs = heads()
        theirs.W.data = randn(WIDTH, 7, seed=5)
        ours.loss.W.data = theirs.W.data
        self.assertRaisesRegex(
            errors.InputError, "7 columns.*load_state_dict", ours, **sharded(self, labelled())
        )
        for load in (
            lambda head: head.load_state_dict({"loss.W": theirs.W}),
            lambda head: head.loss.load_state_dict(theirs.state_dict()),
        ):
            load(ours := heads()[0])
            assert_same_head_step(self, ours, theirs, labelled())

    @on_ranks(2)
    def test_the_inner_loss_gives_no_partial_answer(self):
        self.require_peers()
        rows, labels = labelled().values()
        for name in ("ArcFaceLoss", "SubCenterArcFaceLoss", "NormalizedSoftmaxLoss"):
            ours, theirs = heads(name)
            inner = copy.deepcopy(ours).loss
            self.assertRaisesRegex(errors.UnsupportedError, "dml_dist.search", inner.get_logits, rows)
            self.assertRaisesRegex(errors.UnsupportedError, "sharded", inner, rows, 0 * labels)
            assert_close(everyones(gather_state(inner.state_dict()))[0]["W"].to(DEVICE), theirs.W)
            predicted = run("sharding", "predicted", embeddings=rows, head=ours).predicted
            assert_close(
                predicted[:, 0] // getattr(theirs, "sub_centers", 1), theirs.get_logits(rows).argmax(1)
            )

    @on_ranks(1, 3)
    def test_a_head_that_is_never_whole(self):
        with Allocations() as used:
            ours = run("sharding", "num_classes=", width=WIDTH, classes=30001).head
        self.assertLess(used.peak, 1.5 * 4 * WIDTH * 30001 / self.size)
        whole = all_gather(ours.loss.W.detach().T).T
        self.assertEqual(len(whole.unique(dim=1).T), 30001)
        assert_close([whole.mean().item(), whole.std().item()], [0.0, 1.0], tolerance=0.01)
        ours = DistributedLossWrapper(
            make_loss("SubCenterArcFaceLoss", num_classes=1), sharded=True, num_classes=7
        )
        theirs = heads("SubCenterArcFaceLoss")[1]
        theirs.W.data = all_gather(ours.to(DEVICE, torch.float64).loss.W.detach().T).T
        assert_same_head_step(self, ours, theirs, labelled(classes=7))

    @on_ranks(1, 3)
    def test_clipping(self):
        mesh = init_device_mesh(DEVICE.type, (self.size,))
        for wrap, limit in itertools.product(
            (DistributedDataParallel, lambda m: fully_shard(m, mesh=mesh)), (0.1, 1e9)
        ):
            (head, whole), ours, theirs, batch = (
                heads(classes=2),
                wrap(encoder()),
                encoder(),
                labelled(classes=2),
            )
            rows, labels = sharded(self, batch).values()
            head = copy.deepcopy(head)
            head(rows.detach(), labels)
            vars(head.loss.W).clear()  # as a conversion by swap_tensors does
            (
                head(ours(rows), labels).backward(),
                whole(theirs(batch["embeddings"]), batch["labels"]).backward(),
            )
            norm = run("sharding", "norm = ", head=head, encoder=ours, max_norm=limit).norm
            assert_close(norm, nn.utils.clip_grad_norm_([*theirs.parameters(), whole.W], limit))
            self.assertEqual(everyones(norm.item()), [norm.item()] * self.size)
            assert_close(head.loss.W.grad, own_columns(self, whole.W.grad, whole))
            found = [getattr(weight.grad, "full_tensor", weight.grad.clone)() for weight in ours.parameters()]
            assert_close(found, [weight.grad for weight in theirs.parameters()])
        self.assertEqual(clip_grad_norm_([], 1), 0)
        if self.size > 1:
            given = head.loss.W if self.rank else []
            self.assertRaisesRegex(errors.RankMismatchError, "sharded parameters", clip_grad_norm_, given, 1)


def count_traffic():
    """Prints, for each route, the most bytes that a rank sends or receives in a step."""
    torch.distributed.init_process_group("gloo")
    towers, moco = dml_dist.TwoTowerLoss(losses.NTXentLoss()), dml_dist.MoCoLoss(2, 2048, sharded=True)
    symmetric, by_rows = (
        dml_dist.InfoNCELoss(symmetric=True),
        dml_dist.RowLoss(lambda a, b, _: a["x"] @ b["x"].sum(0)),
    )
    routes = [
        lambda rows, _: towers(rows, rows + 1),
        lambda rows, _: symmetric(rows, rows + 1),
        lambda rows, _: moco(rows, rows),
        lambda rows, _: by_rows({"x": rows}),
        dml_dist.CrossBatchMemory(losses.NTXentLoss(), 2, 2048, sharded=True),
        DistributedLossWrapper(losses.ArcFaceLoss(16, 2), sharded=True),
        DistributedLossWrapper(losses.SupConLoss(), True),
    ]
    real, counts = Communicator._run, []

    def counted(channel, tensor, *arguments):
        received = real(channel, tensor, *arguments)
        counts[-1] += max(tensor.nbytes, received.nbytes)
        return received

    for route in routes:
        route(*labelled(32, width=2).values())
        counts.append(0)
        with mock.patch.object(Communicator, "_run", counted):
            route(*leaves(labelled(32, width=2)).values()).backward()
    print(f"bytes {counts}\n", end="")


class TestTraffic(RankTestCase):
    @starts_ranks
    def test_it_grows_no_faster_than_the_global_batch(self):
        per_rank = {}
        for ranks in (2, 4, 8):
            lines = launch(count_traffic, ranks=ranks).splitlines()
            counts = torch.tensor(
                [json.loads(line.removeprefix("bytes ")) for line in lines if "bytes" in line]
            )
            per_rank[ranks] = counts.amax(0) / ranks
        self.assertTrue((per_rank[2] > 32 * 8).all())
        self.assertTrue((per_rank[8] <= per_rank[4]).all() and (per_rank[4] <= per_rank[2]).all(), per_rank)

    @on_ranks(3)
    def test_on_nccl_backward_is_a_padded_reduce_scatter(self):
        self.require_peers()
        group = torch.distributed.new_group()
        for counts, trailing in itertools.product(
            [[4] * self.size, *layouts(9, self.size)], ((), (2, 3), (0,))
        ):
            parts = [randn(sum(counts), *trailing, seed=rank).cpu() for rank in range(self.size)]
            with (
                Communicator("test", None, None) as channel,
                mock.patch.multiple(channel.connection, is_accelerated=lambda _: True, accelerated=group),
                mock.patch.object(channel, "all_to_all", side_effect=AssertionError),
                mock.patch("dml_dist.comm.communicator._completes_at_once"),  # gloo's cannot be polled
            ):
                found = sum_to_owners(channel, parts[self.rank], counts)
            assert_close(found, shard(self, sum(parts), counts))
