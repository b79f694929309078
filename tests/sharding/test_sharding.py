"""Sharded queues and class weights against one process, and their checkpoints."""

import copy
import io
import itertools
import pickle
import tempfile
import types
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pytorch_metric_learning import distances, losses, miners, reducers, regularizers
from torch import nn
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.nn.parallel import DistributedDataParallel

from dml_dist import CrossBatchMemory, DistributedLossWrapper, MoCoLoss, errors, gather_state
from dml_dist.comm.communicator import Communicator
from tests.helpers.allocations import Allocations
from tests.helpers.files import FIXTURES, through_a_file
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    assert_same_step,
    everyones,
    labelled,
    layouts,
    leaves,
    randint,
    randn,
    sharded,
    tiny_blocks,
)
from tests.helpers.queues import (
    PlainMoCo,
    assert_same_moco_step,
    compared_without_own_copy,
    queues,
    state,
    views,
)
from tests.helpers.ranks import DEVICE, RankTestCase, join_group, on_ranks, slow
from tests.helpers.shards import Both, assert_same_head_step
from tests.helpers.zoo import FUSED, heads, make_loss, make_miner

HEADS = ("ArcFaceLoss", "SubCenterArcFaceLoss", "CosFaceLoss", "NormalizedSoftmaxLoss")


def whole_queue(queue):
    whole = everyones(gather_state(queue.state_dict()))[0]
    rows, labels, position = (whole[f"queue.{part}_extra_state"] for part in ("rows.", "labels.", ""))
    return rows.tolist(), labels.tolist(), int(position[1]), int(position[2]) == len(rows)


class TestQueues(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_every_loss_while_it_fills_and_wraps(self):
        for name, indexed in itertools.product(FUSED[:-1], (False, True)):
            ours, theirs = queues(make_loss(name), 53, sharded=True)
            for step, rows in enumerate((2, 17, 17, 25, 17)):
                batch = labelled(rows, 5, step) | (
                    {"enqueue_mask": randint(3, rows, step) > 0} if step == 2 else {}
                )
                with tiny_blocks(indexed=indexed):
                    assert_same_step(self, ours, theirs, batch, (layouts(rows, self.size) * 5)[step])
            self.assertEqual(whole_queue(ours), state(theirs))
            self.assertLessEqual(len(ours.embedding_memory), 53 // self.size + 1)

    @slow
    @on_ranks(2)
    def test_miners_learned_numbers_and_regularizers(self):
        def learned(value):
            return nn.Parameter(torch.tensor(value))

        kinds = [
            losses.NTXentLoss(learned(0.2), distance=distances.LpDistance()),
            losses.SupConLoss(learned(0.2), embedding_regularizer=regularizers.LpRegularizer()),
            losses.MultiSimilarityLoss(learned(2.0), learned(9.0), learned(0.4)),
            losses.ContrastiveLoss(learned(0.1), learned(1.3), reducer=reducers.SumReducer()),
        ]
        for loss, miner in itertools.product(
            kinds, (None, *map(make_miner, ("MultiSimilarityMiner", "PairMarginMiner")))
        ):
            ours, theirs = queues(loss, miner=miner, sharded=True)
            for step in range(3):
                call = compared_without_own_copy(theirs)
                assert_same_step(self, ours, theirs, labelled(10, 6 - step, step), call_theirs=call)

    @on_ranks(1, 2)
    def test_an_empty_queue_with_nothing_to_enqueue_gives_zero(self):
        for name in FUSED[:-1]:
            own = leaves(sharded(self, labelled()))
            value = queues(make_loss(name), sharded=True)[0](**own, enqueue_mask=own["labels"] < 0)
            value.backward()
            self.assertEqual((value.item(), own["embeddings"].grad.count_nonzero().item()), (0, 0), name)

    @on_ranks(3)
    def test_moco(self):
        temperature = nn.Parameter(torch.tensor(0.2, dtype=torch.float64, device=DEVICE))
        ours, theirs = (
            MoCoLoss(WIDTH, 23, copy.deepcopy(temperature), sharded=True).double(),
            PlainMoCo(23, temperature),
        )
        assert_same_moco_step(self, ours, theirs, views(1, 9), [1] + [0] * (self.size - 1))
        for step, counts in enumerate(layouts(10, self.size) * 2):
            with tiny_blocks():
                assert_same_moco_step(self, ours, theirs, views(10, step), counts)

    @on_ranks(2)
    def test_eval_mode_non_finite_rows_and_failures_leave_it_alone(self):
        ours, theirs = queues(losses.SupConLoss(), sharded=True)
        ours.enqueue(**sharded(self, labelled(20))), theirs(**labelled(20))
        before, bad = state(ours), labelled(10)
        assert_same_step(self, ours.eval(), copy.deepcopy(theirs), labelled(10, seed=1))
        bad["embeddings"][-1] = torch.nan
        self.assertTrue(ours.train()(**sharded(self, bad)).isnan())
        failing = mock.patch("dml_dist.fused.dense.Dense.reduce", side_effect=MemoryError("no room"))
        with failing if self.rank == 0 else torch.enable_grad(), self.assertRaisesRegex(Exception, "no room"):
            ours(**sharded(self, labelled(10)))
        self.assertEqual(state(ours), before)
        assert_same_step(self, DistributedLossWrapper(ours), theirs, labelled(10, seed=2))

    @on_ranks(3)
    def test_it_is_never_allocated_whole_and_fills_evenly(self):
        dist.destroy_process_group()
        with Allocations() as used:
            ours = MoCoLoss(8, 30001, sharded=True).to(DEVICE)
            repr(copy.deepcopy(ours))
            join_group(self, "later")
            for rows in (5, 100, 6000 // self.size):  # the global batch stays smaller than a shard
                ours.enqueue(randn(rows, 8).float())
                held = everyones(len(ours.queue.contents().columns["rows"]))
                self.assertEqual(sum(held), ours.queue_idx)
                self.assertLessEqual(max(held), 1.15 * sum(held) / self.size + 1)
        self.assertLessEqual(used.largest, 4 * 8 * (30001 // self.size + 1))

    @on_ranks(2)
    def test_traffic_does_not_depend_on_the_size(self):
        for build in (
            lambda size: CrossBatchMemory(losses.SupConLoss(), WIDTH, size, sharded=True),
            lambda size: heads(classes=size)[0],
        ):
            traffic = []
            for ours in map(build, (40, 4000)):
                ours(**sharded(self, labelled()))
                with mock.patch.object(
                    Communicator, "_run", autospec=True, side_effect=Communicator._run
                ) as run:
                    ours(**leaves(sharded(self, labelled()))).backward()
                traffic.append([call.args[1].nbytes for call in run.mock_calls])
            self.assertEqual(*traffic)

    def test_what_cannot_be_sharded_is_refused(self):
        for loss, options, reason in (
            (losses.TripletMarginLoss(), {}, "all of an anchor's positives"),
            (losses.MarginLoss(), {}, "are fused"),
            (losses.NTXentLoss(), {"miner": miners.BatchHardMiner()}, "picks rows"),
            (losses.NTXentLoss(), {"backend": "pml"}, "pml's own code"),
            (losses.NTXentLoss(collect_stats=True), {}, "collect_stats"),
        ):
            self.assertRaisesRegex(
                errors.UnsupportedError, reason, CrossBatchMemory, loss, WIDTH, sharded=True, **options
            )
        regularized = make_loss("ArcFaceLoss", weight_regularizer=regularizers.LpRegularizer())
        for loss in (
            *map(make_loss, ("SphereFaceLoss", "NTXentLoss", "CrossBatchMemory", "MultipleLosses")),
            regularized,
        ):
            self.assertRaisesRegex(
                errors.UnsupportedError, "sharded=True", DistributedLossWrapper, loss, sharded=True
            )
        with self.assertRaisesRegex(errors.UnsupportedError, "indices_tuple"):
            queues(losses.NTXentLoss(), sharded=True)[0](**labelled(), indices_tuple=([0], [1], [2]))


class TestClasses(RankTestCase):
    @slow
    @on_ranks(1, 3)
    def test_values_and_gradients(self):
        for name, classes, counts in itertools.product(HEADS, (2, 7, 40), layouts(18, self.size)):
            with tiny_blocks(indexed=classes == 40):
                assert_same_head_step(self, *heads(name, classes), labelled(classes=min(classes, 9)), counts)

    @on_ranks(2)
    def test_reducers_miners_and_learned_numbers(self):
        weights, miner = nn.Parameter(torch.arange(1.0, 8)), miners.BatchHardMiner()
        for name, options in (
            (
                "ArcFaceLoss",
                {"reducer": reducers.ClassWeightedReducer(weights), "scale": nn.Parameter(torch.tensor(9.0))},
            ),
            (
                "CosFaceLoss",
                {"reducer": reducers.SumReducer(), "embedding_regularizer": regularizers.LpRegularizer()},
            ),
            ("NormalizedSoftmaxLoss", {"temperature": nn.Parameter(torch.tensor(0.3))}),
        ):
            assert_same_head_step(self, *heads(name, **options), labelled())
            ours, theirs = heads(name, miner=miner, **options)
            assert_same_head_step(
                self,
                ours,
                theirs,
                labelled(),
                call_theirs=lambda f=theirs, **b: f(**b, indices_tuple=miner(**b)),
            )
        self.assertRaisesRegex(errors.InputError, "0 to 6", ours, randn(1, WIDTH), [7 * (self.rank == 0)])
        self.assertTrue(ours(randn(1, WIDTH) / self.rank, [0]).isnan())

    @on_ranks(2)
    def test_built_before_the_group_it_is_cut_from_rank_0s_on_the_first_call(self):
        dist.destroy_process_group()
        ours, theirs = heads()
        ours.loss.W.data += self.rank
        optimizers = [torch.optim.Adam(module.parameters(), 0.1) for module in (ours, theirs)]
        join_group(self, "later")
        for step in range(3):
            assert_same_head_step(self, ours, theirs, labelled(seed=step))
            [optimizer.step() for optimizer in optimizers]
        assert_close(ours.loss.W, theirs.W.tensor_split(self.size, 1)[self.rank])

    @on_ranks(2)
    def test_inside_ddp_it_is_refused(self):
        ours, _ = heads(classes=2 * self.size)
        model = DistributedDataParallel(ours)
        for call in (model, ours) if self.size > 1 else ():
            self.assertRaisesRegex(errors.UnsupportedError, "inside a DDP", call, **sharded(self, labelled()))


class TestCheckpoints(RankTestCase):
    @slow
    @on_ranks(3)
    def test_they_load_at_any_size_sharded_or_not(self):
        fewer = dist.new_group(list(range(max(1, self.size - 1))))
        with tempfile.TemporaryDirectory() as own_folder:
            for saved_sharded in (True, False):
                first, folder = Both(saved_sharded), f"{everyones(own_folder)[0]}/{saved_sharded}"
                first.steps(self, range(4))
                dcp.save(first.saved(), checkpoint_id=folder)
                whole = everyones(gather_state([first.state_dict(), first.optimizer.state_dict()]))[0]
                expected = first.steps(self, (4, 5))
                for group, is_sharded, collected in itertools.product((None, fewer), *[(True, False)] * 2):
                    if group is not None and self.rank == self.size - 1:
                        continue
                    second, place = (
                        Both(is_sharded, group),
                        types.SimpleNamespace(rank=self.rank, size=dist.get_world_size(group)),
                    )
                    if collected:
                        for module, part in zip(
                            (second, second.optimizer), through_a_file(whole), strict=True
                        ):
                            module.load_state_dict(part)
                    else:
                        dcp.load(loaded := second.saved(), checkpoint_id=folder, process_group=group)
                        set_state_dict(
                            second,
                            second.optimizer,
                            model_state_dict=loaded["model"],
                            optim_state_dict=loaded["optimizer"],
                        )
                    assert_close(
                        second.steps(place, (4, 5)), expected, (saved_sharded, group, is_sharded, collected)
                    )
            dist.barrier()

    @on_ranks(2)
    def test_one_rank_s_file_does_not_pass_for_the_whole(self):
        first = Both(True)
        first.steps(self, range(2))
        own, file = through_a_file([first.state_dict(), first.optimizer.state_dict()]), io.BytesIO()
        torch.save([first.queue, first.head], file)
        pickles, states, second = everyones(file.getvalue()), everyones(own[0]), Both(True)
        second.load_state_dict(own[0]), second.optimizer.load_state_dict(own[1])
        assert_close(second.steps(self, (2, 3)), first.steps(self, (2, 3)))
        if self.size == 1:
            return
        for name, is_sharded in itertools.product(("queue", "head"), (True, False)):
            part = {
                key.removeprefix(f"{name}."): value
                for key, value in states[self.rank - 1].items()
                if key.startswith(name)
            }
            with self.assertRaisesRegex(errors.CheckpointError, "one rank's part.*gather_state"):
                getattr(Both(is_sharded), name).load_state_dict(part)
        for module in torch.load(io.BytesIO(pickles[0]), weights_only=False):
            self.assertRaisesRegex(
                errors.CheckpointError, r"ranks? 1\b.*another rank", module, **sharded(self, labelled())
            )
        if self.rank == 0:
            first.head.load_state_dict(pickle.loads(pickle.dumps(first.head.state_dict())))
        self.assertRaisesRegex(
            errors.RankMismatchError, "shards restored", first.head, **sharded(self, labelled())
        )

    @on_ranks(2)
    def test_format_version_1_loads(self):
        ours = CrossBatchMemory(losses.ContrastiveLoss(), 2, 4, sharded=True)
        ours.load_state_dict(torch.load(FIXTURES / "queues_v1.pt", weights_only=True)["CrossBatchMemory"])
        self.assertEqual(whole_queue(ours), ([[9, 10], [3, 4], [5, 6], [7, 8]], [14, 11, 12, 13], 1, True))
